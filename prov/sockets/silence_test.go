package sockets

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var peerTimeouts = []time.Duration{
	100 * time.Millisecond, time.Second, 2 * time.Second, 2500 * time.Millisecond, 30 * time.Second, 59 * time.Second, 10 * time.Minute,
}

func TestKeepaliveSpansThePeerTimeout(t *testing.T) {
	for _, timeout := range peerTimeouts {
		p := probingFor(timeout)
		require.GreaterOrEqual(t, time.Duration(p.count-1)*p.interval, timeout, "from the first probe to the last")
		require.LessOrEqual(t, p.idle+time.Duration(p.count)*p.interval, timeout*6/5+3*time.Second)
	}
}

// A model of the kernel retransmits from time 0, and is never answered.
func TestLossNeedsARetransmissionAfterThePeerTimeout(t *testing.T) {
	for _, timeout := range peerTimeouts {
		for _, backOff := range []time.Duration{probingFor(timeout).backOff, longestBackOff} {
			var s silence
			var now, sent time.Duration
			for rto := 200 * time.Millisecond; ; now += 50 * time.Millisecond {
				if now >= sent+rto {
					sent, rto = now, min(2*rto, backOff)
				}
				quiet := uint32((now + time.Second).Milliseconds())
				info := unix.TCPInfo{
					Unacked: 1, Rto: uint32(rto.Microseconds()), Last_data_sent: uint32((now - sent).Milliseconds()),
					Last_ack_recv: quiet, Last_data_recv: quiet,
				}
				if s.left(&info, now, timeout, backOff) <= 0 {
					break
				}
			}
			require.GreaterOrEqual(t, sent, timeout)
			require.LessOrEqual(t, now, timeout+min(backOff, timeout)+1500*time.Millisecond)
		}
	}
}
