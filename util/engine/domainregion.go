package engine

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/memory"
)

// A domainRegion is memory that peers may reach through any endpoint of a domain.
type domainRegion struct {
	fabric.UnsupportedRegion
	dom    *domain
	device Registration
	mem    memory.Region[regionInfo]
	handle fabric.Handle
}

func (d *domain) Register(buf []byte, cfg fabric.RegionConfig) (fabric.Region, error) {
	err := checkRights(buf, cfg.Access, false)
	switch c, ok := cfg.Counter.(*domainCounter); {
	case d.loops.Load().closed:
		err = fabric.ErrClosed
	case err != nil || cfg.Counter == nil:
	case !ok || c.dom != d:
		err = invalid("the Counter of a domain's region must be that domain's")
	default:
		err = c.serve(nil)
	}
	if err != nil {
		return nil, failure("register", err)
	}
	r := &domainRegion{dom: d, device: d.tellDevice(buf, cfg.Access)}
	r.mem.Buf, r.mem.Scope = buf, memory.Everywhere
	if handle := d.publish(&r.mem, cfg, r.device); cfg.Access != 0 {
		r.handle = handle
	}
	return r, nil
}

// tellDevice registers a buffer with the first device that can. Frames serve it otherwise.
func (d *domain) tellDevice(buf []byte, access fabric.Access) Registration {
	for _, m := range d.media {
		if r, ok := m.device.(Registrar); ok && m.err == nil && len(buf) > 0 && access != fabric.RemoteAtomic {
			device, err := r.Register(buf, access&^fabric.RemoteAtomic)
			if err == nil {
				return device
			}
			d.cfg.Logger.Info("region is not registered with the device", "transport", m.name, "error", err)
		}
	}
	return nil
}

func (r *domainRegion) Handle() fabric.Handle { return r.handle }

func (r *domainRegion) Close() error {
	if !r.dom.regions.Remove(&r.mem) || r.dom.loops.Load().closed {
		return failure("close region", fabric.ErrClosed)
	}
	if r.mem.Pinned() {
		for _, ep := range r.dom.openEndpoints() {
			ep.loop.Lock()
			ep.cutOff(&r.mem)
			ep.loop.Unlock()
		}
	}
	if err := deregister(r.device); err != nil {
		return failure("close region", err)
	}
	return nil
}
