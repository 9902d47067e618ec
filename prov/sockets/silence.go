package sockets

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/util/engine"
)

// An outage may have begun at any time up to the first segment that went unanswered.
// So a peer is lost only if one that was sent a peer timeout after that goes unanswered too.

// longestBackOff is the most that a kernel leaves between two tries.
const longestBackOff = 2 * time.Minute

// probing is how the kernel is to ask a peer's.
type probing struct {
	idle, interval time.Duration // before the first probe of an idle link, and between the others
	count          int
	backOff        time.Duration // the most between retransmissions, or probes of a closed window
}

func probingFor(peerTimeout time.Duration) probing {
	const longest = 32767 * time.Second
	seconds := func(d time.Duration) time.Duration { return min(max(d.Truncate(time.Second), time.Second), longest) }
	p := probing{idle: seconds(peerTimeout / 10), interval: seconds(peerTimeout / 30)}
	p.count = int(min((peerTimeout-1)/p.interval+2, 127))
	// With less, the kernel's 15 retransmissions could end before the peer timeout does.
	p.backOff = min(max(peerTimeout/6, time.Second), longestBackOff)
	return p
}

// A silence is the time for which a link's segments have gone unanswered.
type silence struct {
	begun bool
	since time.Duration // at the latest
}

// left returns the time until the peer is lost, if nothing changes. BackOff is the
// socket's own limit, since an old kernel ignores that of probing.
func (s *silence) left(info *unix.TCPInfo, now, peerTimeout, backOff time.Duration) time.Duration {
	const jiffy = 10 * time.Millisecond // how far the kernel's times may be off
	ago := func(ms uint32) time.Duration { return now - time.Duration(ms)*time.Millisecond }
	if info.Unacked == 0 && info.Probes == 0 { // the window is closed, and the last probe was answered
		s.begun = false
		return peerTimeout
	}
	gap := time.Duration(info.Rto) * time.Microsecond
	if info.Unacked == 0 {
		gap = min(gap<<min(info.Backoff, 16), backOff)
	}
	gap += gap / 8 // the kernel's timers are that coarse
	if heard := ago(min(info.Last_ack_recv, info.Last_data_recv)); !s.begun || heard+jiffy > s.since {
		// Even an idle link has been probed soon after the last answer.
		s.begun, s.since = true, min(now, heard+max(gap, probingFor(peerTimeout).idle*9/8)+2*jiffy)
	}
	lastTry := s.since + peerTimeout + gap
	if sent := ago(info.Last_data_sent); sent >= s.since+peerTimeout {
		lastTry = min(lastTry, sent)
	}
	// The answer may have to wait for a neighbour's address, which is asked for once a second.
	return lastTry + min(peerTimeout/4, time.Second) + 2*time.Duration(info.Rtt)*time.Microsecond - now
}

// A silenceWatch finds peers whose kernel has stopped answering while bytes wait
// for it. Keepalive covers only idle links, and TCP_USER_TIMEOUT would also end
// a link whose peer answers, but is too slow to open its window.
type silenceWatch struct {
	host  *engine.Host
	timer *engine.Timer
	links []*link // that may have bytes unacknowledged
}

func (w *silenceWatch) init(h *engine.Host) { w.host, w.timer = h, h.NewTimer(w.check) }

func (w *silenceWatch) add(l *link) {
	l.suspect, l.silence = true, silence{}
	if w.links = append(w.links, l); len(w.links) == 1 {
		w.timer.Reset(w.period())
	}
}

func (w *silenceWatch) period() time.Duration { return min(w.host.Domain.PeerTimeout/8, time.Second) }

func (w *silenceWatch) silent() error {
	return fmt.Errorf("%w: its host has not answered for the peer timeout of %v", unix.ETIMEDOUT, w.host.Domain.PeerTimeout)
}

func (w *silenceWatch) check() {
	now, next := w.host.Now(), w.period()
	var lost []*link
	w.links = slices.DeleteFunc(w.links, func(l *link) bool {
		if l.dead {
			return true
		}
		info, err := unix.GetsockoptTCPInfo(l.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if l.suspect = err == nil && (info.Unacked > 0 || info.Notsent_bytes > 0); !l.suspect {
			return true
		}
		backOff := longestBackOff
		if ms, err := unix.GetsockoptInt(l.fd, unix.IPPROTO_TCP, tcpRTOMax); err == nil {
			backOff = time.Duration(ms) * time.Millisecond
		}
		if left := l.silence.left(info, now, w.host.Domain.PeerTimeout, backOff); left > 0 {
			next = min(next, left)
		} else {
			lost = append(lost, l)
		}
		return false
	})
	for _, l := range lost {
		for l.read() { // what arrived whole can still be received
		}
		l.down(w.silent())
	}
	if len(w.links) > 0 {
		w.timer.Reset(next)
	}
}
