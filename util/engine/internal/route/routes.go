package route

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// ErrLeftOut is the Err of a transport that a setting rules out.
var ErrLeftOut = errors.New("left out by Transports, or WEFT_TRANSPORTS")

// A Transport is one of this side's transports.
type Transport struct {
	Name string
	Err  error // why it is unavailable
	// Outage is how long its routes are tried if that is longer than the timeout,
	// and nothing has answered on any route.
	Outage time.Duration
	// HeadStart is the least time for which its silent routes hold a slower transport back.
	HeadStart time.Duration
	Own       []fabric.Address // of this side
}

// A Peer is where the other side can be found.
type Peer struct {
	WellKnown []netip.AddrPort // of a well-known name, which every transport can dial
	Addresses []fabric.Address // of an ephemeral name
	SameHost  bool             // the ephemeral name seems to be from this host and network namespace
	Hint      Hint             // from the last link to its host
}

// A skip says why a transport has no route.
type skip struct {
	transport int
	why       string
	lacking   bool // the peer offers it, and this side cannot use it
}

// NewPlan lists the routes to a peer, in the order of the transports.
func NewPlan(transports []Transport, peer Peer, timeout time.Duration) *Plan {
	p := &Plan{transports: transports, timeout: timeout, hint: peer.Hint, dialOnly: len(peer.WellKnown)+len(peer.Addresses) == 0}
	for i, t := range transports {
		addrs, whyNone := peer.addressesFor(t)
		if t.Err != nil {
			p.skipped = append(p.skipped, skip{i, t.Name + ": unavailable here: " + t.Err.Error(), len(addrs) > 0 && !errors.Is(t.Err, ErrLeftOut)})
			continue
		}
		if len(addrs) == 0 && peer.WellKnown == nil {
			p.skipped = append(p.skipped, skip{i, t.Name + ": " + whyNone, false})
		}
		for _, addr := range addrs {
			p.routes = append(p.routes, &Route{Transport: i, Addr: addr, shared: !peer.SameHost && t.hasIPOf(addr)})
		}
	}
	p.Add(peer.WellKnown)
	if i := slices.IndexFunc(p.routes, p.hint.names); i >= 0 {
		p.putFirst(p.routes[i])
	}
	return p
}

// Add takes the addresses that a well-known name has now. New ones go ahead of the others.
func (p *Plan) Add(addrs []netip.AddrPort) {
	for _, addr := range slices.Backward(addrs) {
		if slices.Contains(p.wellKnown, addr) {
			continue
		}
		p.wellKnown = append(p.wellKnown, addr)
		for i, t := range p.transports {
			if t.Err == nil {
				p.putFirst(&Route{Transport: i, Addr: addr.String(), WellKnown: true})
			}
		}
	}
}

// putFirst makes r the first route of its transport.
func (p *Plan) putFirst(r *Route) {
	p.remove(r)
	at, _ := slices.BinarySearchFunc(p.routes, r.Transport, func(other *Route, t int) int { return other.Transport - t })
	p.routes = slices.Insert(p.routes, at, r)
}

func (p *Plan) remove(r *Route) {
	p.routes = slices.DeleteFunc(p.routes, func(other *Route) bool { return other == r })
}

// ipOf returns the zero Addr for an address of another form.
func ipOf(addr string) netip.Addr {
	parsed, _ := netip.ParseAddrPort(addr)
	return parsed.Addr()
}

func (t Transport) hasIPOf(addr string) bool {
	theirs := ipOf(addr)
	return theirs.IsValid() && slices.ContainsFunc(t.Own, func(a fabric.Address) bool { return ipOf(a.Addr) == theirs })
}

// addressesFor lists the others behind the local ones, since clones of one machine
// take each other for the same host.
func (p Peer) addressesFor(t Transport) (addrs []string, whyNone string) {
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
		return append(local, addrs...), ""
	default:
		return addrs, "the peer is on another host, or in another network namespace"
	}
}

func (p *Plan) describe(r *Route) string { return p.transports[r.Transport].Name + " " + r.Addr }

// Err is nil while a route is left, and then says why none is. It matches the error of each that failed.
func (p *Plan) Err() error {
	switch {
	case len(p.routes) > 0:
		return nil
	case p.dialOnly:
		return errors.New("it only dials, and has no link to this endpoint now")
	case len(p.failures) == 0:
		var reasons []string
		for _, s := range p.skipped {
			reasons = append(reasons, s.why)
		}
		return errors.New("no transport reaches it: " + strings.Join(reasons, "; "))
	}
	return join(p.failures)
}

// Explain says why a route is the one in use, and reports whether that is a fallback:
// a better transport should have served, and did not.
func (p *Plan) Explain(chosen *Route) (reason string, fallback bool) {
	var reasons []string
	for _, s := range p.skipped {
		if s.transport < chosen.Transport {
			reasons, fallback = append(reasons, s.why), fallback || s.lacking
		}
	}
	for _, f := range p.failures {
		reasons, fallback = append(reasons, f.err.Error()), fallback || f.transport < chosen.Transport && !f.expected
	}
	for _, r := range p.routes[:slices.Index(p.routes, chosen)] {
		if r.setback != nil {
			reasons, fallback = append(reasons, p.describe(r)+": "+r.setback.Error()), fallback || r.Transport < chosen.Transport
		}
	}
	if len(reasons) == 0 {
		return "it is the best transport that both sides have", false
	}
	return strings.Join(reasons, "; "), fallback
}
