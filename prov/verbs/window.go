//go:build verbs && cgo

package verbs

import (
	"slices"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
)

// An offer's windows are opened on the queue pair for messages, ahead of its announcement,
// so they are open by the time that the peer has their keys. They are closed on the
// target's, which has nothing else to do, so that never waits behind other requests.

// planWindows gives an offer that holds its registrations the keys that its windows will have.
func (l *link) planWindows(index uint32, pieces [][]byte) bool {
	p, o := l.port, &l.offers.all[index]
	for i, piece := range pieces {
		if o.windows[i] == (ibv.Window{}) {
			var err error
			if o.windows[i], err = p.memory.ctx.NewWindow(); err != nil {
				p.cannotRegister(err)
				o.held = p.memory.drop(o.held)
				return false
			}
		}
		o.spans[i] = spanOf(o.held[i], piece)
		o.spans[i].RKey = o.windows[i].NextKey(p.pace.Software)
	}
	o.opening, l.offers.closed = true, append(l.offers.closed, index)
	return true
}

// openWindows posts those that wait, and reports whether there was room for all.
func (l *link) openWindows() bool {
	p, s, t := l.port, &l.stream, &l.offers
	for len(t.closed) > 0 {
		if s.ring.Room() == 0 || l.err != nil {
			return false
		}
		index := t.closed[0]
		o, posted := &t.all[index], send{}
		i := o.opened
		if o.opened++; o.opened == len(o.held) {
			t.closed, posted.place = slices.Delete(t.closed, 0, 1), uint16(index+1)
		}
		s.quiet = 0
		p.pace.Expect()
		p.counts.windows++
		id := l.requestID(ofStream, s.ring.Push(posted))
		if err := o.windows[i].Open(l.qp, id, o.held[i].Handle(), o.spans[i].Addr, o.spans[i].Len, p.pace.Software); err != nil {
			l.fail(err)
		}
	}
	return true
}

func (l *link) windowsOpened(index uint32) {
	o := &l.offers.all[index]
	if o.opening = false; !o.stands {
		l.closeWindows(index)
	}
}

// closeWindows revokes the keys of an offer that has ended.
func (l *link) closeWindows(index uint32) {
	t, o := &l.target, &l.offers.all[index]
	if o.opened > 0 && (t.qp == nil || t.ring.Room() < o.opened) {
		l.destroyWindows(o)
	}
	if o.opened == 0 {
		l.endOffer(index)
	}
	for i := range o.opened {
		l.port.pace.Expect()
		if err := o.windows[i].Close(t.qp, l.requestID(ofTarget, t.ring.Push(index)), o.held[i].Handle()); err != nil {
			l.fail(err)
		}
	}
}

// windowClosed takes the oldest request of the target. It fails if a refused access of the
// peer's has broken the queue pair.
func (l *link) windowClosed(succeeded bool) {
	index := l.target.ring.Pop()
	o := &l.offers.all[index]
	i := len(o.held) - o.opened
	if !succeeded {
		l.port.note(o.windows[i].Destroy())
	}
	if o.opened--; o.opened == 0 {
		l.endOffer(index)
	}
}

// destroyWindows is the slow way to close them.
func (l *link) destroyWindows(o *offer) {
	for i := range o.windows {
		l.port.note(o.windows[i].Destroy())
	}
	o.opened = 0
}

func (l *link) endOffer(index uint32) {
	o := &l.offers.all[index]
	o.held = l.port.memory.drop(o.held)
	l.offers.freeIfIdle(index)
}
