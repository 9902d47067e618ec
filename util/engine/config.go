package engine

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/encrypt"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// Fixed limits. They are part of the wire protocol.
const (
	maxInject = 4096
	maxPieces = 1024
	minWindow = handshake.MinWindow
	maxWindow = handshake.MaxWindow
	maxDepth  = handshake.MaxDepth
)

const defaultWindow = 256 << 10

func invalid(format string, args ...any) error { // any: as in fmt
	return fmt.Errorf("%w: %s", fabric.ErrInvalid, fmt.Sprintf(format, args...))
}

// failure is the error of a call that concerns no peer.
func failure(op string, err error) error { return &fabric.OpError{Op: op, Err: err} }

// setting checks one setting, and gives it its default.
func setting[T ~int | ~int64](name string, v *T, standard T) error {
	if *v < 0 {
		return invalid("%s is %v; want 0 for the default, or more", name, *v)
	}
	*v = cmp.Or(*v, standard)
	return nil
}

func atMost(name string, v, limit int) error {
	if v > limit {
		return invalid("%s is %d; the limit is %d", name, v, limit)
	}
	return nil
}

func completeDomain(c *fabric.DomainConfig) error {
	if c.Logger == nil {
		c.Logger = slog.New(slog.DiscardHandler)
	}
	if err := encrypt.Check(c.TLS); err != nil {
		return invalid("%v", err)
	}
	return errors.Join(
		setting("PeerTimeout", &c.PeerTimeout, 30*time.Second),
		setting("ConnectTimeout", &c.ConnectTimeout, 10*time.Second),
		setting("Linger", &c.Linger, 5*time.Second),
		setting("UnexpectedBytes", &c.UnexpectedBytes, 64<<20),
		setting("EagerLimit", &c.EagerLimit, 0),
		setting("CacheBytes", &c.CacheBytes, 0),
	)
}

// inheritEagerLimit gives an endpoint its domain's limit, if any, and a window that lets it apply.
func inheritEagerLimit(c *fabric.EndpointConfig, limit int) {
	if c.EagerLimit == 0 && limit > 0 {
		c.EagerLimit = min(limit, credit.LargestEager(maxWindow))
		c.Window = cmp.Or(c.Window, max(defaultWindow, 2*credit.Cost(c.EagerLimit)))
	}
}

func completeEndpoint(c *fabric.EndpointConfig) error {
	err := errors.Join(
		setting("SendQueue", &c.SendQueue, 16384),
		setting("RecvQueue", &c.RecvQueue, 65536),
		setting("Backlog", &c.Backlog, 1024),
		setting("TriggerQueue", &c.TriggerQueue, 65536),
		setting("EagerLimit", &c.EagerLimit, 16<<10),
		setting("Window", &c.Window, defaultWindow),
		setting("LinkBuffer", &c.LinkBuffer, 0),
		setting("Depth", &c.Depth, 256),
		setting("Announcements", &c.Announcements, 65536),
		atMost("Window", c.Window, maxWindow),
		atMost("Depth", c.Depth, maxDepth),
		atMost("Announcements", c.Announcements, 1<<30),
	)
	c.Window = max(c.Window, minWindow)
	if c.Key != "" && c.Listen == "" {
		err = errors.Join(err, invalid("Key needs Listen: an ephemeral name has a secret of its own"))
	}
	if c.DialOnly && c.Listen != "" {
		err = errors.Join(err, invalid("DialOnly and Listen exclude each other"))
	}
	return err
}
