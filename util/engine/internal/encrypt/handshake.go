// Package encrypt runs crypto/tls over bytes that its caller moves, so that no call blocks.
// It has no cryptography of its own: of a record, it reads only the length.
//
// A [Handshake] has a goroutine, since crypto/tls cannot pause one. The [Session] that it
// gives has none.
package encrypt

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"sync"
)

const (
	// maxHandshake bounds what a peer may send before the handshake has ended.
	maxHandshake = 64 << 10
	// exporterLabel and bindingSize give RFC 9266's channel binding.
	exporterLabel = "EXPORTER-Channel-Binding"
	bindingSize   = 32
)

var errLongHandshake = fmt.Errorf("its part of the TLS handshake is above the limit of %d bytes", maxHandshake)

// A Peer is what a handshake has found out.
type Peer struct {
	State tls.ConnectionState
	// Binding is equal at the two ends of one session, and on no other.
	Binding []byte
	// Certified, unless it is nil, reports why a dialer may not count as the endpoint at a host:port.
	Certified func(wellKnown string) error
}

// A Handshake is one side of TLS's. Its methods are for one goroutine at a time.
type Handshake struct {
	session *Session
	news    func()
	cancel  context.CancelFunc

	mu       sync.Mutex // guards the rest, and the session until done
	fed      sync.Cond
	received int
	out      []byte
	ended    error // what a read gets once the input is used up
	done     bool
	err      error
}

// Options are what a handshake needs.
type Options struct {
	Config    *tls.Config // the caller's, or nil for no certificates
	Dialer    bool
	WellKnown string // the host:port that was dialed, if any
	Buffers   *Buffers
	// News is called, on another goroutine, whenever Step has some.
	News func()
	// Running counts the goroutine.
	Running *sync.WaitGroup
}

// Start starts a handshake. It must end in a session, an error or Stop.
func Start(o Options) *Handshake {
	s := &Session{buffers: o.Buffers}
	h := &Handshake{session: s, news: o.News}
	h.fed.L, s.handshake = &h.mu, h
	ctx, cancel := context.WithCancel(context.Background())
	h.cancel = cancel
	o.Running.Go(func() {
		defer cancel()
		err := h.run(ctx, o)
		h.mu.Lock()
		h.done, h.err = true, err
		h.mu.Unlock()
		h.news()
	})
	return h
}

func (h *Handshake) run(ctx context.Context, o Options) (err error) {
	s := h.session
	var chains [][]*x509.Certificate
	if o.Dialer {
		s.conn = tls.Client(pipe{s}, dialerConfig(o.Config, o.WellKnown, &chains))
	} else {
		s.conn = tls.Server(pipe{s}, acceptorConfig(o.Config))
	}
	if err := s.conn.HandshakeContext(ctx); err != nil {
		return err
	}
	p := &Peer{State: s.conn.ConnectionState()}
	if chains != nil {
		p.State.VerifiedChains = chains
	}
	if !o.Dialer {
		p.Certified = certifier(o.Config, p.State.PeerCertificates)
	}
	p.Binding, err = p.State.ExportKeyingMaterial(exporterLabel, nil, bindingSize)
	s.Peer = p
	return err
}

// Receive takes a copy of the next bytes from the peer.
func (h *Handshake) Receive(data []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.received += len(data); h.received > maxHandshake {
		h.ended, h.received = errLongHandshake, maxHandshake+1
	} else {
		h.session.in.data = append(h.session.in.data, data...)
	}
	h.fed.Signal()
}

// EndInput says that no more bytes will come. If some are missing, the handshake ends in [io.ErrClosedPipe].
func (h *Handshake) EndInput() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ended == nil {
		h.ended = io.ErrClosedPipe
	}
	h.fed.Signal()
}

// Stop gives the handshake up. Its goroutine ends as soon as it is in none of the config's callbacks.
func (h *Handshake) Stop() {
	h.cancel()
	h.EndInput()
}

// A Step is what a handshake has come to.
type Step struct {
	Send    []byte   // whole records for the peer, also with an error
	Session *Session // if it has succeeded
	Err     error    // if it has failed
	Rest    []byte   // in either case, what came from the peer and was not used
}

// Step returns the news. It is not called again after a session or an error.
func (h *Handshake) Step() (step Step) {
	h.mu.Lock()
	defer h.mu.Unlock()
	step.Send, h.out = h.out, nil
	if !h.done {
		return step
	}
	s := h.session
	step.Err, step.Rest, s.in.data = h.err, s.in.data, nil
	switch {
	case h.err != nil:
	case h.received > maxHandshake: // so the stream has a gap
		step.Err = errLongHandshake
	default:
		step.Session, s.handshake = s, nil
	}
	return step
}

func (h *Handshake) read(p []byte) (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	in := &h.session.in
	for len(in.data) == 0 {
		if h.ended != nil {
			return 0, h.ended
		}
		h.fed.Wait()
	}
	return in.read(p)
}

func (h *Handshake) write(p []byte) {
	h.mu.Lock()
	h.out = append(h.out, p...)
	h.mu.Unlock()
	h.news()
}
