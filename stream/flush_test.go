package stream

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// A scriptedEndpoint counts progress calls. Its waits make none: they run onWait.
type scriptedEndpoint struct {
	fullEndpoint
	onWait   func()
	progress int
}

type scriptedCounter struct {
	fabric.UnsupportedCounter
	ep *scriptedEndpoint
}

func (e *scriptedEndpoint) OpenCounter() (fabric.Counter, error) { return scriptedCounter{ep: e}, nil }

func (e *scriptedEndpoint) Progress() error {
	e.progress++
	return nil
}

func (c scriptedCounter) Wait(context.Context, uint64) error {
	c.ep.onWait()
	return nil
}

// A onePeerVector has testPeer under every name.
type onePeerVector struct {
	fabric.UnsupportedAddressVector
}

func (onePeerVector) Insert(fabric.Name) (fabric.Peer, error) { return testPeer, nil }

// A writer leaves its burst to a goroutine that waits, whose wait may be over already.
func TestTheLastWaiterFlushesWhatWasLeftToIt(t *testing.T) {
	for name, wait := range map[string]func(context.Context, fullMux, net.Conn){
		"Close": func(_ context.Context, _ fullMux, c net.Conn) { _ = c.Close() },
		"Dial":  func(ctx context.Context, m fullMux, _ net.Conn) { _, _ = m.Dial(ctx, "127.0.0.1:1") },
	} {
		t.Run(name, func(t *testing.T) {
			m := newFullMux(t)
			ep := &scriptedEndpoint{fullEndpoint: fullEndpoint{ch: m.full}}
			m.ep, m.av = ep, onePeerVector{}
			l, err := m.Listen()
			require.NoError(t, err)
			var conns [2]net.Conn
			for i := range conns {
				m.arrive(kindOpen, connID(i+1), minWindow, 0)
				conns[i], err = l.Accept()
				require.NoError(t, err)
			}
			m.endSends()

			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			ep.onWait = func() {
				cancel()
				m.arrive(kindReset, 1, 0, 0)
				m.endSends()
				for range 2 {
					_, err := conns[1].Write([]byte{1})
					require.NoError(t, err)
				}
				ep.progress = 0
			}
			wait(ctx, m, conns[0])
			require.Equal(t, 1, ep.progress)
			m.endSends()
		})
	}
}
