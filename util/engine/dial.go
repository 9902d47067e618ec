package engine

import (
	"errors"
	"slices"

	"github.com/weft-fabric/weft/util/engine/internal/address"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/route"
)

var errNoAddress = errors.New("its link is down, and it is not in the address vector, so it cannot be dialed")

// ErrBacklog, from [Port.Dial] or for [Conn.Down], says that the peer is there, but has too
// many connections waiting. It is only slow, so the engine dials again, for any length of time.
var ErrBacklog = route.ErrBacklog

// ErrOutOfReach, from [Port.Dial], says that the medium does not go where the address is.
// Nothing is wrong, so the use of the next transport does not count as a fallback.
var ErrOutOfReach = route.ErrOutOfReach

// A Backlogger is a [Link] whose medium gives no answer to a dial while the peer's backlog is
// full. The engine asks it when a dial has had none, and treats a yes as [ErrBacklog].
type Backlogger interface {
	Backlogged() bool
}

// A linkSetup is what a link keeps about getting its connection.
type linkSetup struct {
	search      *search // nil unless this side is dialing
	pendingConn *Conn   // a newer connection from the peer, which waits for this link to change

	peer       handshake.Instance // at the other end
	peerSerial uint64             // of the terms with which it came up
	reason     string             // why it uses this transport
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
	case l.peer.connection != nil:
		l.fail(l.peer.connection.err)
	case ep.cfg.Connected && !ep.isSelf(e):
		l.fail(errNoConnection)
	case e.Name.IsZero():
		l.fail(lost(errNoAddress))
	case ep.isSelf(e):
		l.loopBack()
	default:
		l.setup.search = ep.newSearch(l.from, e, ep.dom.cfg.ConnectTimeout)
		l.setup.search.link = l
		l.setup.search.advance()
	}
}

func (ep *endpoint) isSelf(e address.Entry) bool {
	return !e.Name.IsZero() && slices.Contains(ep.identity.Claims, ep.av.table.Claim(e))
}

// explainRoute follows the welcome on a dialed connection.
func (l *link) explainRoute(c *Conn) {
	ep, s := l.ep, c.search
	var fallback bool
	if l.setup.reason, fallback = s.plan.Explain(c.route); fallback {
		ep.stats.Fallbacks++
		ep.logs.fallbacks.write(c.host.Log, "peer", l.from, "reason", l.setup.reason)
	}
	s.remember(c.route)
}

// stopDialing drops all of the link's attempts to connect.
func (l *link) stopDialing() {
	l.setup.search.stop()
	l.setup.search = nil
}

// finishSetup is the first step of a link's coming up on c, with the peer's terms.
func (l *link) finishSetup(c *Conn, t handshake.Terms) {
	c.admit(l)
	l.stopDialing()
	l.setup.peerSerial = t.Serial
}

// cancelSetup is the first step of a link's teardown. The last is retryPendingConn.
func (l *link) cancelSetup() {
	l.stopDialing()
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
