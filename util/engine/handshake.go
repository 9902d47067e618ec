package engine

import (
	"errors"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// This file acts on what package handshake decides: first for a connection that
// this side dialed, then for one that it accepted.

const (
	// maxIncoming bounds accepted connections that are not admitted yet. The
	// oldest gives way, and dials again if it is a real peer.
	maxIncoming = 4096
	// oldLinkGrace is how long a peer's old link may be silent before it is
	// broken, once the peer has dialed anew.
	oldLinkGrace = 250 * time.Millisecond
)

// An endpointSetup is what an endpoint keeps about its handshakes.
type endpointSetup struct {
	serial      uint64               // of the last terms that it sent
	incoming    container.List[Conn] // accepted and not admitted yet, oldest first
	numIncoming int
	byInstance  map[handshake.Instance]*link // by who is at the other end; aliases are left out
	inquiries   inquiries
	unanswered  int // see connection.go
}

// An admission is the state of an accepted connection until it is admitted.
type admission struct {
	acceptor  *handshake.Acceptor
	applicant *handshake.Applicant // once it has proved itself
	request   *connection          // that it has asked for, in connWaiting
	spoke     bool

	inquiring bool   // it waits for inquiries, in connWaiting
	oldLink   *link  // that it waits for, in connWaiting
	oldCount  uint64 // that link's deliveryCount at the last look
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

func (ep *endpoint) accept(h *Host, wire Link) *Conn {
	s := &ep.setup
	if s.numIncoming == maxIncoming {
		s.incoming.First().refuse(handshake.VerdictSlow)
	}
	c := ep.newConn(h)
	c.attach(wire)
	c.state = connHandshake
	c.admission = &admission{acceptor: handshake.NewAcceptor(&ep.identity, ep.dom.world.random)}
	c.admission.acceptor.DemandsTLS = h.demandsEncryption()
	s.incoming.Push(&c.inIncoming)
	s.numIncoming++
	c.timer.Reset(ep.dom.cfg.ConnectTimeout)
	return c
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

func (c *Conn) leaveIncoming() {
	s := &c.host.ep.setup
	s.incoming.Remove(&c.inIncoming)
	s.numIncoming--
}

// dropIncoming drops all accepted connections that are not admitted yet, and the inquiries about them.
func (ep *endpoint) dropIncoming() {
	ep.stopInquiries()
	for !ep.setup.incoming.Empty() {
		ep.setup.incoming.First().drop()
	}
	ep.loop.Settle()
}

func (c *Conn) receiveAsAcceptor(data []byte) (rest []byte) {
	reply, applicant, rest, err := c.admission.acceptor.Receive(data)
	switch {
	case errors.Is(err, handshake.ErrWithdrawn):
		c.endHandshake() // so that it does not count as rejected
		c.drop()
	case err != nil:
		c.noteRefusal(err)
		if verdict, ok := handshake.VerdictFor(err); ok {
			c.refuse(verdict)
		} else {
			c.drop()
		}
	case reply != nil:
		c.sendHandshake(reply)
		if c.admission.acceptor.AwaitsTLS() {
			c.startTLS()
		}
	case applicant != nil:
		c.tls.restrict(&applicant.Credential)
		c.admission.applicant = applicant
		if applicant.Connects || c.host.ep.cfg.Connected {
			c.onRequest()
		} else if !c.host.ep.inquireAbout(c) {
			c.resolve()
		}
	}
	return rest
}

func (c *Conn) noteRefusal(why error) {
	c.host.ep.logs.refusals.write(c.host.Log, "link", c.wire, "error", why)
}

func (c *Conn) noteDropout(why error) {
	c.host.ep.logs.dropouts.write(c.host.Log, "link", c.wire, "error", why)
}

// noteHangUp is for an accepted connection. One that has said nothing is a health check, or
// the loser of a race. A dialer of version 1 hangs up on a wrong challenge with no word.
func (c *Conn) noteHangUp(cause error) {
	if c.admission.acceptor.Challenged() {
		c.noteDropout(fmt.Errorf("%w; it may have another key, or the name of an endpoint that was here before", cause))
	}
}

// resolve welcomes or refuses a dialer that has proved itself, or has it wait.
func (c *Conn) resolve() {
	ep, applicant := c.host.ep, c.admission.applicant
	c.stopInquiring()
	p := ep.addPeer(ep.av.table.Identify(applicant.Credential))
	action, verdict := handshake.Resolve(ep.situation(p.link), applicant)
	e, _ := ep.av.table.Lookup(p.handle)
	if err := applicant.Credential.MayBe(e.Name); err != nil {
		c.noteRefusal(err)
		action, verdict = handshake.Refuse, handshake.VerdictCertificate
	}
	switch action {
	case handshake.Admit:
		c.welcome(p, applicant)
	case handshake.Refuse:
		c.refuse(verdict)
	case handshake.WaitForLinkEnd:
		c.waitFor(p.link)
		c.timer.Reset(oldLinkGrace)
	case handshake.WaitForVerdict:
		c.waitFor(p.link)
		c.timer.Stop()
	}
	ep.reclaim(p)
}

// situation describes the endpoint and its link to an applicant, which may be nil.
func (ep *endpoint) situation(l *link) handshake.Situation {
	s := handshake.Situation{Self: ep.identity.Instance, Closing: ep.closing}
	switch {
	case l == nil:
		s.Link, s.Full = handshake.NoLink, ep.overloaded()
	case l.up:
		s.Link, s.LinkPeer, s.LinkSerial = handshake.Established, l.setup.peer, l.setup.peerSerial
	case l.err != nil:
		s.Link = handshake.DialFailed
	case l.conn != nil && l.conn.dialer != nil && l.conn.dialer.AwaitsVerdict():
		s.Link, s.LinkPeer = handshake.AwaitingVerdict, l.conn.dialer.Peer()
	default:
		s.Link = handshake.Dialing
	}
	return s
}

func (c *Conn) welcome(p *peer, applicant *handshake.Applicant) {
	ep := c.host.ep
	if err := c.admitTransport(); err != nil {
		c.noteRefusal(fmt.Errorf("cannot set up a link: %w", err))
		c.drop()
		return
	}
	l := p.link
	if l == nil {
		l = ep.newLink(p)
	}
	l.cancelSetup()
	if !applicant.Alias {
		l.setInstance(applicant.Instance)
	}
	l.setup.reason = "the peer dialed, and this was the first transport that worked for it"
	c.sendHandshake(p.connection.welcome(ep.nextTerms()))
	l.establish(c, applicant.Version, applicant.Terms)
	if len(c.unsent) > 0 {
		l.block() // until Writable has sent the rest of the welcome
	}
}

func (c *Conn) refuse(v handshake.Verdict) {
	if v != handshake.VerdictCrossed {
		c.host.ep.stats.Rejected++
	}
	switch v { // the caller knows more of the others
	case handshake.VerdictBusy:
		c.noteRefusal(errors.New("this endpoint is full of messages and events that nobody reads"))
	case handshake.VerdictSlow:
		c.noteDropout(errors.New("it took too long, or too many others have dialed since"))
	case handshake.VerdictClosing:
		c.noteDropout(errors.New("this endpoint is closing"))
	}
	c.sendHandshake(handshake.Refusal(v))
	c.drain()
}

// waitFor makes c the link's pending connection, in place of any earlier one.
func (c *Conn) waitFor(l *link) {
	if earlier := l.setup.pendingConn; earlier != nil && earlier.state == connWaiting {
		earlier.refuse(handshake.VerdictCrossed)
	}
	l.setup.pendingConn, c.state = c, connWaiting
	c.admission.oldLink, c.admission.oldCount = l, l.deliveryCount()
}

// retryPendingConn decides anew about a connection that waits, now that the link
// has come up, lost an attempt, or ended.
func (l *link) retryPendingConn() {
	c := l.setup.pendingConn
	l.setup.pendingConn = nil
	if c != nil && c.state == connWaiting {
		c.resolve()
	}
}

// deliveryCount changes for as long as the peer's bytes are still coming.
func (l *link) deliveryCount() uint64 { return l.activity + l.in.received }

// breakOldLink ends the link that c waits for, unless that is still delivering.
func (c *Conn) breakOldLink() {
	a := c.admission
	count := a.oldLink.deliveryCount()
	if count != a.oldCount && a.oldLink.setup.peer == a.applicant.Instance {
		a.oldCount = count
		c.timer.Reset(oldLinkGrace)
		return
	}
	a.oldLink.fail(lost(errors.New("it restarted or gave the link up, and has dialed anew")))
}
