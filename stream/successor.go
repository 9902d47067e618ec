package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
)

// A server that has given up its address keeps its links while their connections drain. A dial
// over such a link must reach whoever listens there now, as with TCP. An endpoint has one link
// to an address, so the mux then dials from a second endpoint, which it keeps for the next time.

// addressGivenUp is the value of the reset with which such a server refuses.
const addressGivenUp = 1

// maxDetours bounds the servers of one address that may be draining at once.
const maxDetours = 8

var errGivenUp = fmt.Errorf("%w: the endpoint no longer listens, and this side's link to it is still up", syscall.ECONNREFUSED)

// dialAround is dial, from a further endpoint for each server that has given the address up.
func (m *Mux) dialAround(ctx context.Context, name fabric.Name) (*Conn, error) {
	c, err := m.dial(ctx, name)
	if !errors.Is(err, errGivenUp) || m.detoursLeft == 0 || name.Parts().WellKnown == "" {
		return c, err
	}
	next, err := m.openDetour()
	if err != nil {
		return nil, err
	}
	return next.dialAround(ctx, name)
}

func (m *Mux) openDetour() (*Mux, error) {
	m.detouring.Lock()
	defer m.detouring.Unlock()
	m.mu.Lock()
	closed, cfg := m.closed, m.cfg
	m.mu.Unlock()
	if closed {
		return nil, net.ErrClosed
	}
	if m.detour == nil {
		cfg.DialOnly = true
		next, err := open("", cfg)
		if err != nil {
			return nil, err
		}
		m.detour, next.detoursLeft = next, m.detoursLeft-1
	}
	return m.detour, nil
}

// closeDetour follows the setting of m.closed. Its result comes later, so that the two linger together.
func (m *Mux) closeDetour() <-chan error {
	result := make(chan error, 1)
	m.detouring.Lock()
	defer m.detouring.Unlock()
	if next := m.detour; next != nil {
		go func() { result <- next.Close() }()
	} else {
		result <- nil
	}
	return result
}
