//go:build verbs && cgo

package verbs

import (
	"errors"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
)

// A queue is a CQ of the port's pool.
type queue struct {
	cq    ibv.CQ
	size  int
	armed bool
	index int // in port.queues
}

func (p *port) createQueue(entries, vector int) (*queue, error) {
	cq, err := withRoom(func() (ibv.CQ, error) { return p.channel.CreateCQ(entries, vector) })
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

// The ID of a request is the serial number of its link, its queue, and its place in that
// queue's sequence.
const (
	queueShift  = 32
	serialShift = 35
	maxSerial   = 1<<(64-serialShift) - 1
)

type linkQueue uint8

const (
	ofInbox linkQueue = iota
	ofStream
	ofProbe
	ofLane
	ofTarget
	ofFarewell
)

func (l *link) requestID(q linkQueue, seq uint32) uint64 {
	return uint64(l.serial)<<serialShift | uint64(q)<<queueShift | uint64(seq)
}

func (p *port) Poll(thorough bool) bool {
	if len(p.links) == 0 && p.held == 0 || p.pace.Rests(thorough) {
		return false
	}
	p.polling = true
	found := p.held > 0
	if found {
		p.dispatch(p.held)
		p.held = 0
	}
	for _, q := range p.queues {
		found = p.reap(q, thorough) || found
	}
	p.checkHealth()
	if len(p.dirty) > 0 {
		found = true
		p.settle()
	}
	p.polling = false
	p.pace.Polled(thorough, found)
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
		if l == nil || l.serial != uint32(id>>serialShift) {
			continue
		}
		switch seq, q := uint32(id), linkQueue(id>>queueShift&(1<<(serialShift-queueShift)-1)); {
		case q == ofFarewell:
			l.free()
		case l.ended:
		case q == ofInbox:
			l.received(seq, c)
		case q == ofStream:
			l.sent(seq, c)
		case q == ofProbe:
			l.probed(c)
		case q == ofLane:
			l.lane.completed(seq, c)
		case q == ofTarget:
			if ahead, ok := l.target.ring.Before(seq); ok && ahead == 0 {
				l.windowClosed(c.Status() == ibv.Success)
			}
		}
	}
}

// mark has the next poll, or the end of this one, settle l.
func (p *port) mark(l *link) {
	p.pace.Expect()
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
	p.checkHealth()
	for _, q := range p.queues {
		if p.held > 0 || p.broken != nil {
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
		p.pace.Expect()
		return false
	}
	return true
}

func (p *port) readNotifications() {
	for {
		cq, ok := p.channel.NextNotified()
		if !ok {
			return
		}
		p.counts.notifications++
		for _, q := range p.queues {
			q.armed = q.armed && !q.cq.Is(cq)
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
