package comm

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/request"
)

// Kinds of failure, for [errors.Is]. See also those of package [fabric].
var (
	// ErrRevoked reports a communicator in which some rank has failed.
	ErrRevoked = coll.ErrRevoked
	// ErrMismatch reports ranks that disagree on a collective, or on the element
	// type of a message.
	ErrMismatch = coll.ErrMismatch
)

// A Comm is a communicator: a set of processes with ranks, whose messages and
// collectives never meet those of another.
//
// It is safe for use from many goroutines, unless its [Config] says otherwise.
// All ranks must still call its collectives in one order.
type Comm struct {
	job      *job
	slot     int
	id       uint32
	group    *coll.Group
	channel  fabric.Channel // messages, and the ends of the group's non-blocking collectives
	watch    fabric.Channel // see watch.go
	partners []partner      // AnyRank, and then the ranks
	ranks    map[fabric.Peer]int
	pool     pool

	stopped  atomic.Pointer[error] // the revocation or Close that ended all messages
	closed   atomic.Bool
	spread   atomic.Bool // a revocation has been flushed
	watching atomic.Bool // all ranks were asked for an answer

	// mu guards all below. Messages do not take it. It may be held in calls to group.
	mu          sync.Mutex
	lostRanks   int
	collectives collectives
}

// A partner is a rank, or AnyRank, as the other end of messages.
type partner struct {
	rank  int
	peer  fabric.Peer
	gone  atomic.Pointer[error] // why nothing more will come from it
	heard atomic.Bool           // see hear
	told  bool                  // see tell; under Comm.mu

	reviewDue atomic.Bool // see reviewLater
	shelf
}

func (c *Comm) partner(rank int) *partner { return &c.partners[rank-AnyRank] }

func (j *job) newComm(slot int, id uint32, peers []fabric.Peer, rank int) (*Comm, error) {
	c := &Comm{job: j, slot: slot, id: id, partners: make([]partner, 1+len(peers)), ranks: map[fabric.Peer]int{}}
	c.partner(AnyRank).rank, c.partner(AnyRank).peer = AnyRank, fabric.AnyPeer
	for rank, peer := range peers {
		c.ranks[peer], c.partner(rank).rank, c.partner(rank).peer = rank, rank, peer
	}
	c.mu.Lock() // the handler may run as soon as the channel is open
	defer c.mu.Unlock()
	var err error
	c.channel, err = request.OpenChannel(j.ep, fabric.ChannelConfig{Number: channelOf(slot), Handler: c.handle, ReportLoss: true})
	if err != nil {
		return nil, err
	}
	c.watch, err = request.OpenChannel(j.ep, fabric.ChannelConfig{Number: channelOf(slot) + 1, Handler: c.handleWatch})
	if err != nil {
		return nil, errors.Join(err, c.channel.Close())
	}
	c.group, err = coll.NewGroup(j.ep, coll.Config{
		Members: peers, Rank: rank, Channel: channelOf(slot) + 2, ID: id,
		Events: c.channel, OnRevoke: c.stop, NoOffload: j.noOffload, SingleGoroutine: j.unlocked,
	})
	if err != nil {
		return nil, errors.Join(err, c.watch.Close(), c.channel.Close())
	}
	_ = c.listen() // fails only if the endpoint is closed, which the next call reports
	j.slots.fill(slot, c)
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
		c.collectives.endOldest(e.Err)
	case fabric.OpRequest:
		c.review(&c.partners[e.Context])
	default:
	}
}

// Rank returns the caller's rank, from 0 to Size()-1.
func (c *Comm) Rank() int { return c.group.Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return len(c.partners) - 1 }

// Provider returns the name of the provider in use.
func (c *Comm) Provider() string { return c.job.provider }

// PeerInfo describes the link to a rank: which transport it uses, and why.
func (c *Comm) PeerInfo(rank int) (fabric.PeerInfo, error) {
	if err := c.checkRank(rank); err != nil {
		return fabric.PeerInfo{}, &fabric.OpError{Op: "peer info", Err: err}
	}
	return c.job.ep.PeerInfo(c.partner(rank).peer)
}

// Stats returns the counts of the endpoint that all of a job's communicators share.
func (c *Comm) Stats() fabric.Stats { return c.job.ep.Stats() }

// BarrierOffloaded reports whether the provider runs the barriers. It is false
// until the first barrier has ended.
func (c *Comm) BarrierOffloaded() bool { return c.group.BarrierOffloaded() }

// Revoke makes the calls that wait on the communicator, and later ones, fail on
// every rank, with cause in their errors. It does not block.
func (c *Comm) Revoke(cause error) { c.group.Revoke(cause) }

// Close frees the communicator, without waiting for the other ranks to close it.
// Requests in flight are cancelled, and their buffers are free when it returns.
// For a last collective that a neighbour has yet to start, see [coll.Group.Close].
//
// Closing the world closes all the job's communicators, delivers what was sent,
// and tells the launcher that the process is done. A launcher may take an exit
// without that for a failure. A second Close does nothing, nor does that of the
// nil that [Comm.Split] may return.
func (c *Comm) Close() error {
	if c == nil || c.closed.Swap(true) {
		return nil
	}
	c.stop(fabric.ErrClosed)
	err := c.group.Close()
	for i := range c.partners {
		c.endAll(&c.partners[i].shelf)
	}
	c.endAll(&c.collectives.shelf)
	err = errors.Join(err, c.watch.Close(), c.channel.Close())
	c.job.slots.release(c.slot)
	if c.slot == worldSlot {
		err = errors.Join(err, c.job.leave())
	}
	return err
}

func (c *Comm) checkRank(rank int) error {
	if rank < 0 || rank >= c.Size() {
		return invalid("rank %d; want 0 to %d", rank, c.Size()-1)
	}
	return nil
}

func invalid(format string, args ...any) error { // any: as in fmt
	return fmt.Errorf("%w: %s", fabric.ErrInvalid, fmt.Sprintf(format, args...))
}
