package stream

import (
	"math/bits"

	"github.com/weft-fabric/weft/fabric"
)

// A frame leaves in one of two ways. A small one is injected, if the endpoint takes
// it at once, and has no completion. Any other is posted with Detach, so that it
// waits for room in the endpoint, and counts as unfinished until its completion.
// That count bounds what a connection has waiting there.

const (
	// injectSize is the largest payload that is injected, in place of being copied
	// to a chunk. A provider with a lower limit refuses, and the copy is then made.
	injectSize = 4096
	// keptSends is the size that the table of sends may keep when it is empty.
	keptSends = 1 << 10
)

// A send is a frame whose completion has not come.
type send struct {
	conn  *Conn
	kind  kind
	chunk []byte
	end   uint64 // if it ends a stream, its number among the remote's ends
}

// A sendTable finds a send by its context, which is never 0: that names an inject.
type sendTable struct {
	sends []send // by context-1
	free  []uint64
}

func (t *sendTable) add(s send) (context uint64) {
	last := len(t.free) - 1
	if last < 0 {
		t.sends = append(t.sends, s)
		return uint64(len(t.sends))
	}
	context, t.free = t.free[last], t.free[:last]
	t.sends[context-1] = s
	return context
}

func (t *sendTable) remove(context uint64) send {
	s := t.sends[context-1]
	t.sends[context-1] = send{}
	t.free = append(t.free, context)
	if len(t.free) == len(t.sends) && len(t.sends) > keptSends {
		*t = sendTable{}
	}
	return s
}

// maxChunks bounds a connection's queued chunks, and its unfinished sends, whatever
// window the peer claims to have.
func (m *Mux) maxChunks() int { return m.cfg.Window/frameSize + 2 }

// room is the number of bytes that the next call of send may take.
func (c *Conn) room() int {
	if c.out.len() >= c.m.maxChunks() {
		return 0
	}
	return int(min(c.credit-c.written, frameSize))
}

// send takes a piece of the stream.
func (c *Conn) send(piece []byte) {
	c.written += uint64(len(piece))
	c.lastEnd = c.remote.ends
	if len(piece) <= injectSize && c.m.transmits && c.unfinished == 0 && c.out.len() == 0 && c.inject(frame{kindData, c.id, c.sent}, piece) {
		c.sent = c.written
		return
	}
	c.out.write(piece)
	c.pump()
}

// owe sends a frame without payload, now or when an unfinished send ends. Its value
// is that of the moment when it leaves, so one credit frame stands for many.
func (c *Conn) owe(k kind) {
	if !c.muted {
		c.owed |= 1 << k
		c.pump()
	}
}

// next returns the frame to send now, if there is one. Credit goes ahead of data.
func (c *Conn) next() (f frame, ok bool) {
	f = frame{kind: kind(bits.TrailingZeros8(c.owed) % 8), id: c.id, value: c.sent}
	switch {
	case f.kind == kindOpen, f.kind == kindAccept, f.kind == kindCredit:
		f.value = c.in.limit
	case f.kind == kindReset && c.turnedAway:
		f.value = addressGivenUp
	case f.kind != kindReset && c.out.len() > 0:
		f.kind = kindData
	case f.kind.ends() && c.leaving > 0:
		return f, false // an announced frame's payload would leave after it
	}
	return f, f.kind != 0
}

// pump posts what the connection has to send, as far as its bound allows.
func (c *Conn) pump() {
	for f, ok := c.next(); ok; f, ok = c.next() {
		injected := (f.kind == kindCredit || f.kind == kindReset) && c.inject(f, nil)
		if !injected && (c.unfinished >= c.m.maxChunks() || !c.post(f)) {
			return
		}
		c.owed &^= 1 << f.kind
	}
}

// inject reports whether the endpoint took the frame. Whatever made it refuse,
// post either overcomes it or meets it again.
func (c *Conn) inject(f frame, payload []byte) bool {
	c.m.posted++
	return c.m.ch.Send(payload, fabric.SendOp{To: c.remote.peer, Tag: f.tag(), Data: f.value, Flags: fabric.Inject}) == nil
}

// post sends a frame with a completion. If it cannot, it ends the connection and
// reports false.
func (c *Conn) post(f frame) bool {
	m, s := c.m, send{conn: c, kind: f.kind}
	if f.kind == kindData {
		s.chunk = c.out.first()
	} else if f.kind.ends() {
		c.remote.ends++
		s.end = c.remote.ends
	}
	m.posted++
	op := fabric.SendOp{To: c.remote.peer, Tag: f.tag(), Data: f.value, Context: m.sends.add(s), Flags: fabric.Detach, Request: m.sendRoom}
	var err error
	if f.kind.ends() {
		err = m.sendEnd(f.kind, op)
	} else {
		err = m.ch.Send(s.chunk, op)
	}
	if err != nil {
		m.sends.remove(op.Context)
		c.link()
		m.lose(c.remote.peer, err)
		return false
	}
	c.unfinished++
	switch f.kind {
	case kindReset:
		c.setResetting(true)
	case kindData:
		c.leaving++
		c.sent += uint64(len(c.out.pop()))
		if c.room() > 0 {
			c.writer.wake()
		}
	}
	return true
}

// sendEnded takes the completion of a send, or the failure of an inject.
func (m *Mux) sendEnded(done *fabric.Completion) {
	if done.Context == 0 {
		m.injectFailed(done)
		m.lose(done.Peer, done.Err)
		return
	}
	s := m.sends.remove(done.Context)
	c := s.conn
	c.unfinished--
	switch s.kind {
	case kindData:
		freeChunk(s.chunk)
		c.leaving--
		c.lastEnd = c.remote.ends
		c.doubted = c.doubted || done.Err != nil
	case kindReset:
		c.setResetting(false)
	case kindFinish, kindClose:
		if done.Err == nil {
			c.endArrived(s)
		}
	default:
	}
	c.link() // completions are in order, so the losses of earlier links are behind it
	if done.Err != nil {
		m.lose(done.Peer, done.Err)
	}
	c.pump()
	c.settle()
}

// unlockAndFlush ends a call that may have sent frames. A transport may hold back all
// but the first of a burst until the next progress call. If no goroutine is waiting,
// none may come. One that is may have made its last, so every call that waits ends here.
func (m *Mux) unlockAndFlush() {
	flush := m.posted > 1 && m.waiting == 0
	if flush {
		m.posted = 1
	}
	m.mu.Unlock()
	if flush {
		_ = m.ep.Progress() // a closed endpoint is reported to the handler
	}
}
