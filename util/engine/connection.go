package engine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// A connection is a peer with a handle of its own, whose first link is its only one.
// Nothing that a message passes through knows of it.
//
//	Connect --------------------> connecting ---> connected
//	                               ^    |             |
//	a request ---> unanswered -----+    | OpConnect   | OpShutdown
//	                    |      Accept   v fails       |
//	                    +-----------> ended <---------+
//
// Shutdown and Reject lead to ended too, and then free the handle.
type connection struct {
	peer       *peer
	due        fabric.Op // the event that its link's next change raises, or 0
	unanswered bool      // it has a place in the backlog, which it keeps if its dialer leaves
	asking     *Conn     // that awaits the verdict
	own        []byte    // private data, for the verdict
	theirs     []byte
	err        error // why it has ended
}

var (
	errShutDown      = lost(errors.New("this side shut the connection down"))
	errRejectedHere  = lost(errors.New("this side rejected the connection"))
	errDialerLeft    = lost(errors.New("the dialer left before its request was accepted, or its link could not be set up"))
	errNoConnection  = invalid("the endpoint is Connected, so posts take the handle of a connection, from Connect or OpConnectRequest")
	errWantsOrdinary = errors.New("it wants an ordinary link, and this endpoint is Connected")
	errWantsConnect  = errors.New("it called Connect, and this endpoint is not Connected")
)

// newConnection makes its link too, which does not dial.
func (ep *endpoint) newConnection() *connection {
	p := ep.addPeer(ep.av.table.NewHandle())
	p.connection = &connection{peer: p}
	ep.newLink(p)
	return p.connection
}

// checkConnector finds the faults that all calls of [fabric.Connector] can have.
func (ep *endpoint) checkConnector(private []byte) error {
	switch {
	case ep.closing:
		return fabric.ErrClosed
	case !ep.cfg.Connected:
		return invalid("the endpoint was not opened with Connected")
	}
	return atMost("the size of the private data", len(private), handshake.MaxPrivate)
}

func (ep *endpoint) Connect(listener fabric.Peer, private []byte) (fabric.Peer, error) {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	e, err := ep.av.table.Lookup(listener)
	if fault := ep.checkConnector(private); fault != nil {
		err = fault
	} else if err == nil && e.Name.IsZero() {
		err = invalid("the listener must be a handle from Insert")
	} else if err == nil && ep.sendCQ.full() {
		err = ep.again()
	}
	if err != nil {
		return fabric.AnyPeer, refusal(fabric.OpConnect, listener, err)
	}
	n := ep.newConnection()
	l, s := n.peer.link, ep.newSearch(listener, e, ep.dom.cfg.ConnectTimeout)
	n.due, l.via.label, l.setup.search = fabric.OpConnect, e.Name.String(), s
	s.link, s.remote.Connects, s.remote.Private = l, true, slices.Clone(private)
	s.advance()
	return l.from, nil
}

// onRequest follows the proof of a dialer that asks for a connection, or should have.
func (c *Conn) onRequest() {
	ep, a := c.host.ep, c.admission
	switch {
	case a.applicant.Connects != ep.cfg.Connected:
		if ep.cfg.Connected {
			c.noteRefusal(errWantsOrdinary)
		} else {
			c.noteRefusal(errWantsConnect)
		}
		c.refuse(a.applicant.Mismatch())
	case ep.closing:
		c.refuse(handshake.VerdictClosing)
	case ep.overloaded():
		c.refuse(handshake.VerdictBusy)
	case ep.setup.unanswered >= ep.cfg.Backlog:
		c.noteRefusal(fmt.Errorf("%d requests for a connection await Accept or Reject; answer them, or raise Backlog", ep.setup.unanswered))
		c.refuse(handshake.VerdictBacklog)
	default:
		// It leaves the incoming connections, which give way to newer ones, and have a time limit.
		c.leaveIncoming()
		c.timer.Stop()
		n := ep.newConnection()
		c.state, a.request, a.applicant.Alias = connWaiting, n, true
		n.unanswered, n.asking, n.theirs = true, c, a.applicant.Private
		ep.setup.unanswered++
		ep.raiseEvent(n, fabric.OpConnectRequest, nil)
	}
}

// stopAsking follows the end of a request's handshake, whichever way that went.
func (n *connection) stopAsking() {
	n.asking = nil
	if l := n.peer.link; l != nil {
		l.loop.Later(func() {
			if !l.up {
				l.fail(errDialerLeft)
			}
		})
	}
}

// withConnection takes the lock, and runs f on the connection of a handle.
func (ep *endpoint) withConnection(op string, h fabric.Peer, private []byte, f func(*connection) error) error {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	err := ep.checkConnector(private)
	switch p := ep.knownPeer(h); {
	case err != nil:
	case p != nil && p.connection != nil:
		err = f(p.connection)
	case ep.isPeer(h):
		err = invalid("the handle is not that of a connection of this endpoint")
	default:
		err = fabric.ErrBadPeer
	}
	if err != nil {
		return &fabric.OpError{Op: op, Peer: h, Err: err}
	}
	return nil
}

// answer frees a request's place in the backlog.
func (ep *endpoint) answer(n *connection, private []byte) error {
	if !n.unanswered {
		return invalid("the connection is not a request that awaits its answer")
	}
	n.unanswered, n.own = false, slices.Clone(private)
	ep.setup.unanswered--
	return nil
}

func (ep *endpoint) Accept(h fabric.Peer, private []byte) error {
	return ep.withConnection("accept", h, private, func(n *connection) error {
		if err := ep.answer(n, private); err != nil {
			return err
		}
		if c := n.asking; c != nil {
			n.due = fabric.OpConnect
			c.welcome(n.peer, c.admission.applicant)
		} else {
			ep.raiseEvent(n, fabric.OpConnect, &fabric.OpError{Op: "accept", Peer: h, Err: n.err})
		}
		return nil
	})
}

func (ep *endpoint) Reject(h fabric.Peer, private []byte) error {
	return ep.withConnection("reject", h, private, func(n *connection) error {
		if err := ep.answer(n, private); err != nil {
			return err
		}
		ep.release(n, errRejectedHere)
		return nil
	})
}

func (ep *endpoint) Shutdown(h fabric.Peer) error {
	return ep.withConnection("shut down", h, nil, func(n *connection) error {
		if n.unanswered {
			_ = ep.answer(n, nil) // it fails only if there was an answer
		}
		ep.release(n, errShutDown)
		return nil
	})
}

// release ends a connection, if it has not ended, and frees its handle.
func (ep *endpoint) release(n *connection, cause error) {
	p := n.peer
	if l := p.link; l != nil {
		if l.up {
			ep.takeIn(func() uint64 { return l.in.received }) // as in Disconnect
		}
		l.end(cause)
		ep.loop.Settle()
	}
	ep.dropFrom(p)
	ep.forget(p)
	ep.av.table.Release(p.handle)
}

func (ep *endpoint) PrivateData(h fabric.Peer) (private []byte, err error) {
	err = ep.withConnection("get private data", h, nil, func(n *connection) error {
		private = slices.Clone(n.theirs)
		return nil
	})
	return private, err
}

func (ep *endpoint) raiseEvent(n *connection, op fabric.Op, err error) {
	c := fabric.Completion{Op: op, Peer: n.peer.handle, Err: err}
	if op != fabric.OpShutdown {
		c.Len, c.Size = len(n.theirs), len(n.theirs)
	}
	ep.raise(ep.sendCQ, c)
}

// The rest is called for every peer, and so takes a nil connection.

// welcome returns the message that admits the peer.
func (n *connection) welcome(t handshake.Terms) []byte {
	if n == nil {
		return handshake.Welcome(t)
	}
	return handshake.Accept(t, n.own)
}

// hear keeps the listener's private data.
func (n *connection) hear(d *handshake.Dialer) {
	if n != nil {
		n.theirs = d.Answer()
	}
}

func (n *connection) linkUp(l *link) {
	if n != nil {
		n.due, n.own = fabric.OpShutdown, nil
		l.ep.raiseEvent(n, fabric.OpConnect, nil)
	}
}

// linkGone follows the end of the link's operations. A later link is one that a post has made, only to fail.
func (n *connection) linkGone(l *link) {
	if n == nil || n.err != nil {
		return
	}
	ep := l.ep
	n.err = l.err
	switch c := n.asking; {
	case c == nil:
	case ep.closing:
		c.refuse(handshake.VerdictClosing)
	default:
		ep.stats.Rejected++
		c.sendHandshake(handshake.Reject(n.own))
		c.drain()
	}
	switch {
	case n.due == 0:
	case n.due == fabric.OpShutdown && errors.Is(l.err, errShutDown):
		ep.raiseEvent(n, n.due, nil)
	default:
		ep.raiseEvent(n, n.due, &fabric.OpError{Op: n.due.String(), Peer: l.from, Addr: l.describe(), Err: l.err})
	}
}

// describe tells where a request comes from, for the program to judge it by.
func (n *connection) describe(info *fabric.PeerInfo) {
	if n == nil || n.asking == nil {
		return
	}
	c := n.asking
	info.Path, info.Detail, info.TLS = c.host.name, c.wire.String(), c.tls.state()
	info.Local, info.Remote = c.ends()
}
