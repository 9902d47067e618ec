// Package stream gives a [net.Listener] and a [net.Conn] over any provider.
//
// [Listen] and [Dial] each open an endpoint of their own, which lasts as long as
// its listener and connections. A [Mux] carries many connections on one
// endpoint, which may be the caller's.
//
// Each direction of a connection has a window. A writer blocks once a window of
// its bytes is unread, so a connection that nobody reads holds up no other.
//
// Errors are those of package net: a [*net.OpError] that matches
// [net.ErrClosed], [os.ErrDeadlineExceeded], syscall.ECONNREFUSED, ECONNRESET or
// EPIPE. A read returns [io.EOF] only if the peer closed, after all its bytes.
//
// Written bytes are in this process until they have left. Call Close or CloseWrite
// before the program exits: they wait until the peer's host has the stream.
//
// Traffic is encrypted if WEFT_ENCRYPT is on, or the hints have [fabric.DomainConfig.Encrypt]
// or TLS. Package crypto/tls works over these connections too.
package stream

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/weft-fabric/weft/fabric"
	_ "github.com/weft-fabric/weft/prov/auto" // so that Listen and Dial need no other import
)

const (
	minWindow = 4 << 10
	maxWindow = 1 << 30
)

// Config holds the settings of a [Mux]. The zero value has the defaults.
type Config struct {
	// Hints choose the provider, and configure its domain. [NewMux] ignores them.
	Hints fabric.Hints
	// Key admits only dialers with the same key to a host:port that this side
	// listens on, and is presented when this side dials one.
	Key string
	// DialOnly has [Open] open no port. It takes an empty address, and the mux cannot listen.
	DialOnly bool
	// Channel is the number of the endpoint's channel that carries the streams.
	// Both sides must agree. Default 512.
	Channel int
	// Window is the number of unread bytes that each connection accepts.
	// Default 512 KiB, maximum 1 GiB. One below 4 KiB is raised to that.
	Window int
	// Backlog bounds the connections that await Accept. Past it, dials are
	// refused. Default 4096.
	Backlog int
	// Linger bounds the time for which Close and CloseWrite wait for written bytes to arrive.
	// Default 5 s.
	Linger time.Duration
}

func (c Config) complete() (Config, error) {
	if c.Window < 0 || c.Window > maxWindow {
		return c, fmt.Errorf("%w: Config.Window is %d; want 0 to %d", fabric.ErrInvalid, c.Window, maxWindow)
	}
	if c.Backlog < 0 || c.Linger < 0 {
		return c, fmt.Errorf("%w: Config.Backlog and Config.Linger must not be negative", fabric.ErrInvalid)
	}
	c.Channel = cmp.Or(c.Channel, 512)
	c.Window = max(cmp.Or(c.Window, 512<<10), minWindow)
	c.Backlog = cmp.Or(c.Backlog, 4096)
	c.Linger = cmp.Or(c.Linger, 5*time.Second)
	return c, nil
}

// Listen listens on an address as [Open] takes it. Its connections are of type
// [*Conn], and outlive the listener, whose Close frees the address.
func Listen(address string, cfg Config) (net.Listener, error) {
	m, err := open(address, cfg)
	if err != nil {
		return nil, opError("listen", nil, nil, err)
	}
	defer m.release()
	m.ownsPort = true // even an ephemeral one, since nobody can listen again
	return m.Listen()
}

// Dial connects to an address as [Mux.Dial] takes it, from a new endpoint that opens no
// port. For many connections, a [Mux] is cheaper.
func Dial(ctx context.Context, address string, cfg Config) (net.Conn, error) {
	cfg.DialOnly = true
	m, err := open("", cfg)
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	m.single = true
	conn, err := m.Dial(ctx, address)
	if err != nil && ctx.Err() != nil {
		go m.release() // closing may linger over a peer that does not answer
	} else {
		m.release()
	}
	return conn, err
}
