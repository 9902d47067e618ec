package stream

import (
	"errors"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
)

// receiveSlots is the number of receives that all connections share. Each is
// posted again as soon as it completes, whether or not anyone reads: that is
// why a credit frame never waits for a reader.
const receiveSlots = 32

// complete is the channel's handler. It runs inside progress.
func (m *Mux) complete(done fabric.Completion) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dead != nil {
		return
	}
	switch done.Op {
	case fabric.OpRecv:
		m.received(&done)
	case fabric.OpSend:
		m.sendEnded(&done)
	case fabric.OpPeerLost:
		if done.Peer == fabric.AnyPeer {
			m.collapse(done.Err)
			return
		}
		m.lose(done.Peer, done.Err)
		m.linkEnded(done.Peer, done.Len > 0)
	case opDrained:
		m.drained(done.Context)
	}
}

func (m *Mux) postReceive(slot int) {
	op := fabric.RecvOp{Ignore: ^uint64(0), Context: uint64(slot), Flags: fabric.Detach, Request: m.recvRoom}
	if err := m.ch.Recv(m.slots[slot][:frameSize], op); err != nil {
		m.collapse(err)
	}
}

func (m *Mux) received(done *fabric.Completion) {
	slot := int(done.Context)
	switch {
	case done.Err == nil || errors.Is(done.Err, fabric.ErrTruncated):
		if m.deliver(done, m.slots[slot][:done.Len]) {
			m.slots[slot] = newChunk()
		}
	case done.Peer != fabric.AnyPeer:
		m.lose(done.Peer, done.Err)
	}
	m.postReceive(slot)
}

// deliver acts on one frame, and reports whether it kept the chunk.
func (m *Mux) deliver(done *fabric.Completion, chunk []byte) (kept bool) {
	f, err := parseFrame(done.Tag, done.Data, done.Size)
	var c *Conn
	if r := m.remotes[done.Peer]; r != nil {
		c = r.conns[f.id]
	}
	switch {
	case c == nil && f.kind == kindOpen && err == nil:
		m.admit(done.Peer, f)
	case c == nil && (f.kind == kindOpen || f.kind == kindAccept):
		m.refuse(done.Peer, f.id)
	case c == nil || c.readErr != nil:
		// The peer sent it before it learnt that the connection had ended.
	default:
		if err == nil {
			kept, err = c.receive(f, chunk)
		}
		if err != nil {
			c.abort(&lossError{syscall.ECONNRESET, err})
		}
	}
	return kept
}

func (c *Conn) receive(f frame, chunk []byte) (kept bool, err error) {
	switch f.kind {
	case kindOpen:
		return false, violation("a stream was opened twice")
	case kindAccept:
		c.accepted, c.window, c.credit = true, f.value, max(c.credit, f.value)
	case kindReset:
		c.excuse()
		if c.accepted {
			c.fail(syscall.ECONNRESET)
		} else if f.value == addressGivenUp {
			c.fail(errGivenUp)
		} else {
			c.fail(errRefused)
		}
	case kindCredit:
		c.credit = max(c.credit, f.value)
		c.writer.wake()
		return false, nil
	case kindData:
		if !c.closed {
			kept, err = c.in.put(f.value, chunk)
		}
		if c.deaf && !c.closed {
			c.dropInput()
		}
		if c.awaited && err == nil {
			c.confirm()
		}
	case kindFinish, kindClose:
		if !c.closed {
			err = c.in.end(f.value)
		}
		if f.kind == kindClose && err == nil {
			c.excuse()
			c.mute(syscall.EPIPE)
			c.awaited = f.value > 0 && c.lost == nil
			c.confirm()
		}
	}
	c.reader.wake()
	return kept, err
}
