package stream

import (
	"errors"
	"maps"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// shut closes this side of the connection.
func (c *Conn) shut() {
	if c.closed {
		return
	}
	c.closed, c.in = true, inbox{}
	c.freePort()
	for _, w := range []*waiter{&c.reader, &c.writer} {
		c.m.setDeadline(w, time.Time{})
		w.wake()
	}
	c.owe(kindClose)
	c.confirm()
}

// confirm answers the peer's Close, once its bytes are all here or are not wanted.
// A peer without [fabric.Transmitted] waits for that.
func (c *Conn) confirm() {
	if c.awaited && (c.closed || c.in.arrived == c.in.limit) {
		c.reset()
	}
	c.settle()
}

// reset sends the last frame of a muted connection.
func (c *Conn) reset() {
	c.awaited, c.owed = false, 1<<kindReset
	c.pump()
}

func (c *Conn) setResetting(resetting bool) {
	switch {
	case resetting && !c.resetting:
		c.remote.resets++
	case !resetting && c.resetting:
		c.remote.resets--
	}
	c.resetting = resetting
}

// mute drops what was not sent, and fails writes.
func (c *Conn) mute(err error) {
	if c.writeErr == nil {
		c.writeErr = err
	}
	c.muted, c.awaited, c.owed, c.out = true, false, 0, buffer{}
	c.writer.wake()
}

// stop ends both directions.
func (c *Conn) stop(err error) {
	c.doubtUnsent()
	c.mute(err)
	if c.readErr == nil {
		c.readErr = err
	}
	c.reader.wake()
}

// fail ends the connection, without a word to the peer.
func (c *Conn) fail(err error) {
	c.stop(err)
	c.setResetting(false)
	c.settle()
}

// abort ends the connection, and tells the peer.
func (c *Conn) abort(err error) {
	tell := (!c.muted || c.awaited || c.owed != 0) && c.m.dead == nil
	c.stop(err)
	if tell {
		c.reset()
	}
	c.settle()
}

// settle forgets the connection once it has no more to send or to receive.
// Frames that are still on their way to it are then dropped.
func (c *Conn) settle() {
	if !c.closed && c.readErr == nil || c.owed != 0 || c.resetting || c.undecided() || c.forgotten() {
		return
	}
	m := c.m
	c.judge()
	c.remote.remove(c)
	c.closer.wake()
	c.writer.wake()
	m.conns--
	if m.conns == 0 {
		m.closer.wake()
	}
	m.tidy(c.remote)
}

func (c *Conn) forgotten() bool { return c.remote.conns[c.id] != c }

// link notes that the connection uses the present link to its peer.
func (c *Conn) link() {
	if c.linked || c.lost != nil || c.forgotten() {
		return
	}
	c.linked = true
	if c.remote.linked == nil {
		c.remote.linked = map[*Conn]struct{}{}
	}
	c.remote.linked[c] = struct{}{}
}

// lose ends the connections that used a peer's link. Writes fail at once. Frames
// that had arrived may still be queued in the endpoint, so reads fail only when
// a completion posted behind those comes round.
func (m *Mux) lose(peer fabric.Peer, cause error) {
	r := m.remotes[peer]
	if r == nil {
		return
	}
	r.down = true
	lost := slices.Collect(maps.Keys(r.linked))
	r.linked, r.lost = nil, append(r.lost, lost...)
	for _, c := range lost {
		errno := syscall.ECONNRESET
		if !c.accepted {
			errno = dialErrno(cause)
		}
		c.lost = &lossError{errno, cause}
		c.doubtUnsent()
		c.mute(c.lost)
		c.settle()
	}
	m.tidy(r)
	if len(lost) > 0 {
		m.lastLoss++
		m.losses[m.lastLoss] = lost
		go m.drain(peer, m.lastLoss, cause)
	}
}

func (m *Mux) drain(peer fabric.Peer, loss uint64, cause error) {
	if !errors.Is(cause, fabric.ErrPeerLost) {
		// A frame failed on a link that may live, and the peer must learn of it.
		_ = m.ep.Disconnect(peer) // fails only if the link is gone
	}
	for {
		_, found, err := m.ch.Peek(fabric.RecvOp{From: peer, Ignore: ^uint64(0)})
		if err != nil || !found {
			break
		}
		runtime.Gosched()
	}
	// These fail only if the channel is closed, which ends all connections.
	_ = m.ch.Post(fabric.Completion{Op: opDrained, Context: loss})
	_ = m.ep.Progress()
}

// opDrained marks the completion from drain. A mux has no collectives.
const opDrained = fabric.OpCollective

func (m *Mux) drained(loss uint64) {
	for _, c := range m.losses[loss] {
		c.fail(c.lost)
	}
	delete(m.losses, loss)
}
