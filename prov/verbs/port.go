//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/monitor"
	"github.com/weft-fabric/weft/util/mrcache"
)

const (
	maxChunk     = 4096 // the largest MTU
	maxInline    = 128
	maxSends     = ibv.Batch
	maxLaneDepth = 128
	maxReceives  = 16384
	maxReads     = 16
	// defaultTransfer keeps completions coming during a long transfer, which is
	// how a slow peer is told from a silent one.
	defaultTransfer = 1 << 20
)

// sizes are what the endpoint asks for, cut to what the device has.
type sizes struct {
	chunk, transfer           int // bytes
	receives, sends, accesses int // requests
}

func sizesFor(a *ibv.Device, endpoint fabric.EndpointConfig, cfg Config) sizes {
	fit := func(limits ...int) int { return max(min(a.MaxCQ/2, slices.Min(limits)), 1) }
	s := sizes{
		chunk:    min(max(endpoint.Window/4, wire.MinBuffer), maxChunk) &^ (wire.MinBuffer - 1),
		transfer: cmp.Or(cfg.MaxTransfer, defaultTransfer),
		receives: fit(cmp.Or(cfg.ReceiveBuffers, max(endpoint.Depth, maxSends)), maxReceives, a.MaxReceives),
		sends:    fit(endpoint.Depth, maxSends, a.MaxSends),
		accesses: fit(endpoint.Depth, maxLaneDepth, a.MaxSends),
	}
	for _, p := range a.Ports {
		if p.MaxTransfer > 0 {
			s.transfer = min(s.transfer, p.MaxTransfer)
		}
	}
	return s
}

// A port is one endpoint on one adapter. The engine's lock guards all but memory.
type port struct {
	host    *engine.Host
	cfg     Config
	adapter *adapter
	sizes   sizes
	memory  *memory
	bounce  bounceBuffers
	broken  error // the device has failed
	copied  bool  // a buffer could not be registered

	pool   *cqpool.Pool[*queue]
	queues []*queue
	lease  *cqpool.Lease[*queue] // for the receives
	srq    ibv.SRQ
	inbox  chunk    // the receive buffers, end to end
	spent  []uint32 // those that wait to be posted again

	stage  chunk     // for inline sends, which the post copies
	sink   chunk     // where reads of peers' beacons land
	beacon wire.Span // a byte that admitted peers can always read

	manager   *ibv.Manager
	listeners []ibv.ID
	addresses []fabric.Address
	localOnly bool
	handlers  map[ibv.ID]func(ibv.CMEvent)
	halfOpen  int // links that are accepted, and not yet established

	links  map[*link]struct{} // from their making to their burial
	byQP   map[uint32]*link   // the queue pairs that have completions
	serial uint32
	dirty  []*link // those with work for the end of a poll
	ticker *engine.Timer

	polling   bool
	idlePolls uint
	pace      pace
	held      int // completions that Arm has taken, for the next Poll
	taken     [32]ibv.Completion
	// Two batches, since an upcall may send while accesses are being gathered.
	sendBatch, accessBatch [ibv.Batch]ibv.Request
	spareMoves             *move

	counts struct{ sends, inline, pulls, reads, writes, atomics, requests, declined, revocations, repairs, probes, notifications uint64 }
}

func newPort(host *engine.Host, cfg Config, a *adapter) *port {
	p := &port{
		host: host, cfg: cfg, adapter: a, sizes: sizesFor(&a.Device, host.Endpoint, cfg),
		handlers: map[ibv.ID]func(ibv.CMEvent){}, links: map[*link]struct{}{}, byQP: map[uint32]*link{},
	}
	p.pace.software = isSoftware(a.Name)
	p.ticker = host.NewTimer(p.tick)
	return p
}

// open leaves what it has made for Close, also after an error.
func (p *port) open(watch monitor.Monitor) (err error) {
	if p.memory, err = openMemory(p.adapter.Name, p.host, watch); err != nil {
		return err
	}
	p.bounce = bounceBuffers{memory: p.memory, size: p.sizes.chunk}
	if err := p.openBuffers(); err != nil {
		return err
	}
	if err := p.openReceives(); err != nil {
		return explainShortage(err)
	}
	if p.manager, err = ibv.OpenManager(); err != nil {
		return err
	}
	if err := p.listen(netip.AddrPortFrom(p.host.Listen.Addr().Unmap(), p.host.Listen.Port())); err != nil {
		return err
	}
	return errors.Join(
		p.host.Watch(p.memory.ctx.CompletionFD(), unix.EPOLLIN, p.watcher(p.readNotifications)),
		p.host.Watch(p.memory.ctx.EventFD(), unix.EPOLLIN, p.watcher(p.readDeviceEvents)),
		p.host.Watch(p.manager.FD(), unix.EPOLLIN, p.watcher(p.readManager)))
}

func (p *port) openBuffers() error {
	const line = 64
	inbox, stage := p.sizes.receives*p.sizes.chunk, p.sizes.sends*maxInline
	all, err := p.bounce.allocate(inbox + stage + 2*line)
	if err != nil {
		return err
	}
	p.inbox, p.stage, p.sink = all.part(0, inbox), all.part(inbox, stage), all.part(inbox+stage, 1)
	beacon := all.part(inbox+stage+line, 1).buf
	mr, err := p.bounce.register(beacon, mrcache.RemoteRead)
	if err != nil {
		return err
	}
	p.beacon = wire.Span{Addr: mr.Addr(beacon), RKey: mr.RKey}
	return p.bounce.grow()
}

func (p *port) openReceives() (err error) {
	// Each endpoint has a pool of its own, since a CQ is polled under one lock.
	p.pool, err = cqpool.New(cqpool.Config[*queue]{
		Device: p.adapter.Name, Vectors: p.adapter.Vectors, MaxEntries: p.adapter.MaxCQ,
		Create: p.createQueue, Destroy: p.destroyQueue, Batch: 1,
	})
	if err != nil {
		return err
	}
	if p.lease, err = p.pool.Get(p.request(p.sizes.receives)); err != nil {
		return err
	}
	if p.srq, err = p.memory.ctx.CreateSRQ(p.sizes.receives); err != nil {
		return err
	}
	for i := range p.sizes.receives {
		p.spent = append(p.spent, uint32(i))
	}
	return p.repost()
}

// request asks for room in a CQ. Links stay on their endpoint's vector: one CPU
// serves an endpoint, and each further CQ slows its polls.
func (p *port) request(entries int) cqpool.Request {
	if p.lease != nil && !p.cfg.OwnCQ {
		return cqpool.Request{Entries: entries, Policy: cqpool.Fixed, Vector: p.lease.Vector()}
	}
	return cqpool.Request{Entries: entries, Exclusive: p.cfg.OwnCQ, Policy: p.cfg.VectorPolicy, Vector: p.cfg.Vector, CPU: p.cfg.CPU}
}

func (p *port) Addresses() []fabric.Address { return slices.Clone(p.addresses) }

func (p *port) Close() (err error) {
	if p.memory == nil {
		return nil
	}
	p.ticker.Stop()
	for l := range p.links {
		l.Close() // The engine has never heard of those that are half open.
		l.bury()
	}
	if p.manager != nil {
		p.host.Unwatch(p.manager.FD())
		p.closeListeners()
		p.manager.Close()
	}
	p.host.Unwatch(p.memory.ctx.CompletionFD())
	p.host.Unwatch(p.memory.ctx.EventFD())
	if p.srq != (ibv.SRQ{}) {
		err = p.srq.Destroy()
	}
	if p.lease != nil {
		err = errors.Join(err, p.pool.Put(p.lease))
	}
	if p.pool != nil {
		err = errors.Join(err, p.pool.Close())
	}
	return errors.Join(err, p.bounce.close(), p.memory.close())
}

// note logs a failure to free something, which leaves nothing else to do.
func (p *port) note(err error) {
	if err != nil {
		p.host.Log.Error("cannot free a device resource", "error", err)
	}
}

// Report implements [engine.Reporter].
func (p *port) Report(add func(name string, value uint64)) {
	c, cache, pool := &p.counts, p.memory.cache.Stats(), p.pool.Stats()
	for name, value := range map[string]uint64{
		"sends": c.sends, "inline_sends": c.inline, "pulls": c.pulls, "reads": c.reads, "writes": c.writes, "atomics": c.atomics,
		"rdma_requests": c.requests, "declined": c.declined, "revocations": c.revocations, "repairs": c.repairs, "probes": c.probes, "notifications": c.notifications,
		"send_buffers": uint64(p.bounce.total), "send_buffers_in_use": uint64(p.bounce.total - len(p.bounce.free)), "cqs": uint64(pool.Total.CQs),

		"cache.searches": cache.Searches, "cache.hits": cache.Hits, "cache.registrations": cache.Registrations,
		"cache.merges": cache.Merges, "cache.evictions": cache.Evictions, "cache.invalidations": cache.Invalidations,
		"cache.unwatched": cache.Unwatched, "cache.deregister_errors": cache.DeregisterErrors,
		"cache.entries": uint64(cache.Entries), "cache.idle": uint64(cache.Idle), "cache.bytes": uint64(cache.PinnedBytes),
	} {
		add(name, value)
	}
	for vector, own := range pool.Vectors {
		if all := pool.Device[vector]; all.CQs > 0 {
			add(fmt.Sprintf("vector.%d.cqs", vector), uint64(own.CQs))
			add(fmt.Sprintf("vector.%d.leases", vector), uint64(own.Leases))
			add(fmt.Sprintf("vector.%d.process_leases", vector), uint64(all.Leases))
		}
	}
}
