//go:build ofi && cgo

package ofi

import (
	"errors"
	"math/rand/v2"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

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
