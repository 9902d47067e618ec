package engine

import (
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// This file acts on what package handshake decides: first for any connection, then for one
// that this side has dialed. accept.go has the other side.

// An endpointSetup is what an endpoint keeps about its handshakes.
type endpointSetup struct {
	serial      uint64               // of the last terms that it sent
	incoming    container.List[Conn] // accepted and not admitted yet, oldest first
	numIncoming int
	byInstance  map[handshake.Instance]*link // by who is at the other end; aliases are left out
	inquiries   inquiries
	unanswered  int // see connection.go
}

func (ep *endpoint) nextTerms() handshake.Terms {
	ep.setup.serial++
	return handshake.Terms{Serial: ep.setup.serial, Window: uint32(ep.cfg.Window), Depth: uint32(ep.cfg.Depth)}
}

func (c *Conn) sendHandshake(message []byte) {
	blocked := len(c.unsent) > 0
	c.unsent = append(c.unsent, message...)
	if !blocked {
		c.flushHandshake()
	}
}

func (c *Conn) flushHandshake() {
	n := c.wire.Send([][]byte{c.unsent})
	if n == len(c.unsent) {
		c.unsent = nil
		return
	}
	c.unsent = c.unsent[n:]
	c.host.ep.loop.WakePoller()
}

// receiveHandshake takes bytes that come before admission. Frames may follow them.
func (c *Conn) receiveHandshake(data []byte) {
	if a := c.admission; a != nil && !a.spoke && len(data) > 0 {
		if a.spoke = true; c.lend(data) {
			return
		}
	}
	for before := c.tls; len(data) > 0 && c.state < connAdmitted && (c.link == nil || c.link.err == nil); {
		if c.dialer != nil {
			data = c.receiveAsDialer(data)
		} else {
			data = c.receiveAsAcceptor(data)
		}
		if c.tls != before { // TLS starts here
			c.tls.receive(data)
			return
		}
	}
	if len(data) > 0 && c.state == connAdmitted {
		c.link.receive(data)
	}
}

// admitTransport lets the transport do its part, once the peer has proved itself.
func (c *Conn) admitTransport() error {
	if a, ok := c.transport().(Admitter); ok {
		return a.Admit()
	}
	return nil
}

// endHandshake frees what the handshake needed, however it has ended.
func (c *Conn) endHandshake() {
	if a := c.admission; a != nil && a.request != nil {
		a.request.stopAsking()
	} else if a != nil {
		c.leaveIncoming()
		c.stopInquiring()
	}
	if s := c.search; s != nil {
		s.attempts = without(s.attempts, c)
	}
	c.tls.stopHandshake()
	c.dialer, c.search, c.route, c.admission = nil, nil, nil, nil
	c.timer.Stop()
}

// openHandshake sends a dialer's first message.
func (c *Conn) openHandshake() {
	if c.host.demandsEncryption() {
		c.sendHandshake(c.dialer.AskForTLS())
	} else {
		c.sendHandshake(c.dialer.Hello())
	}
}

func (c *Conn) receiveAsDialer(data []byte) (rest []byte) {
	outcome, rest, err := c.dialer.Receive(data)
	if !c.onOutcome(outcome, err) {
		return nil
	}
	return rest
}

// receiveRefusal takes what an acceptor sends in the clear, when it gives TLS's handshake up.
func (c *Conn) receiveRefusal(data []byte) { c.onOutcome(c.dialer.ReceiveRefusal(data)) }

func (c *Conn) onOutcome(outcome handshake.Outcome, err error) (ok bool) {
	s := c.search
	switch outcome {
	case handshake.StartTLS:
		c.startTLS()
	case handshake.Challenged:
		err = c.onChallenge()
	case handshake.ReachedSelf:
		c.onReachedSelf()
	case handshake.Welcomed:
		err = c.onWelcome()
	case handshake.Crossed: // the pause leaves time for the peer's own dial to come
		s.again(c, s.remote.Pause())
	case handshake.TooSlow:
		s.again(c, 0)
	}
	if err != nil {
		s.failed(c, err)
	}
	return err == nil
}

// onChallenge follows the peer's proof. From here on it is at worst slow.
func (c *Conn) onChallenge() error {
	ep, s, peer := c.host.ep, c.search, c.dialer.Peer()
	s.proved(c)
	asStranger := ep.found(s.peer, peer)
	if len(ep.setup.inquiries.waiting) > 0 {
		ep.loop.Later(func() { ep.admitRecognized(peer) })
	}
	switch {
	case s.link == nil:
		s.remember(c.route)
		ep.endInquiry(s.peer)
	case asStranger: // whose link this one will take, if it still has any
		s.again(c, 0)
	default:
		return c.sendProof()
	}
	return nil
}

func (c *Conn) onReachedSelf() {
	if l := c.link; l != nil {
		l.setup.search.stop()
		l.loop.Later(l.loopBack)
	} else {
		c.host.ep.endInquiry(c.search.peer)
	}
}

func (c *Conn) sendProof() error {
	ep, peer := c.host.ep, c.dialer.Peer()
	c.link.conn = c
	if err := c.admitTransport(); err != nil {
		return err
	}
	if other := ep.setup.byInstance[peer]; other != nil && other.err == nil || ep.cfg.Connected {
		c.sendHandshake(c.dialer.ProveAsAlias(ep.nextTerms()))
		return nil
	}
	c.link.setInstance(peer)
	c.sendHandshake(c.dialer.Prove(ep.nextTerms()))
	return nil
}

func (c *Conn) onWelcome() error {
	if len(c.unsent) > 0 {
		return handshake.ErrBadWelcome
	}
	l := c.link
	l.explainRoute(c)
	l.peer.connection.hear(c.dialer)
	l.establish(c, c.dialer.Version(), c.dialer.Terms())
	l.loop.Later(l.retryPendingConn)
	return nil
}
