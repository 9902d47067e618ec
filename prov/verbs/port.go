//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/engine"
)

// A port is one endpoint on one adapter. The engine's lock guards all but memory.
type port struct {
	host    *engine.Host
	cfg     Config
	adapter *adapter
	sizes   sizes
	memory  *memory
	scope   uint32 // in the keys of the endpoint's regions
	broken  error  // the device has failed

	// Small chunks serve both ways. Each link may count on a few, so they have no limit.
	small, outgoing, incoming card.Pool
	smallOut                  int                                            // the small chunks that sends have
	stage                     [maxSends*maxInline/smallChunk + 1]*card.Chunk // for inline sends, which the post copies
	sharing                   sharing
	copied                    copied
	toldOfCopy, toldOfLane    bool
	spareHold                 *card.Hold[ibv.MR]

	channel *ibv.Channel
	events  int // the port's own copy of the device's descriptor, or -1
	watched []int
	pool    *cqpool.Pool[*queue]
	queues  []*queue
	lease   *cqpool.Lease[*queue] // settles the endpoint's vector

	manager   *ibv.Manager
	listeners []ibv.ID
	addresses []fabric.Address
	localOnly bool
	handlers  map[ibv.ID]func(ibv.CMEvent)
	halfOpen  int // links that are accepted, and not yet established

	links   map[*link]struct{} // from their making to their burial
	byQP    map[uint32]*link
	lanes   int // the links that have a lane or a target
	leaving int // links
	serial  uint32
	dirty   []*link // those with work for the end of a poll
	ticker  *engine.Timer

	polling bool
	pace    card.Pace
	held    int // completions that Arm has taken, for the next Poll
	taken   [32]ibv.Completion
	// Two batches, since an upcall may send while accesses are being gathered.
	sendBatch    [maxSends]ibv.Request
	accessBatch  [ibv.Batch]ibv.Request
	receiveBatch [maxCredits]ibv.Receive
	spareMoves   *move

	counts counts
}

type counts struct {
	sends, inline, signals, stalls, recalls                       uint64
	pulls, reads, writes, atomics, requests, fenced, windows      uint64
	declined, copies, revocations, repairs, probes, notifications uint64
}

func newPort(host *engine.Host, cfg Config, m *memory) *port {
	p := &port{
		host: host, cfg: cfg, adapter: m.adapter, memory: m, scope: rand.Uint32(), events: -1,
		sizes:    sizesFor(&m.adapter.Device, host.Endpoint, cfg, card.LockLimit()),
		handlers: map[ibv.ID]func(ibv.CMEvent){}, links: map[*link]struct{}{}, byQP: map[uint32]*link{},
	}
	p.small = card.Pool{Register: m.own(0), Size: smallChunk, Limit: math.MaxInt}
	p.outgoing = card.Pool{Register: m.own(0), Size: p.sizes.chunk, Limit: p.sizes.sendBuffers}
	p.incoming = card.Pool{Register: m.own(0), Size: p.sizes.chunk, Limit: p.sizes.receiveBuffers}
	p.pace.Software = card.IsSoftware(p.adapter.Name)
	p.ticker, p.sharing.timer = host.NewTimer(p.tick), host.NewTimer(p.recallIdle)
	return p
}

// open leaves what it has made for Close, also after an error.
func (p *port) open() (err error) {
	if err := p.memory.health.join(p.host); err != nil {
		return err
	}
	for i := range p.stage {
		if p.stage[i] = p.small.Get(); p.stage[i] == nil {
			return p.small.Shortage
		}
	}
	if err := p.openQueues(); err != nil {
		return err
	}
	if p.manager, err = ibv.OpenManager(); err != nil {
		return err
	}
	if err := p.listen(); err != nil {
		return err
	}
	// Endpoints may share a poller, which has one watcher for each descriptor.
	if p.events, err = unix.FcntlInt(uintptr(p.memory.ctx.EventFD()), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return fmt.Errorf("copy the descriptor of the device's events: %w", err)
	}
	return errors.Join(p.watch(p.channel.FD(), p.readNotifications), p.watch(p.events, p.readDeviceEvents), p.watch(p.manager.FD(), p.readManager))
}

func (p *port) openQueues() (err error) {
	if p.channel, err = p.memory.ctx.OpenChannel(); err != nil {
		return err
	}
	// Each endpoint has a pool of its own, since a CQ is polled under one lock.
	p.pool, err = cqpool.New(cqpool.Config[*queue]{
		Device: p.adapter.Name, Vectors: p.adapter.Vectors, MaxEntries: p.adapter.MaxCQ,
		Create: p.createQueue, Destroy: p.destroyQueue, Batch: 1, CQEntries: firstCQ, Growth: p.cqGrowth(),
	})
	if err == nil {
		p.lease, err = p.pool.Get(p.request(1))
	}
	return err
}

// cqGrowth is less where a large CQ would take too much of the locked memory.
func (p *port) cqGrowth() int {
	if card.LockLimit() < 32<<20 {
		return cqGrowth / 2
	}
	return cqGrowth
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
	p.memory.health.leave(p.host)
	p.awaitFarewells()
	for l := range p.links {
		l.Close() // The engine has never heard of those that are half open.
		l.free()
		l.bury()
	}
	p.ticker.Stop()
	p.sharing.timer.Stop()
	for _, fd := range p.watched {
		p.host.Unwatch(fd)
	}
	if p.events >= 0 {
		err = unix.Close(p.events)
	}
	if p.manager != nil {
		p.closeListeners()
		p.manager.Close()
	}
	if p.lease != nil {
		err = errors.Join(err, p.pool.Put(p.lease))
	}
	if p.pool != nil {
		err = errors.Join(err, p.pool.Close())
	}
	if p.channel != nil {
		err = errors.Join(err, p.channel.Close())
	}
	return errors.Join(err, p.small.Close(), p.outgoing.Close(), p.incoming.Close())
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
		"sends": c.sends, "inline_sends": c.inline, "signalled_sends": c.signals, "credit_stalls": c.stalls, "recalls": c.recalls,
		"pulls": c.pulls, "reads": c.reads, "writes": c.writes, "atomics": c.atomics,
		"rdma_requests": c.requests, "fenced_requests": c.fenced, "windows": c.windows, "declined": c.declined, "copies": c.copies,
		"revocations": c.revocations, "repairs": c.repairs, "probes": c.probes, "notifications": c.notifications,
		"send_buffers": uint64(p.outgoing.Total), "send_buffers_in_use": uint64(p.outgoing.InUse() + p.smallOut),
		"receive_buffers": uint64(p.incoming.InUse()), "queue_pairs": uint64(len(p.byQP)), "cqs": uint64(pool.Total.CQs),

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
