package engine

import "github.com/weft-fabric/weft/fabric"

// A localRegion only holds a buffer's place in a device's cache. Callers make and
// close one around each use of a buffer, so it costs little more than that look-up.
// Holds are pooled. Regions are not, so a second Close cannot free another's hold.
type localRegion struct {
	fabric.UnsupportedRegion
	hold *hold
}

type hold struct {
	ep     *endpoint
	region *localRegion // nil if it is free
	device Registration
	next   *hold // that is free
}

// localRegions are those of one endpoint.
type localRegions struct {
	holds []*hold
	free  *hold
	fresh []localRegion
}

const localRegionBatch = 256

func (ep *endpoint) registerLocal(buf []byte, c fabric.Counter) (*localRegion, error) {
	if ep.closing {
		return nil, fabric.ErrClosed
	}
	if c != nil {
		if err := ep.checkCounter(c); err != nil {
			return nil, err
		}
	}
	device, err := ep.tellDevice(buf, 0)
	if err != nil {
		return nil, err
	}
	all := &ep.local
	if len(all.fresh) == 0 {
		all.fresh = make([]localRegion, localRegionBatch)
	}
	if all.free == nil {
		all.free = &hold{ep: ep}
		all.holds = append(all.holds, all.free)
	}
	r, h := &all.fresh[0], all.free
	all.fresh, all.free = all.fresh[1:], h.next
	ep.stats.Regions++
	r.hold, h.region, h.device = h, r, device
	return r, nil
}

func (r *localRegion) Close() error {
	h, err := r.hold, fabric.ErrClosed
	loop := h.ep.loop
	loop.Lock()
	if h.region == r {
		err = h.end()
	}
	loop.Unlock()
	if err != nil {
		return failure("close region", err)
	}
	return nil
}

func (h *hold) end() error {
	all, device := &h.ep.local, h.device
	h.region, h.device, h.next, all.free = nil, nil, all.free, h
	h.ep.stats.Regions--
	return deregister(device)
}
