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
)

// A Transport is one of this side's transports.
type Transport struct {
	Name string
	Err  error // why it is unavailable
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
}

// A Plan tries a peer's routes in turn. One that fails is dropped. One that stays
// silent goes to the back with twice the patience, until the timeout is spent.
//
// An attempt at the [Plan.Current] route goes like this:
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
	remaining  time.Duration // of the timeout

	started       time.Duration // when the present attempt's timer was set
	limit         time.Duration // of the present attempt
	timerRestarts int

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
	p := &Plan{transports: transports, timeout: timeout, remaining: timeout}
	for i, t := range transports {
		addrs, whyNone := peer.addressesFor(t)
		if len(addrs) == 0 {
			p.skipped = append(p.skipped, skip{i, t.Name + ": " + whyNone})
		}
		for _, addr := range addrs {
			p.routes = append(p.routes, Route{Transport: i, Addr: addr, WellKnown: peer.WellKnown != nil, patience: timeout / firstShare})
		}
	}
	return p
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

// Start begins an attempt, and returns how long it has to connect.
func (p *Plan) Start(now time.Duration) time.Duration {
	patience := p.routes[0].patience
	p.started, p.timerRestarts = now, 0
	p.limit = max(p.remaining, patience/4) // every route gets a try, even after the timeout
	if len(p.routes) > 1 {
		p.limit = min(p.limit, patience)
	}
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
	p.remaining -= p.limit
	if p.remaining <= 0 {
		p.Failed(fmt.Errorf("%w: no answer within the connect timeout of %v (%v); WEFT_INTERFACE picks the network",
			syscall.ETIMEDOUT, p.timeout, link))
		return 0
	}
	r := p.routes[0]
	r.patience *= 2
	p.routes = append(p.routes[1:], r)
	return 0
}

// Connected returns how long the peer has to start its handshake. A peer may be
// stopped for any time, so there is a limit only if the transport has other
// addresses to try: what answered here may be some other program.
func (p *Plan) Connected() (limit time.Duration, limited bool) {
	return p.routes[0].patience, p.lastOfTransport() > 0
}

// NoHandshake says that the limit from Connected has passed. The route goes
// behind the others of its transport.
func (p *Plan) NoHandshake() {
	r, last := p.routes[0], p.lastOfTransport()
	r.patience = min(2*r.patience, time.Hour)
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

// Failed drops the current route.
func (p *Plan) Failed(err error) {
	p.failures = append(p.failures, fmt.Errorf("%s: %w", p.describe(p.routes[0]), err))
	p.routes = p.routes[1:]
}

func (p *Plan) describe(r Route) string { return p.transports[r.Transport].Name + " " + r.Addr }

// Err says why no route is left. It matches the error of each that failed.
func (p *Plan) Err() error {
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
		if r.patience > chosen.patience {
			reasons = append(reasons, p.describe(r)+": no answer")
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
