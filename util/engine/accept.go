package engine

import (
	"errors"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// This file acts on what package handshake decides, for a connection that this side has
// accepted. handshake.go has the steps that it shares with a dialed one.

const (
	// maxIncoming bounds accepted connections that are not admitted yet. The
	// oldest gives way, and dials again if it is a real peer.
	maxIncoming = 4096
	// oldLinkGrace is how long a peer's old link may be silent before it is
	// broken, once the peer has dialed anew.
	oldLinkGrace = 250 * time.Millisecond
)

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
