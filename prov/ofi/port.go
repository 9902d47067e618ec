//go:build ofi && cgo

package ofi

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/mrcache"
)

// A port is one endpoint on one device. The engine's lock guards all but its window.
type port struct {
	*engine.Loan // of TCP, for the lifelines
	device       *device
	host         *engine.Host
	domain       *fi.Domain
	ep           *fi.Endpoint // for all of this side's requests
	window       window       // for the peers'
	onDevice     bool
	packet       int   // the size of the largest packet
	broken       error // the queue cannot be read

	cache                    *mrcache.Cache[fi.Registration]
	small, packets, parts    card.Pool
	spareHold                *card.Hold[fi.Registration]
	slabs                    []entry
	toldOfCopy, toldOfStrays bool

	ops        []*op // by the IDs of their contexts
	spareOps   []*op
	spareMoves *move
	receives   int          // made so far, whether posted or not
	reposts    []fi.Request // those of them that libfabric does not have
	flying     int          // requests, but for receives
	strays     int          // reads and writes under way that nobody waits for
	lastOffer  uint64

	peers   map[string]*peer
	links   map[uint64]*link // by their tokens
	recent  *link            // that the last packet was for
	unheard int              // links that have had no packet yet
	dirty   []*link          // those with work for the end of a poll
	refused []*link          // those with requests that libfabric would not take

	used    bool // it has had a link; until then it is never polled
	polling bool
	pace    card.Pace
	sleep   sleep
	held    int // completions that Arm has taken, for the next Poll
	taken   [fi.Batch]fi.Completion
	batch   [fi.Batch]fi.Request
	pieces  [1][]byte            // for a lifeline
	scratch [wire.MinPacket]byte // for controls and notes

	counts counts
}

type counts struct {
	sends, acks, posts, polls, again, repeats, carried, bells, early uint64
	pulls, reads, writes, direct, declined                           uint64
}

const (
	// baseReceives are posted, and one more for each link, whose peer may pause in the middle of a packet.
	baseReceives = 32
	// maxAddresses bounds those in a name, where sockets may list them too.
	maxAddresses = 8
)

func newPort(d *device, host *engine.Host) *port {
	p := &port{device: d, host: host, peers: map[string]*peer{}, links: map[uint64]*link{}}
	p.window.port, p.window.exposed = p, map[uint64]*exposure{}
	p.pace.Software = card.IsSoftware(d.offer.Device)
	p.sleep.timer, p.sleep.watcher = host.NewTimer(func() { p.Poll(true) }), p.woken
	return p
}

// open leaves what it has made for Close, also after an error.
func (p *port) open() (err error) {
	d := p.device
	if p.Loan, err = p.host.Borrow(sockets.Transport(), byte(wire.Greeting), p.accept); err != nil {
		return err
	}
	if p.domain, err = fi.Open(d.offer, d.mimic); err != nil {
		return err
	}
	if p.ep, err = p.domain.OpenEndpoint(); err != nil {
		return err
	}
	p.onDevice = d.onDevice && (d.offer.Core() != "efa" || !p.ep.EmulatesRMA())
	if p.packet = min(d.packet, p.domain.MaxLength); p.packet < wire.MinPacket {
		return fmt.Errorf("its messages have at most %d bytes; want %d", p.packet, wire.MinPacket)
	}
	cfg := mrcache.Config[fi.Registration]{Register: p.register, Deregister: fi.Registration.Close, Monitor: d.monitor}
	if p.cache, err = card.NewCache(p.host.Domain, cfg); err != nil {
		return err
	}
	p.small = card.Pool{Register: p.own, Size: wire.MinPacket, Limit: math.MaxInt}
	p.packets = card.Pool{Register: p.own, Size: p.packet, Limit: math.MaxInt}
	p.parts = card.Pool{Register: p.own, Size: min(stagedPart, p.domain.MaxLength), Limit: math.MaxInt}
	if p.small.Get().Release(); p.small.Shortage != nil {
		return p.small.Shortage
	}
	if p.addReceives(); p.receives == 0 {
		return p.packets.Shortage
	}
	return nil
}

func (p *port) addReceives() {
	for p.receives < min(baseReceives+len(p.links), p.domain.Receives) {
		c := p.packets.Get()
		if c == nil {
			return
		}
		p.receives++
		p.reposts = append(p.reposts, p.newOp(fi.Receive, nil, c, len(c.Buf)).request)
	}
}

func (p *port) Addresses() (own []fabric.Address) {
	for i, a := range p.Loan.Addresses() {
		if a.Local = a.Local || p.device.oneHost; i < maxAddresses || a.Local {
			own = append(own, a)
		}
	}
	return own
}

func (p *port) Close() error {
	d := p.device
	d.mu.Lock() // so that no region's Close returns while this window still exposes it
	errs := []error{p.window.close()}
	delete(d.ports, p)
	d.mu.Unlock()
	p.sleep.timer.Stop()
	p.stopWatching()
	p.sleep.dropWindow()
	if p.Loan != nil {
		errs = append(errs, p.Loan.Close())
	}
	if p.ep != nil {
		errs = append(errs, p.closeEndpoint())
	}
	if p.domain != nil {
		errs = append(errs, p.domain.Close())
	}
	return errors.Join(slices.Concat(errs, []error{p.small.Close(), p.packets.Close(), p.parts.Close()})...)
}

// note logs a failure to free something, which leaves nothing else to do.
func (p *port) note(err error) {
	if err != nil {
		p.host.Log.Error("cannot free a resource of libfabric", "error", err)
	}
}

// A peer is an entry of the address vector: another port's endpoint, or its window.
type peer struct {
	name    string
	address fi.Address
	users   int  // links and requests
	proven  bool // a request to it has succeeded, so libfabric has a way there
}

func (p *port) insert(name string) (*peer, error) {
	if p.peers[name] == nil {
		address, err := p.ep.Insert(name)
		if err != nil {
			return nil, err
		}
		p.peers[name] = &peer{name: name, address: address}
	}
	p.peers[name].users++
	return p.peers[name], nil
}

func (p *port) forget(gone *peer) {
	if gone == nil {
		return
	}
	if gone.users--; gone.users == 0 {
		delete(p.peers, gone.name)
		p.note(p.ep.Remove(gone.address))
	}
}

// Report implements [engine.Reporter].
func (p *port) Report(add func(name string, value uint64)) {
	c, cache := &p.counts, p.cache.Stats()
	for name, value := range map[string]uint64{
		"sends": c.sends, "acks": c.acks, "posts": c.posts, "polls": c.polls, "refused": c.again, "early": c.early,
		"repeats": c.repeats, "carried": c.carried, "bells": c.bells, "naps": p.sleep.naps,
		"pulls": c.pulls, "reads": c.reads, "writes": c.writes, "direct": c.direct, "declined": c.declined, "cuts": p.window.cuts.Load(),
		"buffer_bytes": uint64(p.small.Total*p.small.Size + p.packets.Total*p.packets.Size + p.parts.Total*p.parts.Size),
		"cache.hits":   cache.Hits, "cache.registrations": cache.Registrations, "cache.bytes": uint64(cache.PinnedBytes),
	} {
		add(name, value)
	}
}
