//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/util/engine"
)

// A queue is a CQ of the port's pool.
type queue struct {
	cq       ibv.CQ
	size     int
	armed    bool
	expected int // requests in the send queues that use it
	index    int // in port.queues
}

func (p *port) createQueue(entries, vector int) (*queue, error) {
	cq, err := p.memory.ctx.CreateCQ(entries, vector)
	if err != nil {
		return nil, err
	}
	// A sleeper may have armed the port already.
	if err := cq.Arm(); err != nil {
		return nil, errors.Join(err, cq.Destroy())
	}
	q := &queue{cq: cq, size: entries, armed: true, index: len(p.queues)}
	p.queues = append(p.queues, q)
	return q, nil
}

func (p *port) destroyQueue(q *queue) error {
	last := len(p.queues) - 1 // it fills the gap, since with OwnCQ there is a queue for each link
	p.queues[last].index = q.index
	p.queues[q.index] = p.queues[last]
	p.queues[last] = nil
	p.queues = p.queues[:last]
	return q.cq.Destroy()
}

// The ID of a send request is the serial number of its link, a bit for the lane,
// and its place in the queue's sequence. That of a receive is its buffer's
// number, so its serial number is 0.
const (
	laneBit     = 1 << 32
	serialShift = 33
	maxSerial   = 1<<(64-serialShift) - 1
)

// After restAfter polls that found nothing, only one in restStride asks the
// device, so that a quiet port does not slow an endpoint's other transports.
const (
	restAfter  = 4096
	restStride = 16
)

func (p *port) Poll(thorough bool) bool {
	if len(p.links) == 0 && p.held == 0 {
		return false
	}
	if p.idlePolls++; p.idlePolls > restAfter && p.idlePolls%restStride != 0 && !thorough {
		return false
	}
	p.polling = true
	found := p.held > 0
	if found {
		p.dispatch(p.held)
		p.held = 0
	}
	receives := p.lease.CQ()
	for _, q := range p.queues {
		if q == receives || q.expected > 0 {
			found = p.reap(q, thorough) || found
		}
	}
	if len(p.dirty) > 0 {
		found = true
		p.settle()
	}
	p.polling = false
	if found {
		p.idlePolls = 0
	}
	p.pace.polled(thorough, p.idlePolls)
	return found
}

// reap handles a batch of completions or, with all, every one that q holds now.
func (p *port) reap(q *queue, all bool) (found bool) {
	for left := q.size; left > 0; left -= len(p.taken) {
		n := p.take(q)
		if n == 0 {
			break
		}
		found = true
		p.dispatch(n)
		if !all || n < len(p.taken) {
			break
		}
	}
	return found
}

func (p *port) take(q *queue) int {
	n, err := q.cq.Poll(p.taken[:])
	if err != nil {
		p.fail(err)
	}
	return n
}

func (p *port) dispatch(n int) {
	for i := range n {
		c := &p.taken[i]
		l, id := p.byQP[c.QP()], c.ID()
		if l != nil && c.Status() == ibv.Success {
			l.heard = true
		}
		switch serial := uint32(id >> serialShift); {
		case serial == 0:
			if l != nil && !l.ended {
				l.received(c, p.inbox.part(int(id)*p.sizes.chunk, p.sizes.chunk).buf)
			}
			p.spent = append(p.spent, uint32(id))
		case l == nil || l.serial != serial || l.ended:
		case id&laneBit != 0:
			l.lane.completed(uint32(id), c.Status())
		default:
			l.sent(uint32(id), c.Status())
		}
	}
	if len(p.spent) > min(p.sizes.receives/8, ibv.Batch/4) {
		if err := p.repost(); err != nil {
			p.fail(err)
		}
	}
}

func (p *port) repost() error {
	spent := p.spent
	p.spent = p.spent[:0]
	return p.srq.Post(p.inbox.addr, p.sizes.chunk, p.inbox.lkey, spent)
}

// mark has the next poll, or the end of this one, settle l.
func (p *port) mark(l *link) {
	p.idlePolls = 0
	if !l.marked {
		l.marked = true
		p.dirty = append(p.dirty, l)
	}
}

// alert is mark for work that no completion will wake a sleeper for.
func (p *port) alert(l *link) {
	p.mark(l)
	if !p.polling {
		p.host.Wake()
	}
}

func (p *port) settle() {
	for i := 0; i < len(p.dirty); i++ { // It may grow meanwhile.
		l := p.dirty[i]
		p.dirty[i], l.marked = nil, false
		l.settle()
	}
	p.dirty = p.dirty[:0]
}

func (p *port) Arm() bool {
	for _, q := range p.queues {
		if p.held > 0 {
			break
		}
		if q.armed {
			continue // Whatever came since it was found empty has raised a notification.
		}
		if err := q.cq.Arm(); err != nil {
			p.fail(err)
		}
		p.held = p.take(q)
		q.armed = p.held == 0
	}
	if p.held > 0 || len(p.dirty) > 0 {
		p.idlePolls = 0
		return false
	}
	return true
}

func (p *port) watcher(read func()) engine.Watcher {
	return func(uint32) {
		p.polling = true
		read()
		p.Poll(true)
		p.polling = false
	}
}

func (p *port) readNotifications() {
	for {
		cq, ok := p.memory.ctx.NextNotified()
		if !ok {
			return
		}
		p.counts.notifications++
		for _, q := range p.queues {
			q.armed = q.armed && q.cq != cq
		}
	}
}

func (p *port) readDeviceEvents() {
	for {
		e, ok := p.memory.ctx.NextEvent()
		if !ok {
			return
		}
		p.host.Log.Debug("device event", "device", p.adapter.Name, "event", e.Text, "qp", e.QP)
		l := p.byQP[e.QP]
		switch {
		case e.Kind == ibv.Fatal:
			p.fail(errors.New(e.Text))
		case l == nil || l.qp.Number != e.QP: // A lane learns from its completions.
		case e.Kind == ibv.QPBroken:
			l.fail(errors.New(e.Text))
		case e.Kind == ibv.LastReceive:
			l.quiesced = true
			p.mark(l)
		}
	}
}

func (p *port) readManager() {
	for {
		e, ok := p.manager.Next()
		if !ok {
			return
		}
		if e.Step == ibv.Requested {
			p.accept(e)
		} else if e.Step == ibv.Removed {
			p.fail(errors.New("it was removed"))
		} else if handle := p.handlers[e.ID]; handle != nil && e.Step != ibv.AddrChanged && e.Step != ibv.TimewaitOver {
			handle(e)
		}
	}
}

// fail ends every link, present and future.
func (p *port) fail(cause error) {
	if p.broken != nil {
		return
	}
	p.broken = fmt.Errorf("%s has failed: %w", p.adapter.Name, cause)
	p.host.Log.Error("the device has failed", "error", p.broken)
	for l := range p.links {
		l.fail(p.broken)
	}
}
