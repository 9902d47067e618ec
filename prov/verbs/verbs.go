// Package verbs is the provider for InfiniBand, RoCE and iWARP devices. Importing it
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
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/monitor"
)

const (
	name     = "verbs"
	priority = 20
)

// Config holds the settings that only verbs has. The zero value is the default.
// A zero field is filled from its variable, such as WEFT_VERBS_MAX_TRANSFER for MaxTransfer.
type Config struct {
	// MaxTransfer is the most bytes in one read or write on the device. Longer
	// ones are split. The default is 1 MiB, and the device's own limit applies too.
	MaxTransfer int
	// CopyLimit is the most bytes that are copied to spare a buffer its registration.
	// By default it follows the measured cost of that, from 32 KiB to 256 KiB.
	CopyLimit int
	// ReceiveBuffers is the number of large receive buffers that an endpoint's busy links
	// share. The default is 192, or less under a low locked-memory limit. The most is 16384.
	ReceiveBuffers int
	// Preconnect makes each link's queue pairs for remote access along with the link. By
	// default they are made at their first use, which needs the peer to make progress.
	Preconnect bool

	// TrafficClass is the byte for DSCP and ECN in each packet, which on RoCE selects the
	// lossless class. ServiceLevel is InfiniBand's, to 15. With 0 the kernel chooses.
	TrafficClass, ServiceLevel int
	// StrictOrdering turns off PCIe relaxed ordering, which is otherwise asked for
	// wherever a completion follows the data.
	StrictOrdering bool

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
	if _, err := t.cfg.complete(); err != nil {
		return engine.Traits{}, err
	}
	if err := card.RefuseEncryption(domain, "an RDMA device"); err != nil {
		return engine.Traits{}, err
	}
	return probe(domain)
}

func (t transport) Open(domain fabric.DomainConfig) (engine.Device, error) {
	cfg, err := t.cfg.complete()
	if err != nil {
		return nil, err
	}
	return open(cfg, domain)
}
