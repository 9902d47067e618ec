package engine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/memory"
)

const allRights = fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteAtomic | fabric.RemoteDeviceAtomic

// regionInfo is what serving an access needs to know of its region.
type regionInfo struct {
	counter counter
	context uint64
}

// A region is memory that peers may reach through one endpoint.
type region struct {
	fabric.UnsupportedRegion
	ep         *endpoint
	mem        memory.Region[regionInfo]
	device     Registration
	handle     fabric.Handle
	inEndpoint container.Node[region]
}

// publish puts memory in the domain's table, and returns the handle for it. The
// counter has been checked.
func (d *domain) publish(mem *memory.Region[regionInfo], cfg fabric.RegionConfig, device Registration) fabric.Handle {
	mem.Access, mem.Info.context = cfg.Access, cfg.Context
	if cfg.Counter != nil {
		mem.Info.counter = cfg.Counter.(counter)
	}
	d.regions.Add(mem, d.world.random)
	parts := fabric.HandleParts{Key: mem.Key(), Len: uint64(len(mem.Buf)), Access: cfg.Access, Counted: cfg.Counter != nil}
	if device != nil {
		parts.Device = string(device.Key())
	}
	return parts.Handle()
}

// checkRights checks those of a region, which a device may or may not be able to serve.
func checkRights(buf []byte, access fabric.Access, deviceAtomics bool) error {
	onDevice := access&fabric.RemoteDeviceAtomic != 0
	switch {
	case access&^allRights != 0:
		return invalid("unknown rights %#x", uint8(access&^allRights))
	case onDevice && access&fabric.RemoteAtomic != 0:
		return invalid("RemoteAtomic and RemoteDeviceAtomic exclude each other")
	case onDevice && !deviceAtomics:
		return fmt.Errorf("%w: device atomics need a provider that has them, and a region of one endpoint; use RemoteAtomic", fabric.ErrNotSupported)
	case onDevice && len(buf) > 0 && !memory.Aligned(buf, deviceWord):
		return invalid("a region for device atomics must start at a multiple of %d", deviceWord)
	}
	return nil
}

func (ep *endpoint) Register(buf []byte, cfg fabric.RegionConfig) (r fabric.Region, err error) {
	if cfg.Access != 0 {
		r, err = ep.registerRemote(buf, cfg)
	} else {
		ep.loop.Lock()
		r, err = ep.registerLocal(buf, cfg.Counter)
		ep.loop.Unlock()
	}
	if err != nil {
		return nil, failure("register", err)
	}
	return r, nil
}

func (ep *endpoint) registerRemote(buf []byte, cfg fabric.RegionConfig) (*region, error) {
	ep.registering.RLock()
	defer ep.registering.RUnlock()
	if ep.portsClosed {
		return nil, fabric.ErrClosed
	}
	if err := checkRights(buf, cfg.Access, ep.registrar != nil && ep.registrar.traits.DeviceAtomics); err != nil {
		return nil, err
	}
	device, err := ep.tellDevice(buf, cfg.Access)
	if err != nil {
		return nil, err
	}
	r := &region{ep: ep, device: device}
	r.mem.Buf, r.mem.Scope, r.inEndpoint.Owner = buf, ep.scope, r
	if err := ep.addRegion(r, cfg); err != nil {
		return nil, errors.Join(err, deregister(device))
	}
	return r, nil
}

func (ep *endpoint) addRegion(r *region, cfg fabric.RegionConfig) error {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	if ep.closing {
		return fabric.ErrClosed
	}
	if err := ep.checkCounter(cfg.Counter); err != nil {
		return err
	}
	r.handle = ep.dom.publish(&r.mem, cfg, r.device)
	ep.regions.Push(&r.inEndpoint)
	ep.stats.Regions++
	return nil
}

// tellDevice registers a buffer, if there is a device with a part to play.
func (ep *endpoint) tellDevice(buf []byte, access fabric.Access) (Registration, error) {
	h := ep.registrar
	if h == nil || len(buf) == 0 || access == fabric.RemoteAtomic {
		return nil, nil
	}
	device, err := ep.registers.Register(buf, access&^fabric.RemoteAtomic)
	if err == nil {
		return device, nil
	}
	// Among several transports the device is only a speed-up, and frames do the rest.
	if len(ep.media) > 1 && access&fabric.RemoteDeviceAtomic == 0 {
		h.Log.Info("region is not registered with the device", "error", err)
		return nil, nil
	}
	return nil, err
}

func deregister(device Registration) error {
	if device == nil {
		return nil
	}
	return device.Close()
}

func (r *region) Handle() fabric.Handle { return r.handle }

func (r *region) Close() error {
	ep := r.ep
	ep.registering.RLock()
	defer ep.registering.RUnlock()
	ep.loop.Lock()
	wasOpen := r.revoke()
	ep.loop.Unlock()
	err := fabric.ErrClosed
	if wasOpen {
		err = deregister(r.device)
	}
	if err != nil {
		return failure("close region", err)
	}
	return nil
}

func (r *region) revoke() (wasOpen bool) {
	ep := r.ep
	if !ep.dom.regions.Remove(&r.mem) {
		return false
	}
	ep.regions.Remove(&r.inEndpoint)
	ep.stats.Regions--
	if r.mem.Pinned() {
		ep.cutOff(&r.mem)
	}
	return true
}

// revokeAll returns the endpoint's regions, which their device still knows.
func (ep *endpoint) revokeAll() []*region {
	regions := slices.Collect(ep.regions.All())
	for _, r := range regions {
		r.revoke()
	}
	return regions
}
