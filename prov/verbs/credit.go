//go:build verbs && cgo

package verbs

import (
	"fmt"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A peer sends only into a receive buffer that it has been told of, so no device ever has
// to repeat a send, which iWARP cannot. A link always has a few buffers, small ones if need
// be. The large ones are the port's, and go to the links that are busy.
//
// The last credit is only for a send that grants some. So two sides that have both run
// out have a grant on its way.

// credits is a queue of receive buffers, each small or large.
type credits struct {
	count int
	large uint64 // a bit for each, from the oldest
}

func (c *credits) push(count int, large uint64) {
	c.large |= large << c.count
	c.count += count
}

func (c *credits) pop(count int) (large uint64) {
	large = c.large & (1<<count - 1)
	c.large >>= count
	c.count -= count
	return large
}

// An inbox is the receiving half of a link's bytes.
type inbox struct {
	ring   card.Ring[*card.Chunk] // the posted buffers
	large  int                    // of those
	spent  int                    // since the last refill
	owed   credits                // the last of ring, which the peer has not been told of
	wants  bool                   // large buffers
	active bool                   // since the last recall
	bytes  uint64                 // that the engine has had
}

// sharing is how a port's links stand with its large receive buffers.
type sharing struct {
	wanting int // links
	timer   *engine.Timer
	starved bool // a link has gone short, and the timer runs
}

const recallAfter = 10 * time.Millisecond

func (l *link) wantLarge(wants bool) {
	if in := &l.inbox; in.wants != wants {
		if in.wants = wants; wants {
			l.port.sharing.wanting++
		} else {
			l.port.sharing.wanting--
		}
	}
}

// openInbox posts the buffers that a hello stands for.
func (l *link) openInbox(id ibv.ID) error {
	if err := id.Prepare(l.qp); err != nil {
		return err
	}
	err := l.refill()
	if l.inbox.owed = (credits{}); err == nil && l.inbox.ring.Len() < wire.FirstCredits {
		return l.port.small.Shortage
	}
	return err
}

// refill posts buffers: the link's share of the large ones, and small ones up to the least.
func (l *link) refill() error {
	p, in := l.port, &l.inbox
	share := 0
	if in.wants {
		share = max(p.incoming.Limit/p.sharing.wanting, 1)
	}
	batch := p.receiveBatch[:0]
	for in.spent = 0; in.ring.Room() > 0; {
		var c *card.Chunk
		if in.large < share {
			if c = p.incoming.Get(); c == nil {
				share = 0
				p.starve()
			}
		}
		if c == nil && in.ring.Len() < wire.FirstCredits {
			if c = p.small.Get(); c == nil && l.admitted { // with no memory to lock, it keeps the large ones that it had
				c = p.incoming.Get()
			}
		}
		if c == nil {
			break
		}
		var large uint64
		if c.Home == &p.incoming {
			in.large, large = in.large+1, 1
		}
		in.owed.push(1, large)
		batch = append(batch, ibv.Receive{ID: l.requestID(ofInbox, in.ring.Push(c)), Local: c.Addr, Len: uint32(len(c.Buf)), LKey: uint32(c.Key)})
	}
	if in.ring.Len() < 2+2*p.sizes.farewells {
		return p.small.Shortage
	}
	if len(batch) == 0 {
		return nil
	}
	return l.qp.PostReceives(batch)
}

// refillDue spares most messages the cost of a post.
func (in *inbox) refillDue() bool { return 3*in.spent >= in.ring.Len() }

// grantDue reports whether credits are worth a send of their own.
func (in *inbox) grantDue() bool { return in.owed.count > 0 && 2*in.owed.count >= in.ring.Len() }

func (p *port) starve() {
	if !p.sharing.starved {
		p.sharing.starved = true
		p.sharing.timer.Reset(recallAfter)
	}
}

// recallIdle takes large buffers back from links that have not used them lately.
func (p *port) recallIdle() {
	p.sharing.starved = false
	for l := range p.links {
		in := &l.inbox
		if in.wants && !in.active && !l.ended {
			if l.wantLarge(false); in.large > 0 {
				p.counts.recalls++
				l.stream.flags |= wire.Recall
				p.mark(l)
			}
		}
		in.active = false
	}
	p.Poll(true)
}

func (l *link) takeBuffer() *card.Chunk {
	c := l.inbox.ring.Pop()
	if c.Home == &l.port.incoming {
		l.inbox.large--
	}
	return c
}

func (l *link) closeInbox() {
	l.wantLarge(false)
	for l.inbox.ring.Len() > 0 {
		l.takeBuffer().Release()
	}
}

func (l *link) received(seq uint32, c *ibv.Completion) {
	in := &l.inbox
	if ahead, ok := in.ring.Before(seq); !ok || ahead > 0 {
		return // One before it has failed.
	}
	if c.Status() != ibv.Success {
		if l.established { // Otherwise the connection manager says more.
			l.failWith("a receive", c)
		}
		return
	}
	l.heard = true
	l.establish() // Data may overtake the connection manager's last message.
	buffer := l.takeBuffer()
	in.spent++
	if err := l.deliver(buffer.Buf[:c.Len()]); err != nil {
		l.fail(err)
	}
	buffer.Release()
	if in.refillDue() || in.grantDue() {
		l.port.mark(l)
	}
}

func (l *link) deliver(data []byte) error {
	in, s := &l.inbox, &l.stream
	h, ok := wire.ParseHeader(data)
	if !ok || s.credits.count+int(h.Credits) > 64 || in.owed.count > in.ring.Len() {
		l.garbled = true
		return fmt.Errorf("%w: a malformed send of %d bytes, or one beyond its credit", fabric.ErrProtocol, len(data))
	}
	s.credits.push(int(h.Credits), uint64(h.Large))
	if h.Flags&^wire.IsControl != 0 {
		l.heed(h.Flags)
	}
	if h.Credits > 0 && s.waits() {
		l.port.mark(l)
	}
	switch data = data[wire.HeaderSize:]; {
	case h.Flags&wire.IsControl != 0:
		return l.onControl(data)
	case len(data) > 0 && !l.garbled:
		in.active, in.bytes = true, in.bytes+uint64(len(data))
		l.conn.Receive(data)
	}
	return nil
}

func (l *link) heed(flags wire.Flags) {
	s := &l.stream
	if flags&wire.Hungry != 0 && l.admitted {
		l.wantLarge(true)
	}
	if flags&wire.Recall != 0 {
		s.recalled = true
	}
	s.mayProbe = s.mayProbe || flags&wire.Open != 0
	if flags&wire.Invite != 0 && l.admitted && l.mayHaveLanes() {
		l.lane.want()
	}
	l.port.mark(l)
}
