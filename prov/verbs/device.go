//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/monitor"
)

// A device is what the endpoints of a domain share: the choice of an adapter, and one
// [memory] on each adapter in use.
type device struct {
	cfg      Config
	domain   fabric.DomainConfig
	adapters []adapter
	chosen   choice
	monitor  *monitor.Default

	opening  sync.Mutex
	memories []*memory // by adapter; nil until needed

	closing sync.RWMutex // keeps the memories open for the domain's regions
	closed  bool
	regions sync.Map // of *domainRegion
}

func open(cfg Config, domain fabric.DomainConfig) (engine.Device, error) {
	adapters, err := survey(domain.Interface)
	if err != nil {
		return nil, err
	}
	watch, err := monitor.Open(cfg.Monitor)
	if err != nil {
		return nil, err
	}
	return &device{
		cfg: cfg, domain: domain, adapters: adapters, chosen: choose(adapters), monitor: watch, memories: make([]*memory, len(adapters)),
	}, nil
}

func (d *device) memory(index int) (m *memory, err error) {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.memories[index] == nil {
		d.memories[index], err = openMemory(d, &d.adapters[index])
	}
	return d.memories[index], err
}

func (d *device) OpenPort(host *engine.Host) (engine.Port, error) {
	index := d.chosen.index
	if ip := host.Listen.Addr().Unmap(); ip.IsValid() && !ip.IsUnspecified() && !ip.IsLoopback() {
		if index = slices.IndexFunc(d.adapters, func(a adapter) bool { return a.has(ip) }); index < 0 {
			return nil, fmt.Errorf("listen on %v: %w: %s", ip, syscall.EADDRNOTAVAIL, describe(d.adapters))
		}
	}
	m, err := d.memory(index)
	if err == nil {
		p := newPort(host, d.cfg, m)
		if err = p.open(); err == nil {
			return p, nil
		}
		_ = p.Close() // The first error says more.
	}
	return nil, fmt.Errorf("%s: %w", d.adapters[index].Name, err)
}

// A domainRegion is a registration that the device's Close ends, if its own has not.
type domainRegion struct {
	engine.Registration
	device *device
}

// Register implements [engine.Registrar].
func (d *device) Register(buf []byte, access fabric.Access) (engine.Registration, error) {
	d.closing.RLock()
	defer d.closing.RUnlock()
	if d.closed {
		return nil, fabric.ErrClosed
	}
	m, err := d.memory(d.chosen.index)
	if err != nil {
		return nil, err
	}
	inner, err := m.region(buf, access, m.scope, nil)
	if inner == nil {
		return nil, err
	}
	r := &domainRegion{inner, d}
	d.regions.Store(r, nil)
	return r, nil
}

func (r *domainRegion) Close() error {
	r.device.closing.RLock()
	defer r.device.closing.RUnlock()
	if _, open := r.device.regions.LoadAndDelete(r); !open {
		return nil
	}
	return r.Registration.Close()
}

func (d *device) Close() (err error) {
	d.closing.Lock()
	defer d.closing.Unlock()
	d.closed = true
	for r := range d.regions.Range {
		err = errors.Join(err, r.(*domainRegion).Registration.Close())
	}
	d.regions.Clear()
	for _, m := range d.memories {
		if m != nil {
			err = errors.Join(err, m.close())
		}
	}
	d.chosen.release()
	return errors.Join(err, d.monitor.Close())
}
