package comm

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
)

// A communicator has a slot, the same on all its ranks, which stands for a few
// channel numbers. The world has the first.
//
// The ranks of a new communicator may have no free slot in common, though each has
// many. A rank that has the chosen slot in use then takes it on another endpoint.
const (
	firstChannel = 1024
	slotChannels = 2 + coll.Channels // messages, watching, and the group's
	slotCount    = 768               // and the limit of open communicators
	worldSlot    = 0
)

func channelOf(slot int) int { return firstChannel + slot*slotChannels }

// A slotSet has a bit for each slot.
type slotSet [slotCount / 64]uint64

func (s *slotSet) has(slot int) bool { return s[slot/64]&(1<<(slot%64)) != 0 }
func (s *slotSet) add(slot int)      { s[slot/64] |= 1 << (slot % 64) }
func (s *slotSet) remove(slot int)   { s[slot/64] &^= 1 << (slot % 64) }

// A seat is a slot on one of the process's endpoints.
type seat struct {
	ep   *endpoint
	slot int
}

// slots records those of one process.
type slots struct {
	usable int // those below this have channels in the provider

	mu        sync.Mutex
	endpoints []*endpoint // the world's comes first
	taken     map[seat]*Comm
	count     int // communicators that are open, or being made
	// lastID is the largest ID so far. A communicator's messages bear its ID, so
	// that late ones are not taken for those of the next in its slot.
	lastID uint32
}

func (s *slots) init(channels int) {
	s.taken = map[seat]*Comm{}
	s.usable = min(slotCount, (channels-firstChannel)/slotChannels)
}

var errTooMany = fmt.Errorf("%w: it has %d communicators open, which is the limit; close some", fabric.ErrBusy, slotCount)

// reserve takes a seat, if it is free and the process may have one more communicator.
func (s *slots) reserve(p seat) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reserveLocked(p)
}

func (s *slots) reserveLocked(p seat) bool {
	if _, taken := s.taken[p]; taken || s.count == slotCount {
		return false
	}
	s.taken[p] = nil
	s.count++
	return true
}

// reserveAnywhere takes a slot on the first endpoint that has it free, or on a new one.
func (j *job) reserveAnywhere(slot int) (seat, error) {
	s := &j.slots
	for tried := 0; ; tried++ {
		if tried == len(s.allEndpoints()) {
			if _, err := j.openEndpoint(); err != nil {
				return seat{}, errors.Join(errors.New("it needs another endpoint"), err)
			}
		}
		s.mu.Lock()
		p, full := seat{s.endpoints[tried], slot}, s.count == slotCount
		won := s.reserveLocked(p)
		s.mu.Unlock()
		if full {
			return seat{}, errTooMany
		} else if won {
			return p, nil
		}
	}
}

func (s *slots) addEndpoint(ep *endpoint) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endpoints = append(s.endpoints, ep)
}

func (s *slots) allEndpoints() []*endpoint {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clip(s.endpoints)
}

func (s *slots) fill(c *Comm) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.taken[c.seat] = c
}

func (s *slots) at(p seat) *Comm {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.taken[p]
}

// uncount follows the Close of a communicator, whose seat may be needed a while longer.
func (s *slots) uncount() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.count--
}

func (s *slots) release(p seat) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.taken, p)
}

// unreserve undoes reserve. It does nothing with the zero seat.
func (s *slots) unreserve(p seat) {
	if p.ep != nil {
		s.uncount()
		s.release(p)
	}
}

// comms returns the communicators that have a seat.
func (s *slots) comms() (comms []*Comm) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.taken {
		if c != nil {
			comms = append(comms, c)
		}
	}
	return comms
}

// unavailable returns the slots that cannot be had on the world's endpoint.
func (s *slots) unavailable() (set slotSet) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for p := range s.taken {
		if p.ep == s.endpoints[0] {
			set.add(p.slot)
		}
	}
	first := s.usable
	if s.count == slotCount {
		first = 0
	}
	for slot := first; slot < slotCount; slot++ {
		set.add(slot)
	}
	return set
}

// loads returns, for each slot, the number of endpoints that have it in use.
func (s *slots) loads() []uint16 {
	s.mu.Lock()
	defer s.mu.Unlock()
	loads := make([]uint16, slotCount)
	for p := range s.taken {
		loads[p.slot]++
	}
	return loads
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
