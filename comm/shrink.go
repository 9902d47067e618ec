package comm

import (
	"context"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
)

// The ranks that are left must agree on a verdict, whoever dies meanwhile. Each follows the
// lowest rank that is not absent, which leads:
//
//  1. All send the leader a ballot.
//  2. The leader proposes: the verdict that an earlier leader proposed to it, or else a new one, of the ranks
//     whose ballots came. It waits until each of them has the proposal.
//  3. It tells them to commit.
//
// So once any rank has committed, every later leader has the same verdict.
//
// A rank is absent if it is lost, or if its desk says that it has no more part in this: it has
// closed the communicator, finished, or withdrawn. See shrinkdesk.go.

// The tags of these messages are above MaxTag, on the channel of the caller's own.
const (
	ballotTag = MaxTag + 1 + iota
	proposalTag
	commitTag
)

// agreeingContext is added to contextOf, so that a revocation does not cancel them.
const agreeingContext = 1 << 32

// A ballot is what a rank needs of the new communicator.
type ballot struct {
	Taken slotSet
	ID    uint64 // the least
}

// A verdict is a slot, or worldSlot if none is free on all; an ID; and a bit for each rank that stays.
type verdict []uint64

const verdictHeader = 2

func (v verdict) has(rank int) bool { return v[verdictHeader+rank/64]&(1<<(rank%64)) != 0 }
func (v verdict) add(rank int)      { v[verdictHeader+rank/64] |= 1 << (rank % 64) }

// farewell is what a rank says that has finished with v.
func (v verdict) farewell() uint64 {
	return finished | uint64(crc32.ChecksumIEEE(element.Bytes(v)))<<kindBits
}

// Shrink makes a communicator of the ranks of c that are left, in their order. It works after c was
// revoked. All the ranks that live, and have not closed c, must call it, once. They get the same
// ranks, also if more die meanwhile. One that dies then may be among them, so that the new
// communicator fails in turn, and can be shrunk in turn.
//
// c stays open, until the caller closes it. The world is closed last, as always, and does not
// report messages that were lost with the ranks that are left out.
//
// If ctx ends first, the others go on as if this rank had died. A rank that they took for
// lost, since only its links broke, gets [fabric.ErrPeerLost], unless it can reach none of them.
func (c *Comm) Shrink(ctx context.Context) (*Comm, error) {
	defer c.begin("Shrink").end(0)
	return c.shrink(ctx, c.channel)
}

func (c *Comm) shrink(ctx context.Context, ch fabric.Channel) (*Comm, error) {
	switch {
	case c.closed.Load():
		return nil, failed("shrink", fabric.ErrClosed)
	case c.job.revision <= firstRevision:
		return nil, failed("shrink", fmt.Errorf("%w: the job has a rank of the first release", fabric.ErrNotSupported))
	case c.shrunk.Swap(true):
		return nil, failed("shrink", invalid("the communicator was shrunk already; shrink the new one"))
	}
	c.revocationKnown.Store(c.revocationKnown.Load() || c.group.Err() != nil)
	c.job.freeSettled()
	a := &agreement{Comm: c, channel: ch, ctx: ctx, ballot: []ballot{{c.job.slots.unavailable(), uint64(c.job.slots.nextID())}}}
	var sub *Comm
	err := a.reach()
	if err == nil {
		sub, err = c.successor(a.verdict)
	}
	if err != nil {
		c.withdraw()
		return nil, failed("shrink", err)
	}
	c.ep.part(c.slot, c.id, a.verdict.farewell())
	for rank := range c.Size() {
		if p := c.partner(rank); !a.verdict.has(rank) {
			c.job.fates.writeOff(c.ep, p.peer)
		}
	}
	return sub, nil
}

// An agreement is one rank's part in reaching a verdict.
type agreement struct {
	*Comm
	channel fabric.Channel
	ctx     context.Context
	request fabric.Request
	ballot  []ballot // one
	verdict verdict  // the latest that was proposed, or nil
	err     error    // why this rank cannot go on; all steps then do nothing
}

func (a *agreement) newVerdict() verdict { return make(verdict, verdictHeader+(a.Size()+63)/64) }

func (a *agreement) reach() error {
	a.request, a.err = a.channel.NewRequest()
	for leader := 0; leader < a.Rank(); leader++ {
		a.inquire(leader)
		a.send(ballotTag, element.Bytes(a.ballot), leader)
		if v := a.newVerdict(); a.receive(proposalTag, element.Bytes(v), leader) {
			a.verdict = v
			if a.receive(commitTag, nil, leader) {
				return nil
			}
		}
	}
	a.lead()
	return a.err
}

func (a *agreement) lead() {
	for rank := a.Rank() + 1; rank < a.Size(); rank++ {
		a.inquire(rank)
	}
	fresh, all := a.newVerdict(), a.ballot[0]
	fresh.add(a.Rank())
	var voters []int
	for rank := a.Rank() + 1; rank < a.Size(); rank++ {
		if b := make([]ballot, 1); a.receive(ballotTag, element.Bytes(b), rank) {
			fresh.add(rank)
			voters = append(voters, rank)
			all.ID = max(all.ID, b[0].ID)
			for i, word := range b[0].Taken {
				all.Taken[i] |= word
			}
		}
	}
	if a.verdict == nil {
		all.Taken.add(worldSlot)
		// Split searches from the other end, and so seldom takes the slot in the meantime.
		fresh[0], fresh[1] = uint64(max(firstFree(&all.Taken, slotCount-1-a.slot), worldSlot)), all.ID
		a.verdict = fresh
	}
	for rank := range a.Size() {
		if said := a.partner(rank).parted.Load(); uint8(said) == finished && said != a.verdict.farewell() && a.err == nil {
			a.err = fmt.Errorf("%w: %s and others took this rank for lost, and have gone on", fabric.ErrPeerLost, a.name(rank))
		}
	}
	voters = slices.DeleteFunc(voters, func(rank int) bool { return !a.verdict.has(rank) })
	a.send(proposalTag, element.Bytes(a.verdict), voters...)
	a.send(commitTag, nil, voters...)
}

func (p *partner) absent() bool { return p.gone.Load() != nil || p.parted.Load() != 0 }

// inquire has a rank's desk say when it is absent.
func (a *agreement) inquire(rank int) {
	if p := a.partner(rank); !p.absent() && a.err == nil {
		a.ep.tell(p.peer, haveYouParted, a.slot, a.id)
	}
}

// send returns when each of the ranks has the message, or is absent.
func (a *agreement) send(tag int, data []byte, ranks ...int) {
	bits, _ := a.pattern(tag)
	for _, rank := range ranks {
		if p := a.partner(rank); !p.absent() && a.err == nil {
			a.err = a.channel.Send(data, fabric.SendOp{
				To: p.peer, Tag: bits, Flags: fabric.Delivered, Context: agreeingContext + contextOf(rank), Request: a.request,
			})
		}
	}
	a.await(ranks...)
}

// receive reports whether a message came before its sender was absent.
func (a *agreement) receive(tag int, into []byte, rank int) bool {
	if a.err != nil {
		return false
	}
	bits, _ := a.pattern(tag)
	a.err = a.channel.Recv(into, fabric.RecvOp{From: a.partner(rank).peer, Tag: bits, Context: agreeingContext + contextOf(rank), Request: a.request})
	return a.await(rank) && a.err == nil
}

// await reports whether the posts to or from these ranks succeeded.
func (a *agreement) await(ranks ...int) bool {
	if a.request == nil {
		return false
	}
	for _, rank := range ranks { // after the posts: see failure.go
		if p := a.partner(rank); p.absent() || a.closed.Load() {
			a.stopAgreeing(p)
		}
	}
	results, err := a.request.Wait(a.ctx)
	switch {
	case a.closed.Load():
		a.err = fabric.ErrClosed
	case err != nil && a.ctx.Err() != nil && a.err == nil:
		late := results[slices.IndexFunc(results, func(r fabric.Completion) bool { return r.Err != nil })]
		a.err = fmt.Errorf("waiting for %s: %w", a.name(a.ranks[late.Peer]), a.ctx.Err())
	}
	return err == nil
}

// stopAgreeing follows the news that a partner is absent.
func (c *Comm) stopAgreeing(p *partner) {
	if c.shrunk.Load() {
		_ = c.channel.Cancel(agreeingContext + contextOf(p.rank)) // not found if there are none
	}
}

// successor makes the communicator of a verdict.
func (c *Comm) successor(v verdict) (*Comm, error) {
	j := c.job
	p := plan{seat: seat{j.ep, int(v[0])}, id: uint32(v[1]), rank: -1, origin: c}
	for rank := range c.Size() {
		if !v.has(rank) {
			continue
		} else if rank == c.Rank() {
			p.rank = len(p.members)
		}
		p.members = append(p.members, c.memberOf(rank))
	}
	j.slots.noteID(p.id)
	if p.rank < 0 || v[0] >= slotCount {
		return nil, fmt.Errorf("%w: a verdict that makes no sense", fabric.ErrProtocol)
	} else if p.slot == worldSlot || !j.slots.reserve(p.seat) {
		return nil, fmt.Errorf("%w: no set of channels is free on all ranks; close some communicators", fabric.ErrBusy)
	}
	sub, err := j.newComm(p)
	if err != nil {
		j.slots.unreserve(p.seat)
		return nil, err
	}
	for rank := range c.Size() {
		if c.partner(rank).parted.Load() == withdrawn {
			sub.noteWithdrawal(c.partner(rank).worldRank)
		}
	}
	return sub, nil
}
