package engine

import (
	"errors"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// A stranger may turn out to be an inserted name that has a handle of its own. Its link and
// its messages then pass to that handle. The stranger's handle stays good for posts, as a
// second word for the same peer, for as long as it would have lasted anyway.

var errMerged = errors.New("its operations have moved to the peer's own link")

// current returns the handle under which the messages of h's peer arrive.
func (ep *endpoint) current(h fabric.Peer) fabric.Peer {
	if p := ep.knownPeer(h); p != nil {
		return p.current().handle
	}
	return h
}

func (p *peer) current() *peer {
	if p.mergedInto != nil {
		return p.mergedInto
	}
	return p
}

// merge makes the stranger s the peer of the inserted handle h.
func (ep *endpoint) merge(s *peer, h fabric.Peer) {
	if ep.knownPeer(s.handle) != s || s.mergedInto != nil {
		return
	}
	p := ep.peer(h)
	if p == nil {
		return
	}
	for _, l := range []*link{s.link, p.link} {
		if l != nil && (l.err != nil || !l.up && l.setup.search == nil) { // its teardown or its dial is among the jobs
			ep.loop.Later(func() { ep.merge(s, h) })
			return
		}
	}
	kept, dialing := s.link, p.link
	if dialing != nil && dialing.up { // the name leads to two endpoints, and the first keeps it
		return
	}
	ep.av.table.Retire(s.handle)
	ep.log.Debug("stranger recognised", "stranger", s.handle, "peer", h)
	s.handOver(&p.traffic)
	s.mergedInto, p.merged = p, append(p.merged, s)
	p.orphans, s.orphans = p.orphans+s.orphans, 0
	for c := range ep.conns.All() {
		c.carried.passFrom(s)
		for _, o := range c.orphans {
			o.link.passFrom(s)
		}
	}
	if kept != nil {
		kept.passFrom(s)
		s.link, p.link, p.lost = nil, kept, nil
	}
	if r, ok := ep.reports[s.handle]; ok {
		delete(ep.reports, s.handle)
		ep.addReport(h, r)
	}
	ep.redirectReceives(s.handle, h)
	if kept != nil && dialing != nil {
		kept.takeOver(dialing)
	}
	ep.recountFlushes(p)
	p.takeMessages(s)
	if kept != nil {
		for _, f := range kept.flows {
			f.roomMade()
			f.pump()
		}
	}
	ep.reclaim(p)
}

// passFrom does nothing unless l is a link of the merged stranger s, working or not.
func (l *link) passFrom(s *peer) {
	if l == nil || l.peer != s {
		return
	}
	l.peer, l.from = s.mergedInto, s.mergedInto.handle
	for _, f := range l.flows {
		if f.to != fabric.AnyPeer {
			f.to = l.from
		}
	}
}

// takeOver queues the operations of a link that never came up, and ends that link in silence.
func (l *link) takeOver(dialing *link) {
	dialing.cancelSetup()
	dialing.err = errMerged
	for _, o := range dialing.operations() {
		if o.state == opArmed {
			o.useLink(l)
			o.enter(&l.armed, opArmed)
			continue
		}
		f := l.flow(o.flow.number)
		o.useLink(l)
		o.flow = f
		f.pending++
		l.pending++
		if o.hasRoom {
			f.used++
		}
		if o.state == opParked {
			o.enter(&f.parked, opParked)
		} else {
			o.enter(&f.fenced, opQueued) // from where pump sorts them out
		}
	}
	for _, old := range dialing.flows {
		old.to = fabric.AnyPeer
		old.account.Abandon()
		f := l.flow(old.number)
		f.wantRoom = append(f.wantRoom, old.wantRoom...)
	}
	l.loop.Later(dialing.retryPendingConn)
}

// redirectReceives has the receives that name one handle name another, in their old places.
func (ep *endpoint) redirectReceives(from, to fabric.Peer) {
	for ch := range ep.channels() {
		ch.space.updateIndex() // which would not come back to an old place
		for _, o := range ch.operations(func(o *operation) bool { return o.kind == fabric.OpRecv && o.peer == from }) {
			q := ch.space.queue(o.flags&fabric.Untagged != 0)
			o.unindex()
			o.peer = to
			switch o.state {
			case opPosted:
				q.Receives.Remove(o.place)
				q.Receives.Restore(o.pattern(), o, o.place)
			case opDiscarding:
				q.discards.Remove(o.place)
				q.discards.Restore(o.pattern(), o, o.place)
			}
			if o.match.wanted.From == from {
				o.match.wanted.From = to
			}
			ch.space.index.add(o)
		}
	}
}

// takeMessages moves the stranger's messages behind p's own, and matches all as if they had just come.
func (p *peer) takeMessages(s *peer) {
	for m := range s.messages.All() {
		s.messages.Remove(&m.inPeer)
		p.messages.Push(&m.inPeer)
		m.flow.link.passFrom(s)
	}
	var flows []*flow
	for m := range p.messages.All() {
		if m.queue == nil || m.hidden {
			continue
		}
		m.queue.Messages.Remove(m.place)
		m.hide()
		if !slices.Contains(flows, m.flow) {
			flows = append(flows, m.flow)
		}
	}
	for _, f := range flows {
		if f.returned.standIns == 0 {
			f.hideLater()
			f.matchHidden()
		}
	}
}

// releaseMerged lets the handles of the strangers that became p go stale.
func (ep *endpoint) releaseMerged(p *peer) {
	for _, s := range p.merged {
		ep.av.table.Release(s.handle)
		ep.forget(s)
	}
	p.merged = nil
}
