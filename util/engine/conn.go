package engine

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/route"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

var errHungUp = errors.New("it ended the link, or its process is gone")

// A connection's state only moves down this diagram.
//
//	Port.Dial --> dialing
//	                 | Up
//	Host.Accept --> handshake ----> waiting    accepted connections only
//	                 |   |           |   |
//	         welcome |   +-----------|---+ refusal
//	                 v               |   |
//	              admitted <---------+   |
//	                 | its link ends     |
//	                 v by choice         |
//	              draining <-------------+
//	                 | all is sent, or the linger time is over
//	                 v
//	               dead   <-- drop, from any state above
//	                 | the transport's call has returned
//	                 v
//	              closed  <-- the teardown of a link that failed
type connState uint8

const (
	connDialing   connState = iota // the medium is not up yet
	connHandshake                  // the handshake is under way
	connWaiting                    // the peer has proved itself, but has another link or dial, or is being inquired about
	connAdmitted                   // carries a link's frames
	connDraining                   // delivers what was sent, and ignores what comes
	connDead                       // about to be closed
	connClosed
	connLent // to another transport, from its dial or its first byte: see borrow.go
)

// A Conn is the engine, as one [Link] sees it. Its methods are the upcalls.
type Conn struct {
	link  *link // that it carries, or is dialed for
	state connState
	tls   *encryption // nil while the connection is in the clear
	host  *Host
	wire  Link
	timer *progress.Timer // what it means depends on the state: see timeout

	// Until the handshake ends, a dialed connection has a dialer and is among its search's
	// attempts. An accepted one has an admission and is in endpointSetup.incoming.
	dialer    *handshake.Dialer
	search    *search
	route     *route.Route
	admission *admission
	unsent    []byte // of the handshake, which wait for Writable

	inConns, inIncoming container.Node[Conn]
	borrower            Upcalls

	carried       *link // whose last bytes it drains
	drainTick     time.Duration
	drainDeadline time.Duration
	orphans       []*operation // that end when it is closed
}

func (ep *endpoint) newConn(h *Host) *Conn {
	c := &Conn{host: h}
	c.inConns.Owner, c.inIncoming.Owner = c, c
	c.timer = ep.loop.NewTimer(c.timeout)
	return c
}

// attach gives the connection its transport's link, which it must then close.
func (c *Conn) attach(l Link) {
	c.wire = l
	c.host.ep.conns.Push(&c.inConns)
}

// Up says that a dialed link is connected.
func (c *Conn) Up() {
	switch c.state {
	case connLent:
		c.borrower.Up()
	case connDialing:
		c.state = connHandshake
		c.search.connected(c)
	}
}

// Receive takes the next bytes from the peer. It keeps no reference to them.
func (c *Conn) Receive(data []byte) {
	switch {
	case c.tls != nil:
		c.tls.receive(data)
	case c.state == connAdmitted: // as in receivePlain, but with one call less
		c.link.receive(data)
	default:
		c.receivePlain(data)
	}
}

func (c *Conn) receivePlain(data []byte) {
	switch {
	case c.state == connAdmitted:
		c.link.receive(data)
	case c.state == connLent:
		c.borrower.Receive(data)
	case c.carried != nil:
		c.carried.awaitGoodbye(c, data)
	default:
		c.receiveHandshake(data)
	}
}

// ReceiveFrame is Receive for what the peer gave to [Framer.SendFrame], if the
// transport keeps that apart. The payload's length replaces the upper half of first.
func (c *Conn) ReceiveFrame(first, second, third, fourth uint64, payload []byte) {
	h := wire.FromWords(first, second, third, fourth, len(payload))
	if l := c.link; c.state == connAdmitted && c.tls == nil && l.err == nil && l.in.AtFrame() && h.Kind() == wire.KindEager {
		l.in.received += uint64(wire.HeaderSize + len(payload))
		l.onEager(h, payload)
		return
	}
	var header [wire.HeaderSize]byte
	h.Put(header[:])
	c.Receive(append(header[:], payload...))
}

// Place returns where the next bytes from the peer belong, if they are payload
// whose header has been received, and otherwise nil. A transport that can read
// straight into it does so and calls Placed, in place of Receive.
func (c *Conn) Place() []byte {
	if c.tls != nil {
		return c.tls.room()
	}
	return c.place()
}

func (c *Conn) place() []byte {
	if c.state != connAdmitted || c.link.err != nil {
		return nil
	}
	return c.link.in.place()
}

// Placed says that n bytes, above 0, are in the slice that Place has just returned.
func (c *Conn) Placed(n int) {
	if c.tls != nil {
		c.tls.receive(c.host.ep.securing.sealed[:n])
	} else {
		c.placed(n)
	}
}

func (c *Conn) placed(n int) {
	c.link.in.received += uint64(n)
	c.link.placed(n)
}

// Writable says that Send may take more, after a short count.
func (c *Conn) Writable() {
	if c.state == connLent {
		c.borrower.Writable()
	}
	if c.tls != nil && c.state < connDead {
		c.tls.writable()
	}
	if len(c.unsent) > 0 && c.state < connDead {
		c.flushHandshake()
	}
	if l := c.link; c.state == connAdmitted && len(c.unsent) == 0 && l.err == nil && !l.out.ready {
		l.unblock()
	}
}

// Released says that [Holder.Held] has fallen.
func (c *Conn) Released() {
	if l := c.link; c.state == connAdmitted && l.err == nil {
		l.endSent()
		l.releaseIfIdle()
	}
}

// Down says that the link is broken, or could not be made, after all that came
// from the peer has been received. The cause is io.EOF if the peer closed it.
func (c *Conn) Down(cause error) {
	if c.state == connLent {
		c.borrower.Down(cause)
		return
	}
	if cause == nil || cause == io.EOF { //nolint:errorlint // a wrapped one says more
		cause = errHungUp
	}
	switch l := c.link; {
	case c.state >= connDead || c.tls.defersDown(cause):
	case c.state == connAdmitted && c.tls.cutShort(): // so its goodbye may be missing
		l.via.graceful = false
		l.fail(lost(fmt.Errorf("%w, in the middle of a TLS record", cause)))
	case c.state == connAdmitted:
		l.via.graceful, l.delivery.down = false, l.delivery.down || l.err == nil
		l.fail(lost(cause))
	case c.search != nil:
		c.search.failed(c, cause)
	case c.admission != nil:
		c.noteHangUp(cause)
		c.drop()
	default:
		c.endDrain(lost(cause))
	}
}

func (c *Conn) timeout() {
	switch {
	case c.dialer != nil:
		c.search.timedOut(c)
	case c.state == connHandshake:
		c.refuse(handshake.VerdictSlow)
	case c.state == connWaiting && c.admission.inquiring:
		c.resolve()
	case c.state == connWaiting:
		c.breakOldLink()
	case c.state == connDraining:
		c.checkDrained()
	}
}

// admit makes the connection carry l.
func (c *Conn) admit(l *link) {
	c.endHandshake()
	c.link, c.state = l, connAdmitted
}

// drop closes the connection soon. It is safe inside an upcall.
func (c *Conn) drop() {
	if c.state < connDead {
		if c.admission != nil {
			c.host.ep.stats.Rejected++
		}
		c.endHandshake()
		c.state, c.link = connDead, nil
		c.host.ep.loop.Later(c.close)
	}
}

// drain closes the connection when the peer has all that was sent.
func (c *Conn) drain() {
	if c.state >= connDraining {
		return
	}
	ep := c.host.ep
	c.endHandshake()
	c.state, c.link, c.drainDeadline = connDraining, nil, ep.lingerDeadline()
	ep.loop.Later(c.checkDrained)
}

func (c *Conn) checkDrained() {
	loop := c.host.ep.loop
	switch {
	case c.state != connDraining:
	case len(c.unsent) == 0 && c.wire.Shutdown():
		c.endDrain(nil)
	case loop.Now() >= c.drainDeadline:
		c.giveUp()
	default:
		c.drainTick = nextLook(c.drainTick)
		c.timer.Reset(min(c.drainTick, c.drainDeadline-loop.Now()))
		loop.WakePoller()
	}
}

// giveUp closes a connection that may not have drained.
func (c *Conn) giveUp() { c.endDrain(c.host.ep.lingerOver()) }

// endDrain closes a connection that carries no link. The cause is nil if it has drained.
func (c *Conn) endDrain(cause error) {
	if l := c.carried; l != nil {
		c.carried = nil
		if l.fellShort(c.wire, cause) {
			l.noteLost(cmp.Or(cause, l.err), nil)
		}
	}
	c.drop()
}

func (c *Conn) close() {
	if c.state == connClosed {
		return
	}
	ep := c.host.ep
	c.endHandshake()
	c.state, c.link = connClosed, nil
	c.wire.Close()
	ep.conns.Remove(&c.inConns)
	for _, o := range c.orphans {
		if o.flow != nil {
			o.link.peer.orphans--
		}
		o.abort()
	}
	c.orphans = nil
	if ep.closing {
		ep.loop.Increment(&ep.closure.changes)
	}
}
