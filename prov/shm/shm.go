// Package shm is the provider for processes on one host, over shared memory.
// Importing it registers it as "shm".
//
// Each link has a sealed, anonymous segment with a ring in each direction, and a
// Unix socket that carries the handshake, the segment, wake-ups, and the news of
// a peer's death. Large messages go through the ring in a pipeline, or are read
// from the sender's buffer with process_vm_readv, whichever proves quicker.
package shm

import (
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

func init() { fabric.Register(Provider()) }

// Provider returns the provider.
func Provider() fabric.Provider { return engine.NewProvider("shm", 5, Transport()) }

// Transport returns its transport, for a provider that has several.
func Transport() engine.Transport { return transport{} }

// awaitedLimit is the size up to which the ring is quicker than an announcement and a pull.
const awaitedLimit = 128 << 10

type (
	transport struct{}
	device    struct{ folder *folder }
)

func (transport) Name() string { return "shm" }

func (transport) Probe(fabric.DomainConfig) (engine.Traits, error) {
	fd, err := newSegment(pageSize)
	if err != nil {
		return engine.Traits{}, fmt.Errorf("%w; allow it in the sandbox, or use the sockets provider", err)
	}
	sys.Close(fd)
	return engine.Traits{
		Devices: []fabric.Device{{Name: "memory", Addresses: []string{"127.0.0.1"}, Detail: "shared memory, on this host alone"}},
		Private: true, Batch: 256 << 10, AwaitedLimit: awaitedLimit,
	}, nil
}

func (transport) Open(cfg fabric.DomainConfig) (engine.Device, error) {
	if cfg.SharedDir == "" {
		return device{}, nil
	}
	f, err := openFolder(cfg.SharedDir)
	if err != nil {
		return nil, fmt.Errorf("SharedDir, or WEFT_SHARED_DIR: %w", err)
	}
	return device{f}, nil
}

func (d device) Close() error {
	if d.folder == nil {
		return nil
	}
	return d.folder.dir.Close()
}
