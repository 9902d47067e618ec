// Package route chooses which of a peer's addresses to dial next, and for how long.
// It does no I/O, and has no clock.
package route

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

const (
	firstShare       = 8 // an address first gets the connect timeout divided by this
	maxTimerRestarts = 8 // for one attempt

	// afterOutage is the last try of a route that must outlast an outage. It leaves
	// time for one repeat of a request for a neighbour's address.
	afterOutage = 2 * time.Second
)

// A Transport is one of this side's transports.
type Transport struct {
	Name string
	Err  error // why it is unavailable
	// Outage is how long its routes are tried if that is longer than the timeout,
	// and nothing has answered on any route.
	Outage time.Duration
	Own    []fabric.Address // of this side
}

// A Peer is where the other side can be found.
type Peer struct {
	WellKnown []netip.AddrPort // of a well-known name, which every transport can dial
	Addresses []fabric.Address // of an ephemeral name
	SameHost  bool             // the ephemeral name is from this host and network namespace
}

// A Route is one address on one transport.
type Route struct {
	Transport int // an index into the plan's transports
	Addr      string
	WellKnown bool

	patience time.Duration // how long its next turn lasts, if others are waiting
	shared   bool          // this host has the address too, and the peer is on another

	setback error         // of its last attempt, if it is to be tried again
	due     time.Duration // of the next attempt
	pause   time.Duration // before that
	resets  int
}

// A Plan tries a peer's routes in turn. One that stays silent goes to the back with
// twice the patience. One that fails is dropped, unless the cause may pass: see
// [Plan.Failed]. When the time is spent, each gets a last try.
//
// An attempt at the [Plan.Current] route follows its [Plan.Pause], and goes like this:
//
//	Start --+--> Connected --+--> Explain      the handshake succeeded
//	        |                +--> NoHandshake  its time is up
//	        |                +--> Failed
//	        +--> NoConnection                  its time is up
//	        +--> Failed
type Plan struct {
	transports []Transport
	routes     []Route // the first is being tried
	timeout    time.Duration
	spent      time.Duration // on attempts that did not connect, and on pauses
	short      time.Duration // the time for which descriptors have been short
	answered   bool          // a route has failed in a way that rules an outage out

	started       time.Duration // when the present attempt's timer was set
	limit         time.Duration // of the present attempt
	timerRestarts int
	last          bool // the present attempt began after the time was spent
	connected     bool

	dialOnly bool
	skipped  []skip
	failures []error
}

// A skip says why a transport has no route.
type skip struct {
	transport int
	why       string
}

// NewPlan lists the routes to a peer, in the order of the transports.
func NewPlan(transports []Transport, peer Peer, timeout time.Duration) *Plan {
	p := &Plan{transports: transports, timeout: timeout, dialOnly: len(peer.WellKnown)+len(peer.Addresses) == 0}
	for i, t := range transports {
		addrs, whyNone := peer.addressesFor(t)
		if len(addrs) == 0 {
			p.skipped = append(p.skipped, skip{i, t.Name + ": " + whyNone})
		}
		for _, addr := range addrs {
			r := Route{Transport: i, Addr: addr, WellKnown: peer.WellKnown != nil, patience: timeout / firstShare}
			r.shared = !r.WellKnown && !peer.SameHost && t.hasIPOf(addr)
			p.routes = append(p.routes, r)
		}
	}
	return p
}

func (t Transport) hasIPOf(addr string) bool {
	theirs, err := netip.ParseAddrPort(addr)
	return err == nil && slices.ContainsFunc(t.Own, func(a fabric.Address) bool {
		own, err := netip.ParseAddrPort(a.Addr)
		return err == nil && own.Addr() == theirs.Addr()
	})
}

func (p Peer) addressesFor(t Transport) (addrs []string, whyNone string) {
	if t.Err != nil {
		return nil, "unavailable here: " + t.Err.Error()
	}
	if p.WellKnown != nil {
		for _, addr := range p.WellKnown {
			addrs = append(addrs, addr.String())
		}
		return addrs, ""
	}
	var local []string
	for _, a := range p.Addresses {
		switch {
		case a.Transport != t.Name:
		case a.Local:
			local = append(local, a.Addr)
		default:
			addrs = append(addrs, a.Addr)
		}
	}
	switch {
	case len(local) == 0:
		return addrs, "the peer does not offer it"
	case p.SameHost:
		return local, ""
	default:
		return addrs, "the peer is on another host, or in another network namespace"
	}
}

// Current returns the route to try. If none is left, [Plan.Err] says why.
func (p *Plan) Current() (r Route, ok bool) {
	if len(p.routes) == 0 {
		return Route{}, false
	}
	return p.routes[0], true
}

// Pause returns how long to wait before the attempt, if at all.
func (p *Plan) Pause(now time.Duration) time.Duration {
	r := &p.routes[0]
	pause := max(r.due-now, 0)
	r.due = 0
	if isShortage(r.setback) {
		p.short += pause
	} else {
		p.spent += pause
	}
	return pause
}

// allowed is the time for which the current route may go unanswered.
func (p *Plan) allowed() time.Duration {
	if p.answered {
		return p.timeout
	}
	return max(p.timeout, p.transports[p.routes[0].Transport].Outage)
}

// Start begins an attempt, and returns how long it has to connect.
func (p *Plan) Start(now time.Duration) time.Duration {
	remaining := p.allowed() - p.spent
	p.started, p.timerRestarts, p.connected, p.last = now, 0, false, remaining <= 0
	// A kernel repeats a request ever more seldom, so no attempt outlasts the timeout,
	// and only a fresh one shows that an outage has not ended.
	p.limit = min(remaining, p.timeout)
	if len(p.routes) > 1 {
		p.limit = min(p.limit, p.routes[0].patience)
	}
	if p.last && !p.answered && p.transports[p.routes[0].Transport].Outage > 0 {
		p.limit = afterOutage
	}
	p.limit = max(p.limit, p.timeout/firstShare/4)
	return p.limit
}

// NoConnection says that the attempt, on the link so described, has not connected
// in time. The plan moves on, and returns 0. But if the call is very late, this side
// was not polling and the route is not to blame: the attempt goes on for extra.
func (p *Plan) NoConnection(now time.Duration, link string) (extra time.Duration) {
	late := now - p.started - p.limit
	if late > p.limit/4 && p.timerRestarts < maxTimerRestarts {
		p.timerRestarts++
		p.started = now
		return max(p.limit, 1)
	}
	p.spent += p.limit
	if p.last {
		p.drop(fmt.Errorf("%w: no answer within %s (%v); WEFT_INTERFACE picks the network; %s",
			syscall.ETIMEDOUT, p.describeAllowed(), link, backlogHint))
		return 0
	}
	r := p.routes[0]
	r.patience, r.setback = min(2*r.patience, time.Hour), errNoAnswer
	p.routes = append(p.routes[1:], r)
	return 0
}

func (p *Plan) describeAllowed() string {
	if allowed := p.allowed(); allowed > p.timeout {
		return fmt.Sprintf("the peer timeout of %v, which extends the default connect timeout", allowed)
	}
	return fmt.Sprintf("the connect timeout of %v", p.timeout)
}

// Connected returns how long the peer has to start its handshake. A peer may be
// stopped for any time, so there is a limit only if the transport has other
// addresses to try: what answered here may be some other program.
func (p *Plan) Connected() (limit time.Duration, limited bool) {
	p.connected = true
	return p.routes[0].patience, p.lastOfTransport() > 0
}

// NoHandshake says that the limit from Connected has passed. The route goes
// behind the others of its transport.
func (p *Plan) NoHandshake() {
	r := &p.routes[0]
	r.patience, r.setback = min(2*r.patience, time.Hour), errNoAnswer
	p.yieldInTransport()
}

// yieldInTransport puts the current route behind the others of its transport.
func (p *Plan) yieldInTransport() {
	r, last := p.routes[0], p.lastOfTransport()
	p.routes = slices.Insert(p.routes[1:], last, r)
}

// lastOfTransport returns the index of the last route on the current one's transport.
func (p *Plan) lastOfTransport() int {
	last := len(p.routes) - 1
	for p.routes[last].Transport != p.routes[0].Transport {
		last--
	}
	return last
}

// drop gives the current route up.
func (p *Plan) drop(err error) {
	p.failures = append(p.failures, fmt.Errorf("%s: %w", p.describe(p.routes[0]), err))
	p.routes = p.routes[1:]
}

func (p *Plan) describe(r Route) string { return p.transports[r.Transport].Name + " " + r.Addr }

// Err says why no route is left. It matches the error of each that failed.
func (p *Plan) Err() error {
	if p.dialOnly {
		return errors.New("it only dials, and has no link to this endpoint now")
	}
	if len(p.failures) == 0 {
		return errors.New("no transport reaches it: " + strings.Join(p.skippedBefore(len(p.transports)), "; "))
	}
	all := p.failures[0]
	for _, err := range p.failures[1:] {
		all = fmt.Errorf("%w; %w", all, err)
	}
	return all
}

// Explain says why the current route is the one in use.
func (p *Plan) Explain() string {
	chosen := p.routes[0]
	reasons := p.skippedBefore(chosen.Transport)
	for _, err := range p.failures {
		reasons = append(reasons, err.Error())
	}
	for _, r := range p.routes[1:] {
		if r.setback != nil {
			reasons = append(reasons, p.describe(r)+": "+r.setback.Error())
		}
	}
	if len(reasons) == 0 {
		return "it is the best transport that both sides have"
	}
	return strings.Join(reasons, "; ")
}

func (p *Plan) skippedBefore(transport int) (reasons []string) {
	for _, s := range p.skipped {
		if s.transport < transport {
			reasons = append(reasons, s.why)
		}
	}
	return reasons
}
