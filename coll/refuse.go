package coll

import (
	"errors"

	"github.com/weft-fabric/weft/fabric"
)

// Refuse takes the place of the caller's next collective, which it cannot do. That one and all later
// ones fail on every member, as after a wrong argument, and earlier ones go on. It returns the
// caller's own error, and does not block.
func (g *Group) Refuse(cause error) error {
	g.mu.lock()
	defer g.mu.unlock()
	if g.closed {
		return fabric.ErrClosed
	}
	g.fail(g.started+1, cause)
	g.resume()
	return g.failure(cause)
}

// RevokedElsewhere reports whether err is a revocation that another member made.
func RevokedElsewhere(err error) bool { return errors.As(err, new(*remoteCause)) }
