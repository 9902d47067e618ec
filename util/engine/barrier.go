package engine

import (
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// A BarrierPort is a [Port] that can run a barrier among peers on its links.
type BarrierPort interface {
	OpenBarrier(BarrierSpec) (PortBarrier, error)
}

// A BarrierSpec describes a barrier that one member leads.
type BarrierSpec struct {
	// Channel and ID are the same on all members, and unique for the leader.
	Channel int
	ID      uint64
	Size    int // the number of members, 2 or more
	Rank    int // 0 for the leader
	// Links are the leader's links to members 1 and up, or another member's one
	// link to the leader. The engine closes the barrier before any of them.
	Links []Link
	// Done is the upcall that ends a round.
	Done func(error)
}

// A PortBarrier is a barrier that a port runs.
type PortBarrier interface {
	// Enter starts a round, after the one before has ended.
	Enter()
	// Passed reports whether all members have entered the present round. The
	// engine asks when a link goes down, since a member may pass and leave at once.
	Passed() bool
	Close()
}

// A CountingBarrier is a [PortBarrier] that can tell whom it waits for.
type CountingBarrier interface {
	// Absent returns the ranks that have not entered the present round.
	Absent() []int
}

// A barrier is one that a port runs.
type barrier struct {
	fabric.UnsupportedBarrier
	ch      *channel
	links   []*link
	impl    PortBarrier
	running bool
	closed  bool
	context uint64
	err     error // why it has stopped
}

func (ch *channel) OffloadBarrier(cfg fabric.BarrierConfig) (fabric.Barrier, error) {
	ch.loop.Lock()
	defer ch.loop.Unlock()
	b, err := ch.offloadBarrier(cfg)
	if err != nil {
		return nil, failure("offload barrier", err)
	}
	return b, nil
}

func (ch *channel) offloadBarrier(cfg fabric.BarrierConfig) (*barrier, error) {
	ep := ch.ep
	if ch.closed {
		return nil, fabric.ErrClosed
	}
	if cfg.Rank < 0 || cfg.Rank >= len(cfg.Members) {
		return nil, invalid("Rank is %d; want an index of the %d members", cfg.Rank, len(cfg.Members))
	}
	others := cfg.Members[1:]
	if cfg.Rank > 0 {
		others = cfg.Members[:1]
	}
	b := &barrier{ch: ch}
	spec := BarrierSpec{Channel: int(ch.number), ID: cfg.ID, Size: len(cfg.Members), Rank: cfg.Rank, Done: b.finish}
	var port BarrierPort
	for _, h := range others {
		p := ep.knownPeer(h)
		if p == nil || p.link == nil || !p.link.up {
			return nil, fmt.Errorf("%w: there is no link to %v", fabric.ErrNotSupported, h)
		}
		host := p.link.conn.host
		this, _ := host.port.(BarrierPort)
		if this == nil || port != nil && this != port {
			return nil, fmt.Errorf("%w: %v is reached by %s", fabric.ErrNotSupported, h, host.name)
		}
		if p.link.conn.tls != nil {
			return nil, fmt.Errorf("%w: the link to %v is encrypted", fabric.ErrNotSupported, h)
		}
		port, b.links, spec.Links = this, append(b.links, p.link), append(spec.Links, p.link.via.Link)
	}
	if port == nil {
		return nil, fmt.Errorf("%w: there is only one member", fabric.ErrNotSupported)
	}
	var err error
	if b.impl, err = port.OpenBarrier(spec); err != nil {
		return nil, fmt.Errorf("%w: %w", fabric.ErrNotSupported, err)
	}
	ep.barriers = append(ep.barriers, b)
	return b, nil
}

func (b *barrier) Start(context uint64) error {
	loop := b.ch.loop
	loop.Lock()
	defer loop.Unlock()
	if b.closed || b.ch.closed {
		return failure("barrier", fabric.ErrClosed)
	}
	if b.running {
		return failure("barrier", fabric.ErrBusy)
	}
	b.running, b.context = true, context
	if b.err != nil {
		b.finish(b.err)
	} else {
		b.impl.Enter()
		loop.WakePoller()
	}
	return nil
}

func (b *barrier) Absent() ([]int, error) {
	b.ch.loop.Lock()
	defer b.ch.loop.Unlock()
	impl, ok := b.impl.(CountingBarrier)
	switch {
	case !ok:
		return b.UnsupportedBarrier.Absent()
	case !b.running:
		return nil, nil
	}
	return impl.Absent(), nil
}

func (b *barrier) finish(err error) {
	if !b.running {
		return
	}
	b.running = false
	if err != nil {
		err = failure("barrier", err)
	}
	b.ch.raise(b.ch.sendCQ, fabric.Completion{Context: b.context, Op: fabric.OpCollective, Err: err})
}

// stop ends the barrier for good.
func (b *barrier) stop(err error) {
	if b.err != nil {
		return
	}
	b.err = err
	if b.running && b.impl.Passed() {
		err = nil
	}
	b.impl.Close()
	b.finish(err)
	b.ch.ep.barriers = without(b.ch.ep.barriers, b)
}

// stopBarriers stops the barriers for which accepts returns true.
func (ep *endpoint) stopBarriers(err error, accepts func(*barrier) bool) {
	for _, b := range slices.Clone(ep.barriers) {
		if accepts(b) {
			b.stop(err)
		}
	}
}

func (b *barrier) Close() error {
	b.ch.loop.Lock()
	defer b.ch.loop.Unlock()
	if b.closed {
		return failure("close barrier", fabric.ErrClosed)
	}
	b.closed = true
	b.stop(fabric.ErrCanceled)
	return nil
}
