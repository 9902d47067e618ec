package mrcache

import (
	"runtime"
	"unsafe"

	"github.com/weft-fabric/weft/util/monitor"
)

// An Entry is one use of a registration, from the call that returned it until
// its Delete. Copies are the same use. Its handle and range never change.
type Entry[H any] struct {
	cache  *Cache[H]
	region *region[H]
	ticket ticket
}

// Handle returns what [Config.Register] returned.
func (e Entry[H]) Handle() H { return e.region.handle }

// Addr returns the first address registered, which may be before the caller's buffer.
func (e Entry[H]) Addr() uintptr { return e.region.start }

// Len returns the number of bytes registered.
func (e Entry[H]) Len() int { return int(e.region.size()) }

// Access returns the rights registered, which are exactly those asked for.
func (e Entry[H]) Access() Access { return e.region.access }

// A span is the addresses [start, end). It keeps no memory alive.
type span struct{ start, end uintptr }

// spanOf needs unsafe because registrations are found by address. Every buffer
// escapes to the heap on its way here, so none is on a stack, which could move.
func spanOf(buf []byte) span {
	start := uintptr(unsafe.Pointer(unsafe.SliceData(buf)))
	return span{start, start + uintptr(len(buf))}
}

// widen returns the bytes of s, which contains buf and lies in buf's own object
// or in foreign memory. It needs unsafe because a slice cannot grow backwards.
func widen(buf []byte, s span) []byte {
	first := unsafe.Add(unsafe.Pointer(unsafe.SliceData(buf)), -int(spanOf(buf).start-s.start))
	return unsafe.Slice((*byte)(first), s.size())
}

func (s span) size() int64          { return int64(s.end - s.start) }
func (s span) contains(o span) bool { return s.start <= o.start && o.end <= s.end }
func (s span) overlaps(o span) bool { return s.start < o.end && o.start < s.end }
func (s span) union(o span) span    { return span{min(s.start, o.start), max(s.end, o.end)} }

// A region is one registration. While cached it is in the index, and in the
// idle set if it has no users. Once out of the index it never returns.
// Cache.mu guards the fields that change. With a pointer for a handle it fills
// one line of the CPU's cache, which keeps hits fast among many entries.
type region[H any] struct {
	span
	sub      monitor.Subscription
	lastUse  uint64 // by idleSet.clock
	access   Access
	users    int32
	position int32 // in idleSet.queue
	queued   bool
	cached   bool
	stale    bool // the monitor has reported a change
	beyond   bool // it is cached past the limits, and only while in use
	handle   H
}

// unwatched stands in for the subscription where there is none. Only a user
// vouches for such memory, and only for its own buffer, so the region can be
// shared just while somebody holds all of it.
type unwatched struct{ wholeUsers int }

func (*unwatched) Valid() bool  { return true }
func (*unwatched) Unsubscribe() {}

// tickets records the uses not yet deleted, and pins their buffers. It catches a
// second Delete even when others share the region, at no allocation for each use.
type tickets struct {
	slots []ticketSlot
	free  []int
	last  uint64
}

// A ticket tells one use from every other.
type ticket struct {
	slot   int
	serial uint64
}

type ticketSlot struct {
	serial  uint64 // 0 where free
	pinner  runtime.Pinner
	pinned  bool
	object  *byte      // what is kept alive
	vouches *unwatched // where this use is counted, if anywhere
}

// grow makes many slots at once for a cache that has bursts of uses, so that a deeper burst later
// allocates nothing. A pinner allocates at its first use, which is therefore made here.
func (t *tickets) grow() {
	const few, many = 8, 256
	first, n := len(t.slots), 1
	if first >= few {
		n = many
	}
	t.slots = append(t.slots, make([]ticketSlot, n)...)
	object := new(uintptr)
	for i := range t.slots[first:] {
		t.slots[first+i].pinner.Pin(object)
	}
	for i := len(t.slots) - 1; i >= first; i-- {
		t.slots[i].pinner.Unpin()
		t.free = append(t.free, i)
	}
}

func (t *tickets) issue(buf []byte, pin bool) ticket {
	if len(t.free) == 0 {
		t.grow()
	}
	i := t.free[len(t.free)-1]
	t.free = t.free[:len(t.free)-1]
	t.last++
	slot := &t.slots[i]
	slot.serial, slot.object, slot.pinned = t.last, &buf[0], pin
	if pin {
		slot.pinner.Pin(&buf[0]) // pins the whole object, and ignores foreign memory
	}
	return ticket{i, t.last}
}

func (t *tickets) valid(k ticket) bool { return t.slots[k.slot].serial == k.serial }

func (t *tickets) redeem(k ticket) {
	slot := &t.slots[k.slot]
	slot.serial, slot.object, slot.vouches = 0, nil, nil
	if slot.pinned {
		slot.pinner.Unpin()
	}
	t.free = append(t.free, k.slot)
}

func (t *tickets) outstanding() int { return len(t.slots) - len(t.free) }
