package stream

import (
	"context"
	"fmt"
	"net"
	"syscall"
)

// A server that has given up its address keeps its links while their connections drain. A dial
// over such a link must reach whoever listens there now, as with TCP. An endpoint has one link
// to an address, so the mux then dials from a second endpoint, which it keeps for the next time.

// addressGivenUp is the value of the reset with which such a server refuses.
const addressGivenUp = 1

// maxDetours bounds the servers of one address that may be draining at once.
const maxDetours = 8

var errGivenUp = fmt.Errorf("%w: the endpoint no longer listens, and this side's link to it is still up", syscall.ECONNREFUSED)

// dialAround dials from the mux's second endpoint.
func (m *Mux) dialAround(ctx context.Context, address string) (net.Conn, error) {
	next, err := m.openDetour()
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	return next.Dial(ctx, address)
}

func (m *Mux) openDetour() (*Mux, error) {
	m.detouring.Lock()
	defer m.detouring.Unlock()
	m.mu.Lock()
	closed := m.closed
	m.mu.Unlock()
	if closed {
		return nil, net.ErrClosed
	}
	if m.detour == nil {
		cfg := m.cfg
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
