package coll

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/cause"
	"github.com/weft-fabric/weft/internal/request"
)

// Channels is how many channel numbers a group takes. The second carries
// revocations and farewells, which must not wait behind data.
const Channels = 2

// MaxMembers is the size of the largest group.
const MaxMembers = 1 << rootBits

// NewestRevision is the newest [Config.Revision] that this build knows.
const NewestRevision = 2

const defaultLinger = 5 * time.Second

// Config describes a group. All members give the same Members, Channel and ID.
type Config struct {
	// Members are the members' addresses in the order of their ranks, the
	// caller's own included. They must stay in the address vector.
	Members []fabric.Peer
	// Rank is the caller's index in Members.
	Rank int
	// Channel is the first of the group's [Channels] channel numbers, from 1 up.
	Channel int
	// ID tells the group from earlier ones on the same channels, whose messages
	// may still arrive. Change it whenever a channel number is used again, and
	// start nothing on the new group until all its members have closed the old.
	ID uint32

	// Events is where the Start functions queue their [fabric.OpCollective]
	// completions. The default is the endpoint, and so its CQ.
	Events fabric.Channel
	// OnRevoke, if set, is called once, when this member learns that the group
	// is revoked. It must not block or call the group.
	OnRevoke func(error)
	// OnLeave, if set, is called from a handler when a member says that it has
	// closed the group. Only the members that it has a link to, and the next rank,
	// are told. It must not block.
	OnLeave func(rank int)
	// Linger bounds the time that [Group.Close] waits for the previous rank. Default 5 s.
	Linger time.Duration
	// NoOffload keeps the provider from taking over the barrier, for all members.
	NoOffload bool
	// Offloader, if set, runs the collectives that it accepts, if it works on all members. Those
	// with counts are not offered. All give the same kind, and it needs Revision 2.
	Offloader fabric.Offloader
	// Revision is the newest revision of the collectives' protocol that all members know,
	// up to [NewestRevision]. All give the same. The default, 1, is that of the first
	// release. Under 2, small collectives send fewer messages.
	Revision int
	// Crowding is the number of members for each processor, where they outnumber the
	// processors. All give the same, and above 1 it needs Revision 2. The collectives then
	// take the least work in all, and not the fewest steps.
	Crowding int
	// Hosts has a number for each rank, which is equal for ranks of one host. Collectives then
	// send as few bytes between hosts as they can. All give the same, and it needs Revision 2.
	// Nil means that the hosts are unknown.
	Hosts []int
	// HostOrder lets sums and products of floating-point numbers combine within each host first.
	// That can save bytes between hosts. The order is still fixed, but depends on Hosts, and so
	// do the bits. A [Func] keeps the order of its operands: it first combines each run of
	// consecutive ranks on a host. All give the same.
	HostOrder bool
	// Name says what errors call a member. The default gives "rank 3". It must not block or
	// call the group.
	Name func(rank int) string
	// SingleGoroutine removes the group's locking. It needs a CQ with both
	// SingleGoroutine and ManualProgress.
	SingleGoroutine bool
}

// A Group is a set of endpoints that run collectives together. It is safe for
// use from many goroutines, but the members must still agree on an order.
type Group struct {
	ep       fabric.Endpoint
	data     fabric.Channel
	control  fabric.Channel
	events   fabric.Channel
	onRevoke func(error)
	onLeave  func(rank int)
	name     func(rank int) string
	linger   time.Duration
	rank     int
	id       uint32
	ranks    map[fabric.Peer]int
	wakes    fabric.Counter // see sleep

	mu      optionalMutex // guards all below
	members []member
	closed  bool // by Leave
	freed   bool // by Close

	// Collectives are numbered from 1 by their tickets, and end in that order.
	started, ended uint64     // the last ticket that did so
	failedFrom     uint64     // the first that ended in an error
	head, tail     *operation // in flight; only head is running
	spare          []*operation
	boxes          [][]byte // for AllreduceValue

	callerRuns bool           // head is run by its caller, and not by the handler
	round      fabric.Request // for head's posts
	posted     bool           // round has posts whose completions were not yet taken
	notifying  bool           // the handler will be told when they have ended
	scratch    []byte         // head's working space
	wrapped    [1][]byte      // the second piece of the message being posted

	sleeping  bool   // some goroutine may be waiting on wakes
	wakeCount uint64 // the value of wakes

	crowding   int
	hosts      *hosts
	brief      briefContext
	ledger     *ledger // nil if the group uses openings instead
	openings   openings
	revocation revocation
	departure  departure
	offload    offload  // the provider's barrier
	delegate   delegate // Config.Offloader
}

type member struct {
	peer fabric.Peer
	lost error // why its link went down; messages may be missing since then
	left bool  // it has said farewell
}

type optionalMutex struct {
	sync.Mutex
	off bool
}

func (m *optionalMutex) lock() {
	if !m.off {
		m.Lock()
	}
}

func (m *optionalMutex) unlock() {
	if !m.off {
		m.Unlock()
	}
}

// NewGroup makes the caller's part of a group. It sends nothing and does not block.
func NewGroup(ep fabric.Endpoint, cfg Config) (*Group, error) {
	g := &Group{
		ep: ep, events: cfg.Events, onRevoke: cfg.OnRevoke, rank: cfg.Rank, id: cfg.ID,
		onLeave: cfg.OnLeave, name: cfg.Name, linger: cmp.Or(cfg.Linger, defaultLinger),
		ranks: make(map[fabric.Peer]int, len(cfg.Members)),
	}
	if g.events == nil {
		g.events = ep
	}
	if g.name == nil {
		g.name = func(rank int) string { return fmt.Sprint("rank ", rank) }
	}
	g.mu.off, g.delegate.offloader = cfg.SingleGoroutine, cfg.Offloader
	g.offload.refuse, g.crowding = cfg.NoOffload, max(cfg.Crowding, 1)
	if cfg.Revision >= 2 && len(cfg.Members) > 1 {
		g.ledger = new(ledger)
	}
	g.failedFrom, g.revocation.from, g.departure.ticket = math.MaxUint64, math.MaxUint64, math.MaxUint64
	err := g.enrol(cfg)
	if err == nil {
		g.hosts = newHosts(&cfg)
		err = g.open(cfg.Channel)
	}
	if err != nil {
		return nil, &fabric.OpError{Op: "new group", Err: cause.Of(err)}
	}
	return g, nil
}

func (g *Group) enrol(cfg Config) error {
	switch n := len(cfg.Members); {
	case g.ep == nil:
		return invalid("the endpoint is nil")
	case n < 1 || n > MaxMembers:
		return invalid("%d members; want 1 to %d", n, MaxMembers)
	case cfg.Rank < 0 || cfg.Rank >= n:
		return invalid("rank %d; want 0 to %d", cfg.Rank, n-1)
	case cfg.Revision < 0 || cfg.Revision > NewestRevision:
		return invalid("Revision is %d; want 0 for the default, or up to %d", cfg.Revision, NewestRevision)
	case cfg.Crowding < 0 || cfg.Crowding > 1 && cfg.Revision < 2:
		return invalid("Crowding is %d; want 0 or 1, or more with Revision 2", cfg.Crowding)
	case cfg.Hosts != nil && len(cfg.Hosts) != n:
		return invalid("Hosts has %d numbers; want one for each of %d members, or nil", len(cfg.Hosts), n)
	case cfg.Hosts != nil && cfg.Revision < 2:
		return invalid("Hosts needs Revision 2")
	case cfg.Offloader != nil && cfg.Revision < 2:
		return invalid("Offloader needs Revision 2")
	case cfg.Linger < 0:
		return invalid("Linger is %v; want 0 for the default, or more", cfg.Linger)
	case cfg.Channel < 1:
		return invalid("channel %d; want 1 or more, since 0 holds the caller's own messages", cfg.Channel)
	}
	for rank, peer := range cfg.Members {
		if other, twice := g.ranks[peer]; twice {
			return invalid("%s and %s have the same address", g.name(other), g.name(rank))
		}
		info, err := g.ep.PeerInfo(peer)
		if err != nil {
			return fmt.Errorf("%s: %w", g.name(rank), err)
		}
		if info.Path == "self" && rank != cfg.Rank {
			return invalid("rank %d, but this endpoint is member %d", cfg.Rank, rank)
		}
		g.ranks[peer] = rank
		g.members = append(g.members, member{peer: peer})
	}
	return nil
}

func (g *Group) open(number int) (err error) {
	g.mu.lock() // a handler may run as soon as its channel is open
	defer g.mu.unlock()
	defer func() { g.closed = err != nil }()
	g.wakes, err = g.ep.OpenCounter()
	if err != nil {
		return err
	}
	g.control, err = request.OpenChannel(g.ep, fabric.ChannelConfig{Number: number + 1, Handler: g.handleControl, Expendable: true})
	if err != nil {
		return err
	}
	g.data, err = request.OpenChannel(g.ep, fabric.ChannelConfig{Number: number, Handler: g.handleData, ReportLoss: true})
	if err != nil {
		return errors.Join(err, g.control.Close())
	}
	g.round, err = g.data.NewRequest()
	if err == nil {
		err = g.listen()
	}
	if err != nil {
		return errors.Join(err, g.data.Close(), g.control.Close())
	}
	return nil
}

// Rank returns the caller's rank, from 0 to Size()-1.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of members.
func (g *Group) Size() int { return len(g.members) }

func (g *Group) next() int     { return (g.rank + 1) % g.Size() }
func (g *Group) previous() int { return (g.rank + g.Size() - 1) % g.Size() }

// peers returns the members' addresses, by rank.
func (g *Group) peers() (peers []fabric.Peer) {
	for _, m := range g.members {
		peers = append(peers, m.peer)
	}
	return peers
}

func invalid(format string, args ...any) error { // any: as in fmt
	return fmt.Errorf("%w: %s", fabric.ErrInvalid, fmt.Sprintf(format, args...))
}
