package engine

import (
	"errors"
	"slices"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/address"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/route"
)

var errNoAddress = errors.New("its link is down, and it is not in the address vector, so it cannot be dialed")

// ErrBacklog, from [Port.Dial] or for [Conn.Down], says that the peer is there, but has too
// many connections waiting. It is only slow, so the engine dials again, for any length of time.
var ErrBacklog = route.ErrBacklog

// A Backlogger is a [Link] whose medium gives no answer to a dial while the peer's backlog is
// full. The engine asks it when a dial has had none, and treats a yes as [ErrBacklog].
type Backlogger interface {
	Backlogged() bool
}

// A linkSetup is what a link keeps about getting its connection.
type linkSetup struct {
	dialing     *dialing // nil unless this side is dialing
	pendingConn *Conn    // a newer connection from the peer, which waits for this link to change

	peer       handshake.Instance // at the other end
	peerSerial uint64             // of the terms with which it came up
	reason     string             // why it uses this transport
}

// dialing is the state that lasts over all of a link's attempts to connect.
type dialing struct {
	plan   *route.Plan
	remote handshake.Remote
	pause  *progress.Timer // before the next attempt
}

// stopPause does nothing to a nil d.
func (d *dialing) stopPause() {
	if d != nil {
		d.pause.Stop()
	}
}

// dial starts to connect the link, unless the peer's own dial has come first.
func (l *link) dial() {
	ep := l.ep
	if l.err != nil || l.up {
		return
	}
	e, err := ep.av.table.Lookup(l.from)
	switch {
	case err != nil:
		l.fail(err)
	case e.Name.IsZero():
		l.fail(lost(errNoAddress))
	case ep.isSelf(e):
		l.loopBack()
	default:
		l.setup.dialing = ep.newDialing(e)
		l.dialNext()
	}
}

func (ep *endpoint) isSelf(e address.Entry) bool {
	return !e.Name.IsZero() && slices.Contains(ep.identity.Claims, ep.av.table.Claim(e))
}

func (ep *endpoint) newDialing(e address.Entry) *dialing {
	transports := make([]route.Transport, len(ep.media))
	for i, m := range ep.media {
		transports[i] = route.Transport{Name: m.name, Err: m.err, Outage: m.outage}
		if m.err == nil {
			transports[i].Own = ep.hosts[i].port.Addresses()
		}
	}
	name := e.Name.Parts()
	peer := route.Peer{WellKnown: e.Resolved(), Addresses: name.Addresses, SameHost: name.Host == ep.av.table.Host}
	return &dialing{
		plan:   route.NewPlan(transports, peer, ep.dom.cfg.ConnectTimeout),
		remote: handshake.Remote{Secret: name.Secret},
	}
}

// dialNext makes an attempt at the plan's current route, or fails the link.
func (l *link) dialNext() {
	if l.err != nil || l.up || l.conn != nil {
		return
	}
	ep, d := l.ep, l.setup.dialing
	for r, ok := d.plan.Current(); ok; r, ok = d.plan.Current() {
		if pause := d.plan.Pause(ep.loop.Now()); pause > 0 {
			l.dialAfter(pause)
			return
		}
		limit := d.plan.Start(ep.loop.Now())
		c := ep.newConn(ep.hosts[r.Transport])
		c.link, c.dialer = l, handshake.NewDialer(&ep.identity, &d.remote, ep.dom.world.random)
		wire, err := c.host.port.Dial(Target{Addr: r.Addr, WellKnown: r.WellKnown}, c)
		if err != nil {
			d.plan.Failed(ep.loop.Now(), err)
			continue
		}
		c.attach(wire)
		l.conn = c
		c.timer.Reset(limit)
		ep.loop.WakePoller()
		return
	}
	l.fail(lost(d.plan.Err()))
}

func (l *link) dialAfter(pause time.Duration) {
	d := l.setup.dialing
	if d.pause == nil {
		d.pause = l.loop.NewTimer(l.dialNext)
	}
	d.pause.Reset(pause)
}

// dialConnected starts the handshake on a dialed connection.
func (l *link) dialConnected(c *Conn) {
	c.timer.Stop()
	if limit, limited := l.setup.dialing.plan.Connected(); limited {
		c.timer.Reset(limit)
	}
	c.sendHandshake(c.dialer.Hello())
}

func (l *link) dialFailed(err error) {
	if l.err == nil {
		l.setup.dialing.plan.Failed(l.loop.Now(), err)
		l.redial()
	}
}

// dialTimedOut says that c has not connected, or has had no challenge, in time.
func (l *link) dialTimedOut(c *Conn) {
	if l.err != nil {
		return
	}
	plan := l.setup.dialing.plan
	if c.state == connHandshake {
		plan.NoHandshake()
	} else if b, ok := c.wire.(Backlogger); ok && b.Backlogged() {
		plan.Failed(l.loop.Now(), ErrBacklog)
	} else if extra := plan.NoConnection(l.loop.Now(), c.wire.String()); extra > 0 {
		c.timer.Reset(extra)
		return
	}
	l.redial()
}

// redial drops the present attempt, and makes the next.
func (l *link) redial() {
	l.abandonDial()
	l.loop.Later(l.retryPendingConn)
	l.loop.Later(l.dialNext)
}

// redialAfterPause drops the attempt that lost a crossing, and makes the next only
// if the peer's own dial has not come by then.
func (l *link) redialAfterPause() {
	l.abandonDial()
	l.loop.Later(l.retryPendingConn)
	l.dialAfter(l.setup.dialing.remote.Pause())
}

// abandonDial drops the present attempt, if there is one.
func (l *link) abandonDial() {
	l.setup.dialing.stopPause()
	if l.conn != nil {
		l.conn.drop()
		l.conn = nil
	}
	l.forgetInstance()
}

// finishSetup is the first step of a link's coming up on c, with the peer's terms.
func (l *link) finishSetup(c *Conn, t handshake.Terms) {
	c.admit(l)
	l.setup.dialing.stopPause()
	l.setup.dialing, l.setup.peerSerial = nil, t.Serial
}

// cancelSetup is the first step of a link's teardown. The last is retryPendingConn.
func (l *link) cancelSetup() {
	l.setup.dialing.stopPause()
	l.setup.dialing = nil
	l.forgetInstance()
}

// setInstance notes which endpoint is at the other end.
func (l *link) setInstance(peer handshake.Instance) {
	l.forgetInstance()
	s := &l.ep.setup
	if s.byInstance == nil {
		s.byInstance = map[handshake.Instance]*link{}
	}
	l.setup.peer, s.byInstance[peer] = peer, l
}

func (l *link) forgetInstance() {
	if links := l.ep.setup.byInstance; links[l.setup.peer] == l {
		delete(links, l.setup.peer)
	}
}
