package engine

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/address"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/route"
)

const (
	// A failed dial waits for so long, at most, for a look-up of its host name. One
	// that takes longer serves the next dial.
	lookupWait = 2 * time.Second
	// partingTime is for the last word on an attempt, which only the peer's log needs.
	partingTime = 100 * time.Millisecond
)

// A search dials a peer's addresses as its plan says, until the peer proves itself on one.
type search struct {
	ep       *endpoint
	peer     fabric.Peer
	link     *link // that is to get the connection; nil in an inquiry (see recognize.go)
	plan     *route.Plan
	remote   handshake.Remote
	host     route.Host // zero for this one, which needs no hints
	attempts []*Conn
	timer    *progress.Timer // until the plan has another attempt
	stopped  bool
	renewal  renewal
}

// A renewal looks a host name up again: when all its addresses have failed, and now
// and then while they are silent.
type renewal struct {
	timer    *progress.Timer // nil if the name has no host name
	interval time.Duration   // between look-ups
	lookup   *address.Lookup // that is under way
	tick     time.Duration   // between looks at that
	deadline time.Duration   // of the wait for the last one
	err      error           // of the latest
}

func (ep *endpoint) newSearch(h fabric.Peer, e address.Entry, timeout time.Duration) *search {
	transports := make([]route.Transport, len(ep.media))
	for i, m := range ep.media {
		transports[i] = route.Transport{Name: m.name, Err: m.err, Outage: m.outage, HeadStart: m.traits.HeadStart}
		if m.err == nil {
			transports[i].Own = ep.hosts[i].port.Addresses()
		}
	}
	name := e.Name.Parts()
	s := &search{ep: ep, peer: h, remote: handshake.Remote{Secret: name.Secret}}
	s.timer = ep.loop.NewTimer(s.advance)
	peer := route.Peer{WellKnown: e.Resolved(), Addresses: name.Addresses, SameHost: name.Host == ep.av.table.Host}
	if peer.WellKnown != nil {
		s.host.IP = peer.WellKnown[0].Addr()
	} else if !peer.SameHost {
		s.host.ID = name.Host
	}
	peer.Hint = ep.dom.hints.Recall(s.host, ep.loop.Now())
	s.plan = route.NewPlan(transports, peer, timeout)
	if e.HasHostName() {
		s.renewal = renewal{timer: ep.loop.NewTimer(s.renew), interval: timeout / 8}
		s.renewal.timer.Reset(s.renewal.interval)
	}
	return s
}

func (s *search) remember(r *route.Route) {
	if s.host != (route.Host{}) {
		s.ep.dom.hints.Remember(s.host, s.plan.Hint(r), s.ep.loop.Now())
	}
}

// over reports whether the search has stopped, or is about to.
func (s *search) over() bool { return s.stopped || s.link != nil && s.link.err != nil }

// advance makes the attempts that are due. It is not for an upcall.
func (s *search) advance() {
	if s.over() {
		return
	}
	r, wait := s.plan.Next(s.ep.loop.Now())
	for ; r != nil; r, wait = s.plan.Next(s.ep.loop.Now()) {
		s.attempt(r)
	}
	if s.timer.Stop(); wait > 0 {
		s.timer.Reset(wait)
	}
	if err := s.plan.Err(); err != nil && !s.awaitsLookup() {
		s.giveUp(err)
	}
}

func (s *search) attempt(r *route.Route) {
	ep := s.ep
	c := ep.newConn(ep.hosts[r.Transport])
	c.link, c.search, c.route = s.link, s, r
	c.dialer = handshake.NewDialer(&ep.identity, &s.remote, ep.dom.world.random)
	wire, err := c.host.port.Dial(Target{Addr: r.Addr, WellKnown: r.WellKnown}, c)
	if err != nil {
		s.plan.Failed(r, ep.loop.Now(), err)
		return
	}
	c.attach(wire)
	s.attempts = append(s.attempts, c)
	c.timer.Reset(r.Limit)
	ep.loop.WakePoller()
}

func (s *search) giveUp(err error) {
	if s.renewal.err != nil {
		err = fmt.Errorf("%w; a new look-up failed: %w", err, s.renewal.err)
	}
	if s.link != nil {
		s.link.fail(lost(err))
	} else {
		s.ep.endInquiry(s.peer)
	}
}

// connected starts the handshake.
func (s *search) connected(c *Conn) {
	c.timer.Stop()
	s.plan.Connected(c.route, s.ep.loop.Now())
	c.openHandshake()
}

func (s *search) failed(c *Conn, err error) {
	if c.dialer.Requested() { // another address would make a second request
		s.link.peer.connection.hear(c.dialer)
		s.link.fail(lost(err))
		return
	}
	s.plan.Failed(c.route, s.ep.loop.Now(), err)
	s.moveOn(c)
}

// timedOut says that c has not connected in time.
func (s *search) timedOut(c *Conn) {
	if b, ok := c.wire.(Backlogger); ok && b.Backlogged() {
		s.failed(c, ErrBacklog)
	} else if extra := s.plan.NoConnection(c.route, s.ep.loop.Now(), c.wire.String()); extra > 0 {
		c.timer.Reset(extra)
	} else {
		s.moveOn(c)
	}
}

// again drops an attempt, and repeats it after a pause.
func (s *search) again(c *Conn, pause time.Duration) {
	s.plan.Again(c.route, s.ep.loop.Now()+pause)
	s.moveOn(c)
}

// moveOn drops an attempt whose end the plan knows of.
func (s *search) moveOn(c *Conn) {
	if l := s.link; l != nil && l.conn == c {
		s.ep.loop.Later(l.retryPendingConn)
	}
	s.drop(c)
	s.ep.loop.Later(s.advance)
}

// proved ends the race, in favour of c.
func (s *search) proved(c *Conn) {
	s.plan.Proved(c.route)
	s.timer.Stop()
	s.renewal.timer.Stop()
	for _, other := range slices.Clone(s.attempts) {
		if other != c {
			s.drop(other)
		}
	}
}

func (s *search) drop(c *Conn) {
	if l := s.link; l != nil && l.conn == c {
		l.conn = nil
		l.forgetInstance()
	}
	parting := c.dialer.Parting()
	if parting == nil || len(c.unsent) > 0 {
		c.drop()
		return
	}
	c.sendHandshake(parting)
	c.drain()
	c.drainDeadline = min(c.drainDeadline, s.ep.loop.Now()+partingTime)
}

// stop drops all attempts. It does nothing to a nil search.
func (s *search) stop() {
	if s == nil {
		return
	}
	s.stopped = true
	s.timer.Stop()
	s.renewal.timer.Stop()
	for len(s.attempts) > 0 {
		s.drop(s.attempts[0])
	}
}

// awaitsLookup reports whether a search with no address left may yet get a new one.
func (s *search) awaitsLookup() bool {
	r, now := &s.renewal, s.ep.loop.Now()
	if r.timer == nil {
		return false
	}
	if r.deadline == 0 {
		r.deadline, r.tick = now+min(lookupWait, s.ep.dom.cfg.ConnectTimeout), 0
		r.lookup = cmp.Or(r.lookup, s.ep.av.table.LookAgain(s.peer))
		r.timer.Reset(0)
	}
	return r.lookup != nil && now < r.deadline
}

// renew starts a look-up, or sees whether it has ended. It polls, since the look-up's
// goroutine cannot take a lock that the caller may have done away with.
func (s *search) renew() {
	r, table := &s.renewal, &s.ep.av.table
	if r.lookup == nil {
		r.lookup, r.tick = table.LookAgain(s.peer), 0
	}
	if r.lookup == nil { // the name has been removed
		return
	}
	if done, err := r.lookup.Result(); done {
		e, _ := table.Lookup(s.peer)
		s.plan.Add(e.Resolved())
		r.lookup, r.err, r.interval = nil, err, min(2*r.interval, time.Minute)
		r.timer.Reset(r.interval)
	} else {
		r.tick = nextLook(r.tick)
		r.timer.Reset(r.tick)
	}
	s.advance()
}
