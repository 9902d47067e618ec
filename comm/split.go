package comm

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
)

// A communicator has a slot, the same on all its ranks, which stands for a few
// channel numbers. The world has the first.
const (
	firstChannel = 1024
	slotChannels = 2 + coll.Channels // messages, watching, and the group's
	slotCount    = 768
	worldSlot    = 0
)

func channelOf(slot int) int { return firstChannel + slot*slotChannels }

// slots records those of one process.
type slots struct {
	mu    sync.Mutex
	taken [slotCount / 64]uint64
	comms map[int]*Comm
	// lastID is the largest ID so far. A communicator's messages bear its ID, so
	// that late ones are not taken for those of the next in its slot.
	lastID uint32
}

func (s *slots) init(channels int) {
	s.comms = map[int]*Comm{}
	s.reserve(worldSlot)
	for slot := range slotCount {
		if channelOf(slot+1) > channels {
			s.reserve(slot)
		}
	}
}

func (s *slots) reserve(slot int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	word, bit := &s.taken[slot/64], uint64(1)<<(slot%64)
	if *word&bit != 0 {
		return false
	}
	*word |= bit
	return true
}

func (s *slots) fill(slot int, c *Comm) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.comms[slot] = c
}

func (s *slots) release(slot int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.taken[slot/64] &^= 1 << (slot % 64)
	delete(s.comms, slot)
}

func (s *slots) open() (comms []*Comm) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.comms {
		comms = append(comms, c)
	}
	return comms
}

func (s *slots) inUse() []uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.taken[:])
}

func (s *slots) nextID() uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastID + 1
}

func (s *slots) noteID(id uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastID = max(s.lastID, id)
}

// Split makes a communicator of each set of ranks that give the same color,
// ranked by key and then by their ranks in c. It is a collective. A rank that
// gives a negative color joins none, and gets nil.
//
// At most 768 communicators, the world included, can be open in a process.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	sub, err := c.split(ctx, color, key)
	if err != nil {
		return nil, &fabric.OpError{Op: "split", Err: err}
	}
	return sub, nil
}

func (c *Comm) split(ctx context.Context, color, key int) (*Comm, error) {
	all := make([]int64, 2*c.Size())
	if err := Allgather(ctx, c, all, []int64{int64(color), int64(key)}); err != nil {
		return nil, err
	}
	slot, id, err := c.agreeOnSlot(ctx)
	if err != nil {
		return nil, err
	}
	if color < 0 {
		c.job.slots.release(slot)
		return nil, nil
	}
	var members []int
	for rank := range c.Size() {
		if all[2*rank] == int64(color) {
			members = append(members, rank)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(all[2*a+1], all[2*b+1]) })
	var peers []fabric.Peer
	for _, rank := range members {
		peers = append(peers, c.partner(rank).peer)
	}
	sub, err := c.job.newComm(slot, id, peers, slices.Index(members, c.Rank()))
	if err != nil {
		c.job.slots.release(slot)
		c.Revoke(err)
	}
	return sub, err
}

// agreeOnSlot reserves a slot that is free on every rank, and finds an ID that
// is new to all. A Split of another communicator may take the slot first on
// some rank. The search then starts again from a place that depends on the
// parent, so that the two do not go on colliding.
func (c *Comm) agreeOnSlot(ctx context.Context) (slot int, id uint32, err error) {
	own := &c.job.slots
	for start := 0; ; start += c.slot + 1 {
		taken := own.inUse()
		if err := Allreduce(ctx, c, taken, taken, Or); err != nil {
			return 0, 0, err
		}
		if slot = firstFree(taken, start); slot < 0 {
			return 0, 0, fmt.Errorf("%w: all %d communicators are open; close some", fabric.ErrBusy, slotCount)
		}
		won := own.reserve(slot)
		outcome := []uint32{0, own.nextID()} // whether any rank lost, and the ID
		if !won {
			outcome[0] = 1
		}
		if err = Allreduce(ctx, c, outcome, outcome, Max); err == nil && outcome[0] == 0 {
			own.noteID(outcome[1])
			return slot, outcome[1], nil
		}
		if won {
			own.release(slot)
		}
		if err != nil {
			return 0, 0, err
		}
	}
}

func firstFree(taken []uint64, start int) int {
	for i := range slotCount {
		if slot := (start + i) % slotCount; taken[slot/64]&(1<<(slot%64)) == 0 {
			return slot
		}
	}
	return -1
}
