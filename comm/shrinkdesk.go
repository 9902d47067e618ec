package comm

import (
	"fmt"

	"github.com/weft-fabric/weft/fabric"
)

// A rank that waits for another in Shrink asks its desk, which answers when that rank has no more
// part in the agreement. The desk keeps the question, since the communicator may be closed
// by then, or not yet open.

// partings is the desk's record of that.
type partings struct {
	last   map[int]parting  // by slot
	askers map[asker]uint32 // the ID that each has asked about
}

// A parting is the end of this rank's part in shrinking a communicator.
type parting struct {
	id       uint32
	farewell uint64 // a message to a desk: absent, withdrawn or finished
}

type asker struct {
	slot int
	peer fabric.Peer
}

// part answers those who have asked, and later all who do. Only the first call for a communicator counts.
func (ep *endpoint) part(slot int, id uint32, farewell uint64) {
	var due []fabric.Peer
	ep.mu.Lock()
	if last, ok := ep.partings.last[slot]; !ok || last.id < id {
		ep.partings.last[slot] = parting{id, farewell}
		for a, asked := range ep.partings.askers {
			if a.slot == slot && asked == id {
				due = append(due, a.peer)
				delete(ep.partings.askers, a)
			}
		}
	}
	ep.mu.Unlock()
	for _, peer := range due {
		ep.tell(peer, farewell, slot, id)
	}
}

// answerShrinker takes the question.
func (ep *endpoint) answerShrinker(from fabric.Peer, slot int, id uint32) {
	ep.mu.Lock()
	last, ok := ep.partings.last[slot]
	if ok = ok && last.id >= id; !ok {
		ep.partings.askers[asker{slot, from}] = id
	}
	ep.mu.Unlock()
	if ok && last.id == id {
		ep.tell(from, last.farewell, slot, id)
	} else if _, p := ep.partnerAt(from, slot, id); ok || p != nil && p.gone.Load() != nil { // which this rank will pass over
		ep.tell(from, absent, slot, id)
	}
}

// noteParting takes the answer.
func (ep *endpoint) noteParting(from fabric.Peer, farewell uint64, slot int, id uint32) {
	if c, p := ep.partnerAt(from, slot, id); p != nil {
		p.parted.Store(farewell)
		c.stopAgreeing(p)
	}
	if farewell != withdrawn {
		return
	}
	for _, c := range ep.job.slots.comms() {
		if old := c.origin; old != nil && old.seat == (seat{ep, slot}) && old.id == id {
			if rank, ok := old.ranks[from]; ok {
				c.noteWithdrawal(old.partner(rank).worldRank)
			}
		}
	}
}

// withdraw tells every rank that this one has given up on Shrink. A verdict may hold it all the same.
func (c *Comm) withdraw() {
	c.ep.part(c.slot, c.id, withdrawn)
	for rank := range c.Size() {
		if p := c.partner(rank); rank != c.Rank() && p.gone.Load() == nil {
			c.ep.tell(p.peer, withdrawn, c.slot, c.id)
		}
	}
}

// noteWithdrawal fails a communicator from Shrink, if it has a rank that will never open it.
func (c *Comm) noteWithdrawal(worldRank int) {
	if rank, ok := c.ranks[c.job.peers[worldRank]]; ok {
		c.group.Revoke(fmt.Errorf("%s: %w: it gave up on Shrink", c.name(rank), fabric.ErrPeerLost))
		c.noteLeaving(rank)
	}
}
