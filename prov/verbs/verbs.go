// Package verbs is the provider for InfiniBand and RoCE devices. Importing it
// registers the provider "verbs".
//
// It needs cgo and the build tag verbs. At run time it loads libibverbs and
// librdmacm. If any of these is missing, or there is no device, discovery says
// so and the other providers still work.
//
// Small messages travel through bounce buffers. Large ones, remote reads and
// remote writes move between the callers' buffers on the device. See
// docs/verbs.md for the limits, and for what an admitted peer can reach.
package verbs

import (
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/monitor"
)

const (
	name     = "verbs"
	priority = 20
)

// Config holds the settings that only verbs has. The zero value is the default.
type Config struct {
	// MaxTransfer is the most bytes in one read or write on the device. Longer
	// ones are split. The default is 1 MiB, and the device's own limit applies too.
	MaxTransfer int
	// ReceiveBuffers is the length of each endpoint's shared receive queue. When
	// it runs dry, senders pause. The default is the endpoint's Depth, and at
	// least 64. The most is 16384, and the device's own limit applies too.
	ReceiveBuffers int

	// VectorPolicy chooses the completion vector of each endpoint.
	VectorPolicy cqpool.Policy
	// Vector is the vector for [cqpool.Fixed].
	Vector int
	// CPU is the hint for [cqpool.NearCPU].
	CPU int
	// OwnCQ gives each link a completion queue of its own, on a vector that the
	// policy chooses anew. By default an endpoint's links share a few queues.
	OwnCQ bool

	// Monitor configures the watch on cached memory. With
	// [monitor.RequireUserfaultfd], opening a domain fails if that is refused.
	Monitor monitor.Config
}

func (c Config) check() error {
	switch {
	case c.MaxTransfer < 0 || c.ReceiveBuffers < 0 || c.Vector < 0 || c.CPU < 0:
		return fmt.Errorf("%w: verbs.Config has MaxTransfer %d, ReceiveBuffers %d, Vector %d and CPU %d; none may be negative",
			fabric.ErrInvalid, c.MaxTransfer, c.ReceiveBuffers, c.Vector, c.CPU)
	case c.VectorPolicy < cqpool.LeastLoaded || c.VectorPolicy > cqpool.NearCPU:
		return fmt.Errorf("%w: verbs.Config has the unknown VectorPolicy %d", fabric.ErrInvalid, c.VectorPolicy)
	}
	return nil
}

var standard = New(Config{})

func init() { fabric.Register(standard) }

// Provider returns the registered provider, which has the default settings.
func Provider() fabric.Provider { return standard }

// New returns a provider with its own settings, for [fabric.Query].
func New(cfg Config) fabric.Provider { return engine.NewProvider(name, priority, Transport(cfg)) }

// Transport returns verbs as one of several transports for [engine.NewProvider].
func Transport(cfg Config) engine.Transport { return transport{cfg} }

type transport struct{ cfg Config }

func (transport) Name() string { return name }

func (t transport) Probe(domain fabric.DomainConfig) (engine.Traits, error) {
	if err := t.cfg.check(); err != nil {
		return engine.Traits{}, err
	}
	if domain.Encrypt || domain.TLS != nil {
		return engine.Traits{}, fmt.Errorf("%w: an RDMA device moves bytes in the clear, and encryption is demanded (WEFT_ENCRYPT, or DomainConfig); use sockets or auto", fabric.ErrNotSupported)
	}
	return probe(domain)
}

func (t transport) Open(domain fabric.DomainConfig) (engine.Device, error) {
	if err := t.cfg.check(); err != nil {
		return nil, err
	}
	return open(t.cfg, domain)
}
