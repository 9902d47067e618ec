package stream

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

const testPeer fabric.Peer = 1

// A fullChannel has no room for sends: it refuses injects, and keeps all others
// until the test ends them.
type fullChannel struct {
	fabric.UnsupportedChannel
	waiting []fabric.SendOp
}

func (*fullChannel) NewRequest() (fabric.Request, error) { return fabric.UnsupportedRequest{}, nil }
func (*fullChannel) Recv([]byte, fabric.RecvOp) error    { return nil }

func (ch *fullChannel) Send(_ []byte, op fabric.SendOp) error {
	if op.Flags&fabric.Detach == 0 {
		return fabric.ErrAgain
	}
	ch.waiting = append(ch.waiting, op)
	return nil
}

type fullEndpoint struct {
	fabric.UnsupportedEndpoint
	ch *fullChannel
}

func (e fullEndpoint) OpenChannel(fabric.ChannelConfig) (fabric.Channel, error) { return e.ch, nil }

// A fullMux is a mux on a fullChannel, whose peer the test plays.
type fullMux struct {
	*Mux
	t    *testing.T
	full *fullChannel
}

func newFullMux(t *testing.T) fullMux {
	ch := new(fullChannel)
	m, err := NewMux(fullEndpoint{ch: ch}, fabric.UnsupportedAddressVector{}, Config{Window: minWindow})
	require.NoError(t, err)
	t.Cleanup(func() {
		m.complete(fabric.Completion{Op: fabric.OpPeerLost, Err: net.ErrClosed})
		require.NoError(t, m.Close())
	})
	return fullMux{m, t, ch}
}

func (m fullMux) arrive(k kind, id connID, value uint64, size int) {
	m.complete(fabric.Completion{Op: fabric.OpRecv, Peer: testPeer, Tag: frame{kind: k, id: id | dialedBit}.tag(), Data: value, Len: size, Size: size})
}

// accept returns a connection whose peer claims an endless window.
func (m fullMux) accept() *Conn {
	l, err := m.Listen()
	require.NoError(m.t, err)
	m.arrive(kindOpen, 1, 1<<62, 0)
	c, err := l.Accept()
	require.NoError(m.t, err)
	require.NoError(m.t, l.Close())
	return c.(*Conn)
}

// endSends completes the sends that wait now, and returns them.
func (m fullMux) endSends() []fabric.SendOp {
	ended := m.full.waiting
	m.full.waiting = nil
	for _, op := range ended {
		m.complete(fabric.Completion{Op: fabric.OpSend, Peer: op.To, Context: op.Context})
	}
	return ended
}

func TestSmallWritesThatWaitAreJoined(t *testing.T) {
	m := newFullMux(t)
	c := m.accept()
	for range 1000 {
		_, err := c.Write([]byte{1})
		require.NoError(t, err)
	}
	require.Len(t, m.endSends(), m.maxChunks())
	require.Len(t, m.endSends(), 1)
	require.EqualValues(t, 1000, c.sent)
}

// The peer goes on sending without having seen its credit.
func TestCreditFramesThatWaitAreBounded(t *testing.T) {
	m := newFullMux(t)
	c := m.accept()
	const windows = 100
	for i := range uint64(windows) {
		m.arrive(kindData, 1, i*minWindow, minWindow)
		_, err := c.Read(make([]byte, minWindow))
		require.NoError(t, err)
	}
	require.Len(t, m.endSends(), m.maxChunks())
	rest := m.endSends()
	require.Len(t, rest, 1)
	require.EqualValues(t, (windows+1)*minWindow, rest[0].Data)
}

func TestRefusalsAreBoundedAndGiveTheirMemoryBack(t *testing.T) {
	m := newFullMux(t)
	for range 2 {
		for id := range connID(2 * maxRefusals) {
			m.arrive(kindOpen, id, minWindow, 0)
		}
		require.Equal(t, maxRefusals, m.conns, "each is kept until its reset has left")
		require.Len(t, m.endSends(), maxRefusals)
		require.Empty(t, m.remotes)
		require.Zero(t, cap(m.sends.sends))
	}
}

// Every failed frame reports the loss again, so one report must not cost a look at
// every connection.
func TestLossLooksOnlyAtTheConnectionsThatItEnds(t *testing.T) {
	m := newFullMux(t)
	c := m.accept()
	m.endSends()
	const trap = 2
	c.remote.conns[trap] = nil
	defer delete(c.remote.conns, trap)
	require.NotPanics(t, func() {
		m.complete(fabric.Completion{Op: fabric.OpSend, Peer: testPeer, Err: fabric.ErrPeerLost})
	})
	_, err := c.Write([]byte{1})
	require.ErrorIs(t, err, fabric.ErrPeerLost)
	require.Empty(t, c.remote.linked)
}
