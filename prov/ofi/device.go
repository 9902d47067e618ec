//go:build ofi && cgo

package ofi

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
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

// regionBit is in the ID of each region, and of no offer.
const regionBit = 1 << 63

// A region is memory that peers may ask for. libfabric learns of it only then.
type region struct {
	device *device
	port   *port // nil for all of the domain's
	id     uint64
	buf    []byte
	rights wire.Flags
}

// Register implements [engine.Registrar].
func (d *device) Register(buf []byte, access fabric.Access) (engine.Registration, error) {
	return d.addRegion(buf, access, nil), nil
}

// Register implements [engine.Registrar].
func (p *port) Register(buf []byte, access fabric.Access) (engine.Registration, error) {
	if access == 0 {
		return p.hold(buf)
	}
	return p.device.addRegion(buf, access, p), nil
}

func (d *device) addRegion(buf []byte, access fabric.Access, p *port) engine.Registration {
	r := &region{device: d, port: p, id: rand.Uint64() | regionBit, buf: buf}
	if access&fabric.RemoteRead != 0 {
		r.rights |= wire.Read
	}
	if access&fabric.RemoteWrite != 0 {
		r.rights |= wire.Write
	}
	if r.rights == 0 || d.oneHost {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.regions[r.id] = r
	return r
}

func (r *region) Key() []byte { return wire.AppendKey(nil, r.id) }

func (r *region) Close() (err error) {
	d := r.device
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.regions, r.id)
	for p := range d.ports {
		err = errors.Join(err, p.window.withdraw(r.id))
	}
	return err
}
