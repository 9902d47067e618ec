package comm

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/request"
)

// A Comm is a communicator: a set of processes with ranks, whose messages and
// collectives never meet those of another.
//
// It is safe for use from many goroutines, unless its [Config] says otherwise.
// All ranks must still call its collectives in one order.
type Comm struct {
	job *job
	seat
	id       uint32
	group    *coll.Group
	channel  fabric.Channel // messages, and the ends of the group's non-blocking collectives
	watch    fabric.Channel // see watch.go
	partners []partner      // AnyRank, and then the ranks
	ranks    map[fabric.Peer]int
	pool     pool
	arrivals atomic.Pointer[fabric.Counter] // see probe.go
	origin   *Comm                          // that Shrink made it from

	stopped atomic.Pointer[error] // the revocation or Close that ended all messages
	closed  atomic.Bool
	leaving atomic.Bool // which follows closed at once, except in a panic
	shrunk  atomic.Bool
	// revocationKnown is set once the program has been told, so Close need not report what was lost.
	revocationKnown atomic.Bool

	// mu guards all below. Messages do not take it. It may be held in calls to group.
	mu          sync.Mutex
	lostRanks   int
	collectives collectives
	probes      []message // that wait now
}

// A partner is a rank, or AnyRank, as the other end of messages.
type partner struct {
	rank int
	member
	asked    atomic.Bool           // see ask
	left     atomic.Bool           // it has closed the communicator, and its link is not lost
	gone     atomic.Pointer[error] // why nothing more will come from it
	heard    atomic.Bool           // see hear
	finished atomic.Bool           // see hasFinished
	unjudged bool                  // see judge; under Comm.mu
	told     bool                  // see tell; under Comm.mu

	reviewDue atomic.Bool   // see reviewLater
	parted    atomic.Uint64 // see shrink.go
	shelf
}

func (c *Comm) partner(rank int) *partner { return &c.partners[rank-AnyRank] }

// memberOf returns the address of one of c's ranks on the world's endpoint.
func (c *Comm) memberOf(rank int) member {
	worldRank := c.partner(rank).worldRank
	return member{c.job.peers[worldRank], worldRank}
}

func (j *job) newComm(p plan) (*Comm, error) {
	c := &Comm{job: j, seat: p.seat, id: p.id, origin: p.origin, partners: make([]partner, 1+len(p.members)), ranks: map[fabric.Peer]int{}}
	c.partner(AnyRank).rank, c.partner(AnyRank).peer = AnyRank, fabric.AnyPeer
	peers, hosts := make([]fabric.Peer, len(p.members)), make([]int, len(p.members))
	for rank, m := range p.members {
		peers[rank], hosts[rank] = m.peer, j.hosts[m.worldRank]
		c.ranks[m.peer] = rank
		c.partner(rank).rank, c.partner(rank).member = rank, m
		c.partner(rank).asked.Store(p.mixed || p.slot == worldSlot && !j.outlastsWorld() || rank == p.rank)
	}
	if j.revision <= firstRevision {
		hosts = nil
	}
	ep, slot := p.ep.Endpoint, p.slot
	c.mu.Lock() // the handler may run as soon as the channel is open
	defer c.mu.Unlock()
	var err error
	c.channel, err = request.OpenChannel(ep, fabric.ChannelConfig{Number: channelOf(slot), Handler: c.handle, ReportLoss: true})
	if err != nil {
		return nil, err
	}
	c.watch, err = request.OpenChannel(ep, fabric.ChannelConfig{Number: channelOf(slot) + 1, Handler: c.handleWatch, Expendable: true})
	if err != nil {
		return nil, errors.Join(err, c.channel.Close())
	}
	c.group, err = coll.NewGroup(ep, coll.Config{
		Members: peers, Rank: p.rank, Channel: channelOf(slot) + 2, ID: p.id, Linger: j.linger, Revision: j.revision, Crowding: j.crowding,
		Events: c.channel, OnRevoke: c.stop, OnLeave: c.noteLeaving, NoOffload: j.noOffload, SingleGoroutine: j.unlocked,
		Hosts: hosts, HostOrder: j.hostOrder, Offloader: j.offloader, Name: c.name,
	})
	if err != nil {
		return nil, errors.Join(err, c.watch.Close(), c.channel.Close())
	}
	_ = c.listen() // fails only if the endpoint is closed, which the next call reports
	j.slots.fill(c)
	return c, nil
}

// handle takes the message channel's completions that go to no request.
func (c *Comm) handle(e fabric.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch e.Op {
	case fabric.OpPeerLost:
		c.noteLoss(e.Peer, e.Err)
	case fabric.OpCollective:
		c.endOldestCollective(e.Err)
	case fabric.OpRequest:
		if e.Context&endedContext != 0 {
			c.job.endings.note(e.Context &^ endedContext)
		} else {
			c.review(&c.partners[e.Context])
		}
	default:
	}
}

// Rank returns the caller's rank, from 0 to Size()-1.
func (c *Comm) Rank() int { return c.group.Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return len(c.partners) - 1 }

// WorldRank returns the rank in the world of one of c's, or [NoRank] if c has no such rank.
func (c *Comm) WorldRank(rank int) int {
	if c.checkRank(rank) != nil {
		return NoRank
	}
	return c.partner(rank).worldRank
}

// Endpoint returns the endpoint that c uses, and the handles of c's ranks on it. The caller may
// post to it, with a [fabric.Request] or on channels of its own below 1000. It must not close
// the endpoint, or end its links.
func (c *Comm) Endpoint() (fabric.Endpoint, []fabric.Peer) {
	peers := make([]fabric.Peer, c.Size())
	for rank := range peers {
		peers[rank] = c.partner(rank).peer
	}
	return c.ep.Endpoint, peers
}

// Provider returns the name of the provider in use.
func (c *Comm) Provider() string { return c.job.provider }

// PeerInfo describes the link to a rank: which transport it uses, and why.
func (c *Comm) PeerInfo(rank int) (fabric.PeerInfo, error) {
	if err := c.checkRank(rank); err != nil {
		return fabric.PeerInfo{}, &fabric.OpError{Op: "peer info", Err: err}
	}
	return c.ep.PeerInfo(c.partner(rank).peer)
}

// Stats returns the counts of the communicator's endpoint. A job's communicators
// share one, unless hundreds are open.
func (c *Comm) Stats() fabric.Stats { return c.ep.Stats() }

// BarrierOffloaded reports whether the provider runs the barriers. It is false
// until the first barrier has ended.
func (c *Comm) BarrierOffloaded() bool { return c.group.BarrierOffloaded() }

// Revoke makes the calls that wait on the communicator, and later ones, fail on
// every rank, with cause in their errors. It does not block.
func (c *Comm) Revoke(cause error) {
	c.revocationKnown.Store(true)
	c.group.Revoke(cause)
}

func (c *Comm) checkRank(rank int) error {
	if rank < 0 || rank >= c.Size() {
		return invalid("rank %d; want 0 to %d", rank, c.Size()-1)
	}
	return nil
}
