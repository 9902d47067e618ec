//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

const (
	// dialPause is how long a dial waits before it tries again.
	dialPause = 50 * time.Millisecond
	// knockAfter is how long a request waits for its answer before a knock, which costs
	// the subnet manager another query.
	knockAfter = time.Second
	// headStart lets the kernel repeat a lost request once, which it does after 4.3 s.
	headStart = 6 * time.Second
	// maxRebuffs bounds the tries after a rejection by the peer's connection
	// manager, as for a queue pair's number that was used just now.
	maxRebuffs = 8
	// rejectedByListener is the reason that a kernel gives for a listener whose backlog
	// is full. A listener's own refusal has it too, but with a hello.
	rejectedByListener = 28
)

func (p *port) Dial(target engine.Target, conn *engine.Conn) (engine.Link, error) {
	to, err := netip.ParseAddrPort(target.Addr)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", fabric.ErrInvalid, err)
	}
	ip := to.Addr().Unmap()
	if ip.IsLoopback() || ip.IsUnspecified() {
		ip = p.adapter.addresses[0].Addr()
	}
	from := p.sourceFor(ip)
	if !from.IsValid() {
		return nil, fmt.Errorf("%w: %s", syscall.EAFNOSUPPORT, describe([]adapter{*p.adapter}))
	}
	l, err := p.newLink()
	if err != nil {
		return nil, err
	}
	l.conn, l.dialed = conn, true
	l.local, l.remote = netip.AddrPortFrom(from, 0), netip.AddrPortFrom(ip, to.Port())
	if err := l.resolve(); err != nil {
		l.Close()
		return nil, fmt.Errorf("%w%s", err, p.portTrouble())
	}
	return l, nil
}

// sourceFor picks the address to dial from. It ties the link to the adapter,
// and on RoCE it decides the GID.
func (p *port) sourceFor(to netip.Addr) (best netip.Addr) {
	if p.adapter.has(to) {
		return to
	}
	for _, ad := range p.adapter.addresses {
		if ad.Contains(to) {
			return ad.Addr()
		}
		if !best.IsValid() && ad.Addr().Is4() == to.Is4() {
			best = ad.Addr()
		}
	}
	return best
}

// startID makes an ID whose events go to handle, and starts to resolve an address.
func (l *link) startID(datagram bool, to netip.AddrPort, handle func(ibv.CMEvent)) (ibv.ID, error) {
	p := l.port
	id, err := p.manager.NewID(datagram)
	if err != nil {
		return ibv.ID{}, err
	}
	if err = p.classify(id); err == nil {
		err = id.ResolveAddr(l.local.Addr(), to, p.host.Domain.ConnectTimeout)
	}
	if err != nil {
		id.Destroy()
		return ibv.ID{}, err
	}
	p.handlers[id] = handle
	return id, nil
}

// classify gives the connection manager the traffic class, by which it picks a path too.
func (p *port) classify(id ibv.ID) error {
	if p.cfg.TrafficClass == 0 {
		return nil
	}
	return id.SetTrafficClass(uint8(p.cfg.TrafficClass))
}

func (p *port) dropID(id *ibv.ID) {
	if *id != (ibv.ID{}) {
		delete(p.handlers, *id)
		id.Destroy()
		*id = ibv.ID{}
	}
}

func (l *link) resolve() (err error) {
	l.id, err = l.startID(false, l.remote, l.onEvent)
	return l.noWay(err)
}

// noWay takes a failure to find the way to the peer. An outage gives many different
// errors here, so all count as one. The engine dials again, unless it knows the link as
// up: then it is for checkPulse to end the tries.
func (l *link) noWay(err error) error {
	if err == nil {
		return nil
	}
	if l.announced {
		l.startOver()
		return nil
	}
	return fmt.Errorf("%w: %w", syscall.EHOSTUNREACH, err)
}

func (l *link) startOver() {
	l.port.dropID(&l.id)
	l.requested = false
	l.timer.Reset(dialPause)
}

// rebuffed starts the dial over, unless it has done so too often.
func (l *link) rebuffed() bool {
	if l.rebuffs++; l.rebuffs > maxRebuffs {
		return false
	}
	l.startOver()
	return true
}

// dialAgain runs when a dial has been quiet for a moment.
func (l *link) dialAgain() error {
	if l.id != (ibv.ID{}) {
		l.knock()
		return nil
	}
	// The peer's connection manager remembers the old number for a while.
	fresh, err := l.createQP(l.lease, l.port.sizes.messageQP())
	if err != nil {
		return err
	}
	l.destroyQP(&l.qp)
	l.closeInbox()
	l.qp = fresh
	return l.resolve()
}

func (l *link) onEvent(e ibv.CMEvent) {
	if l.requested = false; l.closed {
		l.free()
	}
	if l.err != nil || l.closed {
		return
	}
	if err := l.step(e); err != nil {
		l.fail(err)
	}
}

func (l *link) step(e ibv.CMEvent) error {
	p := l.port
	dialing := l.dialed && !l.established
	switch {
	case e.Step == ibv.AddrResolved:
		if device, _ := l.id.Device(); device != p.adapter.Name {
			return fmt.Errorf("%w: the route leads through %s, not %s", syscall.ENETUNREACH, device, p.adapter.Name)
		}
		l.local = l.id.Local()
		return l.noWay(l.id.ResolveRoute(p.host.Domain.ConnectTimeout))
	case e.Step == ibv.RouteResolved:
		return l.request()
	case e.Step == ibv.Responded, e.Step == ibv.Established && l.dialed && p.adapter.IWARP:
		return l.answered(e)
	case e.Step == ibv.Established:
		l.establish()
		return nil
	case e.Step == ibv.Disconnected, e.Step == ibv.Rejected && !dialing:
		return errHungUp
	case e.Step == ibv.Rejected:
		return l.rejected(e)
	case e.Step == ibv.Unreachable && dialing && l.announced:
		// The request has expired in the queue of a peer whose kernel still answers.
		l.startOver()
		return nil
	case e.Step == ibv.Unreachable && dialing && p.adapter.IWARP && p.pace.Software:
		return engine.ErrBacklog // The same, since siw had made its TCP connection.
	case e.Status < 0:
		err := fmt.Errorf("%v: %w%s", e.Step, syscall.Errno(-e.Status), p.portTrouble())
		if dialing {
			return l.noWay(err)
		}
		return err
	}
	return fmt.Errorf("%v with status %d%s", e.Step, e.Status, p.portTrouble())
}

func (l *link) request() error {
	p := l.port
	if err := l.openInbox(l.id); err != nil {
		return err
	}
	err := l.id.Connect(l.qp.Number, p.hello(0))
	if errors.Is(err, syscall.ECONNREFUSED) { // siw has tried already
		return errNoListener
	}
	l.requested = err == nil
	l.timer.Reset(min(knockAfter, p.host.Domain.ConnectTimeout/16))
	return l.noWay(err)
}

var errNoListener = fmt.Errorf("%w: nothing listens there", syscall.ECONNREFUSED)

func (l *link) answered(e ibv.CMEvent) error {
	hello, ok := wire.ParseHello(e.Data)
	if !ok || !hello.Usable() {
		return fmt.Errorf("%w: what listens there is not an endpoint of this version", fabric.ErrProtocol)
	}
	if l.greet(hello); l.port.adapter.IWARP {
		l.establish()
		return nil
	}
	path, pairing, err := l.id.Settled()
	if err != nil && l.rebuffed() {
		return nil // The answer has expired, because this side was not polling.
	}
	if err == nil {
		err = l.connect(path, pairing)
	}
	if err == nil {
		err = l.id.Establish()
	}
	if err == nil {
		l.establish()
	}
	return err
}

func (l *link) rejected(e ibv.CMEvent) error {
	hello, explained := wire.ParseHello(e.Data)
	var why error
	switch {
	case e.Status == ibv.RejectedNoListener, !explained && e.Status == -int(syscall.ECONNREFUSED) && !l.port.pace.Software:
		return errNoListener
	case !explained && e.Status == rejectedByListener, explained && hello.Refusal == wire.Busy:
		return engine.ErrBacklog
	case !explained && l.rebuffed():
		return nil
	case !explained:
		why = fmt.Errorf("the peer's connection manager gave reason %d", e.Status)
	case hello.Refusal == wire.WrongVersion:
		why = fmt.Errorf("the peer speaks version %d of the verbs protocol, not %d: use one build of weft, or the provider auto", hello.Version, wire.Version)
	case hello.Refusal == wire.LocalOnly:
		why = errors.New("the peer listens for its own host only")
	default:
		why = errors.New("the peer cannot make a queue pair; its log says why")
	}
	return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, why)
}
