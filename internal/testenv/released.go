package testenv

import (
	"context"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
)

const (
	releasedCaps  = fabric.DeviceAtomics<<1 - 1
	releasedFlags = fabric.NotifyReady<<1 - 1
)

// Released makes p look like a provider that was written by hand against the first
// release, and is not built on the engine. Later methods answer ErrNotSupported.
// A later flag or field, which such a provider might ignore, makes it panic.
func Released(p fabric.Provider) fabric.Provider { return releasedProvider{inner: p} }

// ReleasedEndpoint does for one endpoint what [Released] does for a provider.
func ReleasedEndpoint(ep fabric.Endpoint) fabric.Endpoint {
	return &releasedEndpoint{releasedChannel: releasedChannel{inner: ep}, ep: ep}
}

func mustBeReleased(ok bool, what string) {
	if !ok {
		panic("a provider of the first release was given " + what)
	}
}

func mustBeReleasedPost(flags fabric.Flags, request fabric.Request) {
	mustBeReleased(request == nil, "a Request")
	if later := flags &^ releasedFlags; later != 0 {
		mustBeReleased(false, fmt.Sprintf("the flags %#x", uint32(later)))
	}
}

type releasedProvider struct {
	fabric.UnsupportedProvider
	inner fabric.Provider
}

func (p releasedProvider) Name() string { return p.inner.Name() }

func (p releasedProvider) Probe(cfg fabric.DomainConfig) (fabric.Info, error) {
	info, err := p.inner.Probe(cfg)
	info.Caps &= releasedCaps
	info.Limits.DatagramSize = 0
	info.Atomics, info.DeviceAtomics = releasedAtomics(info.Atomics), releasedAtomics(info.DeviceAtomics)
	return info, err
}

func releasedAtomics(all fabric.AtomicSet) (set fabric.AtomicSet) {
	for kind := fabric.AtomicAdd; kind <= fabric.AtomicCompareSwap; kind++ {
		for t := fabric.Int32; t <= fabric.Float64; t++ {
			if all.Has(kind, t) {
				set = set.With(kind, t)
			}
		}
	}
	return set
}

func (p releasedProvider) Open(cfg fabric.DomainConfig) (fabric.Domain, error) {
	d, err := p.inner.Open(cfg)
	if err != nil {
		return nil, err
	}
	return &releasedDomain{inner: d}, nil
}

type releasedDomain struct {
	fabric.UnsupportedDomain
	inner fabric.Domain
}

func (d *releasedDomain) Close() error { return d.inner.Close() }

func (d *releasedDomain) OpenCQ(cfg fabric.CQConfig) (fabric.CQ, error) {
	cq, err := d.inner.OpenCQ(cfg)
	if err != nil {
		return nil, err
	}
	return &releasedCQ{inner: cq}, nil
}

func (d *releasedDomain) OpenAddressVector() (fabric.AddressVector, error) {
	av, err := d.inner.OpenAddressVector()
	if err != nil {
		return nil, err
	}
	return &releasedVector{inner: av}, nil
}

func (d *releasedDomain) OpenEndpoint(cfg fabric.EndpointConfig) (fabric.Endpoint, error) {
	mustBeReleased(cfg.RecvCQ == nil, "a RecvCQ")
	mustBeReleased(!cfg.Datagram, "Datagram")
	if cq, ok := cfg.CQ.(*releasedCQ); ok {
		cfg.CQ = cq.inner
	}
	if av, ok := cfg.Addresses.(*releasedVector); ok {
		cfg.Addresses = av.inner
	}
	ep, err := d.inner.OpenEndpoint(cfg)
	if err != nil {
		return nil, err
	}
	return ReleasedEndpoint(ep), nil
}

type releasedCQ struct {
	fabric.UnsupportedCQ
	inner fabric.CQ
}

func (q *releasedCQ) Descriptor() (int, error) { return q.inner.Descriptor() }
func (q *releasedCQ) Arm() (bool, error)       { return q.inner.Arm() }
func (q *releasedCQ) Close() error             { return q.inner.Close() }

func (q *releasedCQ) Read(into []fabric.Completion) (int, error) {
	n, err := q.inner.Read(into)
	hideHasData(into[:n])
	return n, err
}

func (q *releasedCQ) Wait(ctx context.Context, into []fabric.Completion) (int, error) {
	n, err := q.inner.Wait(ctx, into)
	hideHasData(into[:n])
	return n, err
}

func hideHasData(completions []fabric.Completion) {
	for i := range completions {
		completions[i].HasData = false
	}
}

type releasedVector struct {
	fabric.UnsupportedAddressVector
	inner fabric.AddressVector
}

func (v *releasedVector) Insert(name fabric.Name) (fabric.Peer, error) { return v.inner.Insert(name) }
func (v *releasedVector) Remove(p fabric.Peer) error                   { return v.inner.Remove(p) }
func (v *releasedVector) Lookup(p fabric.Peer) (fabric.Name, error)    { return v.inner.Lookup(p) }
func (v *releasedVector) Close() error                                 { return v.inner.Close() }

func (v *releasedVector) InsertAll(names []fabric.Name) ([]fabric.Peer, error) {
	return v.inner.InsertAll(names)
}

type releasedCounter struct {
	fabric.UnsupportedCounter
	inner fabric.Counter
}

func (c *releasedCounter) Value() (successes, errors uint64) { return c.inner.Value() }
func (c *releasedCounter) Add(n uint64)                      { c.inner.Add(n) }
func (c *releasedCounter) Close() error                      { return c.inner.Close() }

func (c *releasedCounter) Wait(ctx context.Context, threshold uint64) error {
	return c.inner.Wait(ctx, threshold)
}

func innerCounter(c fabric.Counter) fabric.Counter {
	if released, ok := c.(*releasedCounter); ok {
		return released.inner
	}
	return c
}

type releasedChannel struct {
	fabric.UnsupportedChannel
	inner fabric.Channel
}

func (c *releasedChannel) Cancel(context uint64) error     { return c.inner.Cancel(context) }
func (c *releasedChannel) Post(ev fabric.Completion) error { return c.inner.Post(ev) }
func (c *releasedChannel) Close() error                    { return c.inner.Close() }

func (c *releasedChannel) Send(buf []byte, op fabric.SendOp) error {
	mustBeReleasedPost(op.Flags, op.Request)
	mustBeReleased(op.Flags&fabric.WithData == 0, "WithData on a Send")
	op.Counter = innerCounter(op.Counter)
	return c.inner.Send(buf, op)
}

func (c *releasedChannel) Recv(buf []byte, op fabric.RecvOp) error {
	mustBeReleasedPost(op.Flags, op.Request)
	op.Counter = innerCounter(op.Counter)
	return c.inner.Recv(buf, op)
}

func (c *releasedChannel) Peek(op fabric.RecvOp) (fabric.Message, bool, error) {
	mustBeReleasedPost(op.Flags, op.Request)
	m, found, err := c.inner.Peek(op)
	m.HasData = false
	return m, found, err
}

func (c *releasedChannel) Read(buf []byte, op fabric.RMAOp) error {
	mustBeReleasedPost(op.Flags, op.Request)
	op.Counter = innerCounter(op.Counter)
	return c.inner.Read(buf, op)
}

func (c *releasedChannel) Write(buf []byte, op fabric.RMAOp) error {
	mustBeReleasedPost(op.Flags, op.Request)
	op.Counter = innerCounter(op.Counter)
	return c.inner.Write(buf, op)
}

func (c *releasedChannel) Atomic(operand []byte, op fabric.AtomicOp) error {
	mustBeReleasedPost(op.Flags, op.Request)
	mustBeReleased(op.Kind != fabric.AtomicRead, "an AtomicRead")
	op.Counter = innerCounter(op.Counter)
	return c.inner.Atomic(operand, op)
}

func (c *releasedChannel) OffloadBarrier(cfg fabric.BarrierConfig) (fabric.Barrier, error) {
	if offloader, ok := c.inner.(fabric.BarrierOffloader); ok {
		return offloader.OffloadBarrier(cfg)
	}
	return nil, &fabric.OpError{Op: "offload barrier", Err: fabric.ErrNotSupported}
}

type releasedEndpoint struct {
	releasedChannel
	laterEndpointMethods
	ep fabric.Endpoint
}

// laterEndpointMethods keeps the fallback methods deeper than those of releasedChannel.
type laterEndpointMethods struct{ fabric.UnsupportedEndpoint }

func (e *releasedEndpoint) Name() fabric.Name              { return e.ep.Name() }
func (e *releasedEndpoint) Progress() error                { return e.ep.Progress() }
func (e *releasedEndpoint) Disconnect(p fabric.Peer) error { return e.ep.Disconnect(p) }
func (e *releasedEndpoint) Stats() fabric.Stats            { return e.ep.Stats() }

func (e *releasedEndpoint) Flush(ctx context.Context, p fabric.Peer) error { return e.ep.Flush(ctx, p) }

func (e *releasedEndpoint) PeerInfo(p fabric.Peer) (fabric.PeerInfo, error) { return e.ep.PeerInfo(p) }

func (e *releasedEndpoint) OpenChannel(cfg fabric.ChannelConfig) (fabric.Channel, error) {
	if handler := cfg.Handler; handler != nil {
		cfg.Handler = func(c fabric.Completion) {
			c.HasData = false
			handler(c)
		}
	}
	ch, err := e.ep.OpenChannel(cfg)
	if err != nil {
		return nil, err
	}
	return &releasedChannel{inner: ch}, nil
}

func (e *releasedEndpoint) OpenCounter() (fabric.Counter, error) {
	c, err := e.ep.OpenCounter()
	if err != nil {
		return nil, err
	}
	return &releasedCounter{inner: c}, nil
}

func (e *releasedEndpoint) Register(buf []byte, cfg fabric.RegionConfig) (fabric.Region, error) {
	cfg.Counter = innerCounter(cfg.Counter)
	return e.ep.Register(buf, cfg)
}
