package comm

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
)

// A plan is what the ranks of a new communicator have agreed on.
type plan struct {
	seat
	id      uint32
	rank    int
	members []member
	mixed   bool  // some may be of the first release
	origin  *Comm // if it comes from Shrink
}

// A member is the address of a rank.
type member struct {
	peer      fabric.Peer
	worldRank int
}

// Split makes a communicator of each set of ranks that give the same color,
// ranked by key and then by their ranks in c. It is a collective. A rank that
// gives a negative color joins none, and gets nil.
//
// At most 768 communicators, the world included, can be open in a process. If a rank
// has that many, Split fails with [fabric.ErrBusy] on the ranks of its color.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	defer c.begin("Split").end(0)
	sub, err := c.split(ctx, color, key)
	return sub, failed("split", c.reported(err))
}

// Dup makes a communicator with the same ranks, whose messages and collectives never meet
// those of c. A library takes one for itself. It is a [Comm.Split].
func (c *Comm) Dup(ctx context.Context) (*Comm, error) { return c.Split(ctx, 0, 0) }

// SplitByHost makes a communicator of the ranks on each host, in their order in c. It is a
// [Comm.Split]. A container with a network of its own counts as a host.
func (c *Comm) SplitByHost(ctx context.Context) (*Comm, error) {
	return c.Split(ctx, c.job.hosts[c.job.rank], 0)
}

func (c *Comm) split(ctx context.Context, color, key int) (*Comm, error) {
	all := make([]int64, 2*c.Size())
	if err := coll.Allgather(ctx, c.group, all, []int64{int64(color), int64(key)}); err != nil {
		return nil, err
	}
	var ranks []int
	for rank := range c.Size() {
		if color >= 0 && all[2*rank] == int64(color) {
			ranks = append(ranks, rank)
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(all[2*a+1], all[2*b+1]) })
	p := plan{rank: slices.Index(ranks, c.Rank())}
	for _, rank := range ranks {
		p.members = append(p.members, c.memberOf(rank))
	}

	c.job.freeSettled()
	found, err := c.findCommonSlot(ctx, &p)
	if err == nil && !found {
		err = c.spreadOverEndpoints(ctx, &p, ranks)
	}
	var sub *Comm
	if err == nil && color >= 0 {
		if sub, err = c.job.newComm(p); err != nil {
			c.Revoke(err)
		}
	}
	if err != nil {
		c.job.slots.unreserve(p.seat)
	}
	return sub, err
}

// findCommonSlot reserves a slot that is free on the first endpoint of every rank
// that needs one, and finds an ID that is new to all. A Split of another communicator
// may take the slot first on some rank. The search then starts again from a place that
// depends on the parent, so that the two do not go on colliding.
func (c *Comm) findCommonSlot(ctx context.Context, p *plan) (found bool, err error) {
	own, joins := &c.job.slots, len(p.members) > 0
	for start := 0; ; start += c.slot + 1 {
		var taken slotSet
		if joins {
			taken = own.unavailable()
		}
		taken.remove(worldSlot) // so only ranks of the first release have it
		if err := coll.Allreduce(ctx, c.group, taken[:], taken[:], Or); err != nil {
			return false, err
		}
		p.mixed = taken.has(worldSlot)
		taken.add(worldSlot)
		slot := firstFree(&taken, start)
		if slot < 0 {
			return false, nil
		}
		outcome := []uint32{0, 0} // whether any rank lost, and the ID
		if want := (seat{c.job.ep, slot}); joins && own.reserve(want) {
			p.seat = want
		} else if joins {
			outcome[0] = 1
		}
		outcome[1] = own.nextID()
		if err := coll.Allreduce(ctx, c.group, outcome, outcome, Max); err != nil {
			return false, err
		}
		if outcome[0] == 0 {
			p.id = outcome[1]
			own.noteID(p.id)
			return true, nil
		}
		own.unreserve(p.seat)
		p.seat = seat{}
	}
}

func firstFree(taken *slotSet, start int) int {
	for i := range slotCount {
		if slot := (start + i) % slotCount; !taken.has(slot) {
			return slot
		}
	}
	return -1
}

// In spreadOverEndpoints each rank offers an ID, and the size of its endpoint's name
// or one of these.
const (
	atTheLimit = -1
	noEndpoint = -2
)

// spreadOverEndpoints takes the slot that is least used, on whichever endpoint each
// rank has it free, and exchanges the names of those. ranks are the new members, in c.
func (c *Comm) spreadOverEndpoints(ctx context.Context, p *plan, ranks []int) error {
	own := &c.job.slots
	if p.mixed || own.usable <= worldSlot+1 {
		return fmt.Errorf("%w: none of the %d sets of channels is free on all ranks, and a rank of the first release "+
			"or the provider rules out more; close some communicators", fabric.ErrBusy, own.usable)
	}
	loads := own.loads()
	if err := coll.Allreduce(ctx, c.group, loads, loads, Max); err != nil {
		return err
	}
	loads = loads[worldSlot+1 : own.usable]
	slot := worldSlot + 1 + slices.Index(loads, slices.Min(loads))

	var name []byte
	var trouble error
	if len(ranks) > 0 {
		if p.seat, trouble = c.job.reserveAnywhere(slot); trouble == nil {
			name, trouble = p.ep.Name().MarshalBinary()
		}
	}
	offer := []int64{int64(own.nextID()), int64(len(name))}
	if trouble == errTooMany { //nolint:errorlint // that very one
		offer[1] = atTheLimit
	} else if trouble != nil {
		offer[1] = noEndpoint
	}
	offers := make([]int64, 2*c.Size())
	if err := coll.Allgather(ctx, c.group, offers, offer); err != nil {
		return err
	}
	sizes := make([]int, c.Size())
	for rank := range sizes {
		p.id, sizes[rank] = max(p.id, uint32(offers[2*rank])), int(offers[2*rank+1])
	}
	own.noteID(p.id)
	names, err := c.gatherNames(ctx, name, sizes)
	if err != nil {
		return err
	}
	for _, rank := range ranks {
		switch {
		case trouble != nil:
			return fmt.Errorf("%s: %w", c.name(c.Rank()), trouble)
		case sizes[rank] == atTheLimit:
			return fmt.Errorf("%s: %w", c.name(rank), errTooMany)
		case sizes[rank] < 0:
			return fmt.Errorf("%s could not open another endpoint; its own error says why", c.name(rank))
		}
	}
	for i, rank := range ranks {
		var name fabric.Name
		if err = name.UnmarshalBinary(names[rank]); err == nil {
			p.members[i].peer, err = c.job.addresses.Insert(name)
		}
		if err != nil {
			err = fmt.Errorf("the name of %s: %w", c.name(rank), err)
			c.Revoke(err)
			return err
		}
	}
	return nil
}

// maxNameSize bounds the memory that a rank's offer can claim.
const maxNameSize = 64 << 10

// gatherNames returns each rank's name. A rank with a negative size has none.
func (c *Comm) gatherNames(ctx context.Context, own []byte, sizes []int) ([][]byte, error) {
	counts, total := make([]int, len(sizes)), 0
	for rank, size := range sizes {
		counts[rank] = min(max(size, 0), maxNameSize)
		total += counts[rank]
	}
	all := make([]byte, total)
	if err := coll.Allgatherv(ctx, c.group, all, own, counts, nil); err != nil {
		return nil, err
	}
	names := make([][]byte, len(sizes))
	for rank, n := range counts {
		names[rank], all = all[:n], all[n:]
	}
	return names, nil
}
