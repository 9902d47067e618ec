package engine

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// A simNet is a medium in memory, on which nothing happens until a scheduler says
// so. It gives the least that the transport contract allows, and panics with a
// simFailure when the engine breaks its side of that contract.
type simNet struct {
	rng     *rand.Rand
	now     time.Duration
	traits  Traits
	pipe    int            // bytes that a link holds in each direction
	direct  bool           // links offer and move, and ports register
	decoy   bool           // an ephemeral name's first address refuses
	jitter  bool           // a Send may stall its link
	halted  bool           // no transfer ends
	framer  bool           // links build small frames in place, and hand some over whole
	threads int            // that each host has
	seen    map[string]int // what has been reached, and how often
	ports   map[string]*simPort
	wires   []*simWire
	drained []*simWire // those whose Shutdown has said yes
	serial  uint64
	events  uint64 // counts all that happens, to tell when nothing does
}

type simFailure string

func must(ok bool, format string, args ...any) { // any: as in fmt
	if !ok {
		panic(simFailure(fmt.Sprintf(format, args...)))
	}
}

func check(err error) { must(err == nil, "unexpected error: %v", err) }

func newSimNet(seed uint64) *simNet {
	return &simNet{rng: rand.New(rand.NewPCG(seed, 1)), now: time.Second, pipe: 1 << 16, ports: map[string]*simPort{}, seen: map[string]int{}}
}

func (n *simNet) oneIn(k int) bool { return n.rng.IntN(k) == 0 }

func pick[T any](n *simNet, from ...T) T { return from[n.rng.IntN(len(from))] }

// some returns from 1 to limit, and often the limit.
func (n *simNet) some(limit int) int {
	if n.oneIn(2) {
		return limit
	}
	return 1 + n.rng.IntN(pick(n, limit, min(limit, 40)))
}

func (n *simNet) random(b []byte) {
	for i := range b {
		b[i] = byte(n.rng.Uint32())
	}
}

func (n *simNet) Name() string                              { return "sim" }
func (n *simNet) Probe(fabric.DomainConfig) (Traits, error) { return n.traits, nil }
func (n *simNet) Open(fabric.DomainConfig) (Device, error)  { return n, nil }
func (n *simNet) Close() error                              { return nil }

type simPort struct {
	net      *simNet
	host     *Host
	addr     string
	wires    []*simWire
	regions  map[uint64]simRegistration
	inUpcall bool
	pause    func() // if set, Poll calls it, and a wait in the test's own goroutine never sleeps
}

func (n *simNet) OpenPort(h *Host) (Port, error) {
	n.serial++
	p := &simPort{net: n, host: h, addr: fmt.Sprint("port", n.serial), regions: map[uint64]simRegistration{}}
	if h.Listen.IsValid() {
		p.addr = h.Listen.String()
	}
	n.ports[p.addr] = p
	if n.direct {
		return directPort{p}, nil
	}
	return p, nil
}

func (p *simPort) plain() *simPort { return p }

func (p *simPort) Addresses() []fabric.Address {
	if p.net.decoy && !p.host.Listen.IsValid() {
		return []fabric.Address{{Addr: "nowhere"}, {Addr: p.addr}}
	}
	return []fabric.Address{{Addr: p.addr}}
}

func (p *simPort) Dial(t Target, c *Conn) (Link, error) {
	must(!p.inUpcall, "Dial inside an upcall")
	w := p.net.newWire(p)
	w.conn, w.target = c, t.Addr
	return w.link(), nil
}

func (p *simPort) Poll(bool) bool {
	if p.pause != nil {
		p.pause()
	}
	before := p.net.events
	p.inUpcall = true
	for i, first := 0, p.net.rng.IntN(8); i < len(p.wires); i++ {
		w := p.wires[(first+i)%len(p.wires)]
		w.watched, w.watchedRoom, w.watchedMoves = false, false, false
		if w.hasWork() {
			p.net.events++
			w.poll()
		}
	}
	p.inUpcall = false
	return p.net.events != before || p.pause != nil
}

func (p *simPort) Arm() bool {
	for _, w := range p.wires {
		w.watched, w.watchedRoom, w.watchedMoves = true, w.blocked, len(w.moves) > 0
	}
	return !slices.ContainsFunc(p.wires, (*simWire).hasWork)
}

// ringing reports whether there is work of a kind that the last Arm knew to watch for.
func (p *simPort) ringing() bool {
	return slices.ContainsFunc(p.wires, func(w *simWire) bool {
		return w.conn == nil || w.watched && w.hasInput() || w.watchedRoom && w.writable() || w.watchedMoves && w.ripe > 0
	})
}

func (p *simPort) Close() error {
	for _, w := range p.wires {
		must(w.conn == nil, "the port was closed before its link")
		w.cut()
		w.closed = true
	}
	p.wires = nil
	if p.net.ports[p.addr] == p {
		delete(p.net.ports, p.addr)
	}
	return nil
}
