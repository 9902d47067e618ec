// Package route chooses which of a peer's addresses to dial, when, and for how long.
// It does no I/O, and has no clock.
package route

import (
	"fmt"
	"math"
	"net/netip"
	"syscall"
	"time"
)

const (
	// A silent route has stagger to itself before the next of its transport joins it. A slower
	// transport waits for the timeout divided by patienceShare, since the link keeps the winner.
	stagger       = 250 * time.Millisecond
	patienceShare = 8

	maxTimerRestarts = 8 // for one wait

	// afterOutage is the last try of a route that must outlast an outage. It leaves
	// time for one repeat of a request for a neighbour's address.
	afterOutage = 2 * time.Second

	never = time.Duration(math.MaxInt64)
)

// A Route is one address on one transport.
type Route struct {
	Transport int // an index into the plan's transports
	Addr      string
	WellKnown bool
	// Limit is how long the present attempt has to connect.
	Limit time.Duration

	shared bool // this host has the address too, and the peer is on another

	tried   bool
	since   time.Duration // when it was first tried, or last became present
	present bool          // something is there, and is only slow
	spent   time.Duration // on attempts that did not connect, and on pauses
	setback error         // of its last attempt
	due     time.Duration // of the next attempt
	pause   time.Duration // before that
	resets  int
	excuses int // see backlogExcuses

	// The present attempt.
	active, connected bool
	started           time.Duration // when its timer was set
	timerRestarts     int
	last              bool // it began after the time was spent
}

// A Plan races a peer's routes. They start in order, each when those before it have
// failed or had their head start. One that fails is dropped, unless the cause may
// pass: see [Plan.Failed]. When its time is spent, each gets a last try.
//
//	Next --+--> Connected --+--> Proved --+--> Explain   the handshake succeeded
//	       |                +-------------+--> Again     the peer asks for another dial
//	       +--> NoConnection              |
//	       +----------------+-------------+--> Failed
type Plan struct {
	transports []Transport
	routes     []*Route // that are left, best first
	wellKnown  []netip.AddrPort
	hint       Hint
	timeout    time.Duration
	dialOnly   bool

	winner   *Route        // on which the peer has proved itself
	short    time.Duration // the time for which descriptors have been short
	answered bool          // a route has failed in a way that rules an outage out

	wake          time.Duration // when Next is to start another route, or 0
	timerRestarts int

	skipped  []skip
	failures []failure
}

func (p *Plan) patience() time.Duration { return p.timeout / patienceShare }

// Next starts an attempt, and returns its route. If none is due it returns nil, and how
// long to wait unless an attempt has news first. A wait of 0 is for such news alone.
func (p *Plan) Next(now time.Duration) (r *Route, wait time.Duration) {
	p.forgiveLateness(now)
	first := never
	for i, r := range p.routes {
		if r.active || p.winner != nil && p.winner != r {
			continue
		}
		due := r.due
		if p.winner == nil {
			for _, better := range p.routes[:i] {
				due = max(due, p.yieldsAt(better, r))
			}
		}
		if due <= now {
			p.start(r, now)
			return r, 0
		}
		first = min(first, due)
	}
	if first == never {
		return nil, 0
	}
	p.wake = first
	return nil, first - now
}

// forgiveLateness renews the head starts if this side has not been polling: a dial
// may need several polls, and is not to blame.
func (p *Plan) forgiveLateness(now time.Duration) {
	if p.wake != 0 && now-p.wake > p.patience()/4 && p.timerRestarts < maxTimerRestarts {
		p.timerRestarts++
		for _, r := range p.routes {
			if r.active {
				r.since = now
			}
		}
	}
	p.wake = 0
}

// yieldsAt returns the time from which a better route lets r be tried.
func (p *Plan) yieldsAt(better, r *Route) time.Duration {
	slower := r.Transport != better.Transport
	switch {
	// A brief shortage, or a peer that is stopped, must not leave the link on a slower transport.
	case !better.tried, isShortage(better.setback), better.present && slower:
		return never
	case r.tried, better.setback != nil && !better.present:
		return 0
	// What is present and says nothing may be some other program.
	case better.present:
		return better.since + p.patience()
	case slower && !p.hint.passedOver(better):
		return better.since + max(p.patience(), min(p.transports[better.Transport].HeadStart, p.timeout/4*3))
	}
	return better.since + min(stagger, p.patience())
}

// allowed is the time for which a route may go unanswered.
func (p *Plan) allowed(r *Route) time.Duration {
	if p.answered {
		return p.timeout
	}
	return max(p.timeout, p.transports[r.Transport].Outage)
}

func (p *Plan) start(r *Route, now time.Duration) {
	if !r.tried {
		r.tried, r.since = true, now
		// Waiting for its turn counts, so that all routes end at about the same time.
		for _, other := range p.routes {
			if other.active && !other.connected {
				r.spent = max(r.spent, other.spent+min(now-other.started, other.Limit))
			}
		}
	}
	remaining := p.allowed(r) - r.spent
	r.active, r.started, r.timerRestarts, r.connected, r.last = true, now, 0, false, remaining <= 0
	// A kernel repeats a request ever more seldom, so no attempt outlasts the timeout,
	// and only a fresh one shows that an outage has not ended.
	r.Limit = min(remaining, p.timeout)
	if r.last && !p.answered && p.transports[r.Transport].Outage > 0 {
		r.Limit = afterOutage
	}
	r.Limit = max(r.Limit, p.patience()/4)
}

// NoConnection says that an attempt, on the link so described, has not connected
// in time. It ends, and the result is 0. But if the call is very late, this side
// was not polling and the route is not to blame: the attempt goes on for extra.
func (p *Plan) NoConnection(r *Route, now time.Duration, link string) (extra time.Duration) {
	late := now - r.started - r.Limit
	if late > r.Limit/4 && r.timerRestarts < maxTimerRestarts {
		r.timerRestarts++
		r.started = now
		return max(r.Limit, 1)
	}
	if r.excuses > 0 {
		r.excuses--
		r.active = false
		return 0
	}
	p.end(r)
	r.spent, r.setback = r.spent+r.Limit, errNoAnswer
	if r.last {
		p.drop(r, fmt.Errorf("%w: no answer within %s (%v); WEFT_INTERFACE picks the network; %s",
			syscall.ETIMEDOUT, p.describeAllowed(r), link, backlogHint))
	}
	return 0
}

func (p *Plan) describeAllowed(r *Route) string {
	if allowed := p.allowed(r); allowed > p.timeout {
		return fmt.Sprintf("the peer timeout of %v, which extends the default connect timeout", allowed)
	}
	return fmt.Sprintf("the connect timeout of %v", p.timeout)
}

// Connected says that the medium is up. From then on the attempt has no limit,
// since a peer may be stopped for any time.
func (p *Plan) Connected(r *Route, now time.Duration) {
	if !r.present {
		r.since = now
	}
	r.connected, r.present, r.setback = true, true, nil
}

// Proved says that the peer has proved itself on r. All other attempts end, and
// none starts unless r fails.
func (p *Plan) Proved(r *Route) {
	for _, other := range p.routes {
		if other != r && other.active {
			p.end(other)
			other.setback = errNoAnswer
		}
	}
	p.winner = r
}

// Again ends an attempt at the peer's request. The next is due at the given time.
func (p *Plan) Again(r *Route, due time.Duration) { r.active, r.due = false, due }

func (p *Plan) end(r *Route) {
	r.active, r.present = false, false
	if p.winner == r {
		p.winner = nil
	}
}
