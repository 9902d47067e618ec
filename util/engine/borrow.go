package engine

import (
	"errors"

	"github.com/weft-fabric/weft/fabric"
)

// A medium may lack what a link needs besides its bytes: an address that people can type, or
// a way to tell a dead peer from a stopped one. Its transport then borrows connections
// from another, and runs one beside each link.

// Upcalls are those of a [Conn], for a connection that a transport has borrowed.
type Upcalls interface {
	Up()
	Receive(data []byte)
	Writable()
	Down(cause error)
}

// A Loan is a port's use of another transport. The borrower closes each link that it gets,
// outside that link's upcalls, and then the loan.
type Loan struct {
	borrower, lender *Host
	device           Device // nil if the lender is one of the endpoint's transports
	opening          byte
	accept           func(Link) Upcalls
}

// Borrow lets the port dial and accept over another transport. If the endpoint has that one too,
// and later in its list, the two share its addresses. A connection goes to accept if its first
// byte is opening, which must not be 'W', and that byte is still received.
func (h *Host) Borrow(from Transport, opening byte, accept func(Link) Upcalls) (*Loan, error) {
	n := &Loan{borrower: h, opening: opening, accept: accept}
	for _, other := range h.ep.hosts {
		if other != nil && other.name == from.Name() && other.loan == nil {
			n.lender, other.loan = other, n
			return n, nil
		}
	}
	var err error
	if n.device, err = from.Open(h.Domain); err != nil {
		return nil, err
	}
	n.lender = new(*h)
	n.lender.loan = n
	if n.lender.port, err = n.device.OpenPort(n.lender); err != nil {
		return nil, errors.Join(err, n.device.Close())
	}
	h.ep.loop.Add(n.lender.port)
	return n, nil
}

// Addresses are those at which peers can dial the borrower.
func (n *Loan) Addresses() []fabric.Address { return n.lender.port.Addresses() }

// Dial starts a connection. Up or Down follows, with no limit on the time.
func (n *Loan) Dial(t Target, to Upcalls) (Link, error) {
	return n.lender.port.Dial(t, &Conn{host: n.lender, state: connLent, borrower: to})
}

// StopListening implements [Relistener], if the lender's port does.
func (n *Loan) StopListening() {
	if r, ok := n.lender.port.(Relistener); ok && n.device != nil {
		r.StopListening()
	}
}

// ListenAgain implements [Relistener], if the lender's port does.
func (n *Loan) ListenAgain() error {
	if r, ok := n.lender.port.(Relistener); ok && n.device != nil {
		n.lender.Listen = n.borrower.Listen
		return r.ListenAgain()
	}
	return nil
}

// Close ends the loan.
func (n *Loan) Close() error {
	if n.lender.loan = nil; n.device == nil {
		return nil
	}
	n.lender.ep.loop.Remove(n.lender.port)
	return errors.Join(n.lender.port.Close(), n.device.Close())
}

// lend takes the first bytes of an accepted connection, and reports whether they were not for the engine.
func (c *Conn) lend(data []byte) bool {
	n := c.host.loan
	switch {
	case n == nil:
		return false
	case data[0] == n.opening:
		c.endHandshake()
		c.host.ep.conns.Remove(&c.inConns)
		c.state, c.borrower = connLent, n.accept(c.wire)
		c.borrower.Receive(data)
	case n.device == nil:
		return false
	default:
		c.host.Refused(c.wire.String(), errors.New("it does not use the transport "+c.host.name))
		c.drop()
	}
	return true
}
