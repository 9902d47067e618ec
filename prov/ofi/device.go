//go:build ofi && cgo

package ofi

import (
	"errors"
	"fmt"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/monitor"
)

// A device is what the endpoints of a domain share. Each has its own domain of libfabric, so
// that endpoints on different queues need no common lock.
type device struct {
	settings
	habits
	offer   *fi.Offer
	monitor *monitor.Default

	mu      sync.Mutex // comes after the engine's lock, and before a window's
	regions map[uint64]*region
	ports   map[*port]struct{}
}

func open(s settings, domain fabric.DomainConfig) (engine.Device, error) {
	offers, err := survey(s, domain.Interface)
	if err != nil {
		return nil, err
	}
	d := &device{settings: s, habits: habitsOf(offers[0]), offer: offers[0], regions: map[uint64]*region{}, ports: map[*port]struct{}{}}
	var watch monitor.Config
	if !d.onDevice { // no caller's buffer is cached
		watch.Mode = monitor.HeapOnly
	}
	if d.monitor, err = monitor.Open(watch); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *device) OpenPort(host *engine.Host) (engine.Port, error) {
	p := newPort(d, host)
	if err := p.open(); err != nil {
		return nil, errors.Join(fmt.Errorf("%v: %w", d.offer, err), p.Close())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ports[p] = struct{}{}
	return p, nil
}

func (d *device) Close() error { return d.monitor.Close() }
