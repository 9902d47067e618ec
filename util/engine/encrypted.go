package engine

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/encrypt"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// This file puts TLS between a connection and its transport. The two sides agree on it in
// the clear, crypto/tls has its handshake, and then weft's own starts anew inside.

// maxSecuring bounds the accepted connections that are in TLS's handshake, which takes
// much more memory than weft's. The oldest gives way.
const maxSecuring = 1024

// securing is an endpoint's part in TLS. As a source of its loop, it takes in what
// the handshakes' goroutines have done.
type securing struct {
	ep       *endpoint
	buffers  encrypt.Buffers
	sealed   []byte // see room
	running  sync.WaitGroup
	accepted []*Conn // in TLS's handshake, oldest first

	hasNews atomic.Bool
	mu      sync.Mutex
	news    []*Conn
}

// An encryption is a connection's part in TLS. Once it has a session it is also the connection's wire.
type encryption struct {
	conn  *Conn
	below Link

	// It has at most one of these at a time.
	handshake *encrypt.Handshake
	session   *encrypt.Session

	peer    *encrypt.Peer // from the session's start
	heard   bool          // something has been decrypted
	deaf    bool          // TLS has failed
	inClear bool          // the acceptor has left TLS, to say why it gives up
	down    error         // what the transport has said, while the handshake was still at work
	shut    bool
}

// demandsEncryption reports whether a domain talks over a transport only with TLS. Certificates
// also say who a peer is, so they count on a private one too.
func demandsEncryption(cfg fabric.DomainConfig, t Traits) bool {
	return cfg.TLS != nil || cfg.Encrypt && !t.Private
}

func (h *Host) demandsEncryption() bool { return demandsEncryption(h.Domain, h.traits) }

// transport returns the transport's own link.
func (c *Conn) transport() Link {
	if c.tls != nil {
		return c.tls.below
	}
	return c.wire
}

func (c *Conn) startTLS() {
	ep := c.host.ep
	if ep.securing == nil {
		ep.securing = &securing{ep: ep}
		ep.loop.Add(ep.securing)
	}
	s := ep.securing
	o := encrypt.Options{Config: ep.dom.cfg.TLS, Dialer: c.dialer != nil, Buffers: &s.buffers, Running: &s.running, News: func() { s.tell(c) }}
	if o.Dialer {
		e, _ := ep.av.table.Lookup(c.search.peer)
		o.WellKnown = e.Name.Parts().WellKnown
	} else {
		if len(s.accepted) == maxSecuring {
			s.accepted[0].refuse(handshake.VerdictSlow)
		}
		s.accepted = append(s.accepted, c)
	}
	c.tls = &encryption{conn: c, below: c.wire, handshake: encrypt.Start(o)}
}

// tell is called on a handshake's goroutine.
func (s *securing) tell(c *Conn) {
	s.mu.Lock()
	s.news = append(s.news, c)
	s.hasNews.Store(true)
	s.mu.Unlock()
	s.ep.loop.Poller().Raise()
}

func (s *securing) Arm() bool { return !s.hasNews.Load() }

func (s *securing) Poll(bool) bool {
	if !s.hasNews.Load() {
		return false
	}
	const perPoll = 64
	s.mu.Lock()
	news := slices.Clone(s.news[:min(len(s.news), perPoll)])
	s.news = slices.Delete(s.news, 0, len(news))
	s.hasNews.Store(len(s.news) > 0)
	s.mu.Unlock()
	for _, c := range news {
		c.tls.step()
	}
	return true
}

// leaveLoop and join do nothing for an endpoint that has had no use for TLS.

func (s *securing) leaveLoop() {
	if s != nil {
		s.ep.loop.Remove(s)
	}
}

// join waits for the goroutines. The lock is not held, since a config's callback may want it.
func (s *securing) join() {
	if s != nil {
		s.running.Wait()
	}
}

// stopHandshake does nothing unless TLS's is under way.
func (e *encryption) stopHandshake() {
	if e != nil && e.handshake != nil {
		s := e.conn.host.ep.securing
		e.handshake.Stop()
		e.handshake, s.accepted = nil, without(s.accepted, e.conn)
	}
}

// step acts on the news of TLS's handshake.
func (e *encryption) step() {
	if e.handshake == nil {
		return
	}
	c, step := e.conn, e.handshake.Step()
	if len(step.Send) > 0 && e.down == nil {
		c.sendHandshake(step.Send)
	}
	if step.Session == nil && step.Err == nil {
		return
	}
	e.stopHandshake()
	if step.Session != nil {
		e.begin(step.Session)
		e.receive(step.Rest)
	} else if e.down == nil || !errors.Is(step.Err, io.ErrClosedPipe) {
		e.fail(step.Err, step.Rest)
	}
	if e.down != nil {
		c.Down(e.down)
	}
}

// begin has all that the connection sends from now on go through the session.
func (e *encryption) begin(s *encrypt.Session) {
	c := e.conn
	e.session, e.peer, c.wire = s, s.Peer, e
	medium := trackedLink{e.below, untracked{}}
	if t, ok := e.below.(Tracker); ok {
		c.wire, medium.Tracker = trackedEncryption{e}, t
	}
	s.Attach(medium, c.unsent)
	c.unsent = nil
	if c.dialer == nil {
		c.admission.acceptor.Bind(e.peer.Binding)
	} else {
		c.dialer.Bind(e.peer.Binding)
		c.sendHandshake(c.dialer.Hello())
	}
}

// room returns a buffer for records while a large payload is due, so that a transport whose calls are costly makes few.
func (e *encryption) room() []byte {
	const large, size = 32 << 10, 256 << 10
	c, s := e.conn, e.conn.host.ep.securing
	if len(c.place()) < large || !c.host.traits.Coalesce {
		return nil
	}
	if s.sealed == nil {
		s.sealed = make([]byte, size)
	}
	return s.sealed
}

// receive takes the transport's bytes.
func (e *encryption) receive(data []byte) {
	switch c := e.conn; {
	case c.state >= connDraining && c.carried == nil:
	case e.handshake != nil:
		e.handshake.Receive(data)
	case e.inClear:
		c.receiveRefusal(data)
	case e.session != nil && !e.deaf:
		rest, err := e.session.Receive(data, e)
		if err == nil && e.session.Flooded() {
			err = errors.New("it keeps asking for new keys, and reads no answers")
		}
		if e.flushOwed(); err != nil {
			e.fail(err, rest)
		}
	}
}

// fail ends the connection for an error of TLS's. Rest is what came after.
func (e *encryption) fail(err error, rest []byte) {
	c := e.conn
	inClear := errors.Is(err, encrypt.ErrClear) && !e.heard
	e.deaf = true
	switch l := c.link; {
	case c.state == connAdmitted:
		l.via.graceful = false
		l.fail(lost(fmt.Errorf("%w: bytes were altered, repeated or dropped on the way: %w", fabric.ErrProtocol, err)))
	case c.search != nil && inClear:
		e.inClear = true
		c.receiveRefusal(rest)
	case c.search != nil:
		c.search.failed(c, refusedByTLS(err))
	case c.admission != nil && inClear: // it parted before it heard that TLS follows
		c.endHandshake()
		c.drop()
	case c.admission != nil:
		c.noteRefusal(refusedByTLS(err))
		c.host.ep.stats.Rejected++
		c.drain()
	case c.carried != nil:
		c.endDrain(lost(err))
	}
}

// defersDown reports whether the handshake has yet to read what came before the end, which may say why.
func (e *encryption) defersDown(cause error) bool {
	if e == nil || e.handshake == nil {
		return false
	}
	e.down = cause
	e.handshake.EndInput()
	return true
}

// cutShort reports whether the input has ended inside a record.
func (e *encryption) cutShort() bool { return e != nil && e.session != nil && e.session.InRecord() }

// restrict ties what a dialer has shown to its certificate, if the connection has one.
func (e *encryption) restrict(cred *handshake.Credential) {
	if e == nil {
		return
	}
	if certs := e.peer.State.PeerCertificates; len(certs) > 0 {
		cred.Pseudonym = cred.Pseudonym.With(certs[0].Raw)
	}
	cred.Certified = e.peer.Certified
}

func (e *encryption) state() *tls.ConnectionState {
	if e == nil {
		return nil
	}
	return &e.peer.State
}

func refusedByTLS(err error) error {
	return fmt.Errorf("%w: TLS failed; check the certificates and roots of both sides: %w", fabric.ErrNotAdmitted, err)
}

// Place, Placed and Receive make an encryption the sink of its session.

func (e *encryption) Place() []byte { return e.conn.place() }
func (e *encryption) Placed(n int)  { e.conn.placed(n) }

func (e *encryption) Receive(data []byte) {
	e.heard = true
	e.conn.receivePlain(data)
}

func (e *encryption) writable() {
	if e.session != nil {
		e.session.Writable()
		e.flushOwed()
	}
}

// flushOwed sends TLS's own records. Others leave only through Send, so that the engine knows what has.
func (e *encryption) flushOwed() {
	if e.session.Owes() && !e.shut && e.down == nil {
		e.session.Flush()
		e.conn.host.ep.loop.WakePoller()
	}
}

// The methods of Link. It has none of the optional ones that would move bytes around the session.

func (e *encryption) Send(pieces [][]byte) int {
	if e.down != nil {
		return 0
	}
	return e.session.Send(pieces)
}

func (e *encryption) Close()         { e.below.Close() }
func (e *encryption) String() string { return e.below.String() + ", with TLS" }

func (e *encryption) Shutdown() bool {
	e.shut = e.shut || !e.session.Owes()
	return e.shut && e.below.Shutdown()
}

type trackedEncryption struct{ *encryption }

func (e trackedEncryption) Outstanding() int { return e.session.Outstanding() }

type trackedLink struct {
	Link
	Tracker
}

// untracked has a session remember nothing of what it has sent.
type untracked struct{}

func (untracked) Outstanding() int { return 0 }
