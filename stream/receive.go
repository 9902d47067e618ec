package stream

import (
	"errors"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

const (
	// receiveSlots is the number of receives that all connections share. Each is
	// posted again as soon as it completes, whether or not anyone reads: that is
	// why a credit frame never waits for a reader.
	receiveSlots = 32
	// A peer that stops in the middle of frames keeps their receives. The mux looks
	// for that once in each patrolPeriod, and adds more, up to maxReceiveSlots.
	patrolPeriod    = 100 * time.Millisecond
	maxReceiveSlots = 4096
)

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
	case opDrained:
		m.drained(done.Context)
	}
}

func (m *Mux) addReceives() {
	for range receiveSlots {
		m.slots = append(m.slots, newChunk())
		m.postReceive(len(m.slots) - 1)
	}
}

// schedulePatrol starts the timer, unless there is no second peer to hold up.
func (m *Mux) schedulePatrol() {
	if m.patrolling == nil && m.dead == nil && (m.listener != nil || len(m.remotes) > 1) {
		m.patrolling = time.AfterFunc(patrolPeriod, m.patrol)
	}
}

// patrol adds receives for as long as frames wait, none arrives, and the
// endpoint has room for more.
func (m *Mux) patrol() {
	m.mu.Lock()
	defer m.mu.Unlock()
	quiet := func() bool { return !m.heard && m.dead == nil }
	for quiet() && m.recvRoom.Done() && len(m.slots) < maxReceiveSlots {
		m.mu.Unlock()
		_, found, _ := m.ch.Peek(fabric.RecvOp{Ignore: ^uint64(0)}) // fails only if closed
		m.mu.Lock()
		if !found || !quiet() {
			break
		}
		m.addReceives()
	}
	m.heard, m.patrolling = false, nil
	m.schedulePatrol()
}

func (m *Mux) postReceive(slot int) {
	op := fabric.RecvOp{Ignore: ^uint64(0), Context: uint64(slot), Flags: fabric.Detach, Request: m.recvRoom}
	if err := m.ch.Recv(m.slots[slot][:frameSize], op); err != nil {
		m.collapse(err)
	}
}

func (m *Mux) received(done *fabric.Completion) {
	slot := int(done.Context)
	m.heard = true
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
		c.accepted, c.credit = true, max(c.credit, f.value)
	case kindReset:
		if c.accepted {
			c.fail(syscall.ECONNRESET)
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
		if c.awaited && err == nil {
			c.confirm()
		}
	case kindFinish, kindClose:
		if !c.closed {
			err = c.in.end(f.value)
		}
		if f.kind == kindClose && err == nil {
			c.mute(syscall.EPIPE)
			c.awaited = f.value > 0 && c.lost == nil
			c.confirm()
		}
	}
	c.reader.wake()
	return kept, err
}
