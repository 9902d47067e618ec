package container

// A Table gives values ids, which are safe to hand to a peer: an id that is stale
// or made up finds nothing. An id is a slot, under a serial number. None is 0.
type Table[T any] struct {
	slots  []tableSlot[T]
	free   []uint32
	serial uint32
}

type tableSlot[T any] struct {
	id    uint64
	value *T
}

// Add returns a new id for v.
func (t *Table[T]) Add(v *T) uint64 {
	if len(t.free) == 0 {
		t.free = append(t.free, uint32(len(t.slots)))
		t.slots = append(t.slots, tableSlot[T]{})
	}
	slot := t.free[len(t.free)-1]
	t.free = t.free[:len(t.free)-1]
	t.serial = max(t.serial+1, 1)
	id := uint64(t.serial)<<32 | uint64(slot)
	t.slots[slot] = tableSlot[T]{id, v}
	return id
}

// Find returns the value that has the id, or nil.
func (t *Table[T]) Find(id uint64) *T {
	if slot := uint32(id); uint64(slot) < uint64(len(t.slots)) && t.slots[slot].id == id {
		return t.slots[slot].value
	}
	return nil
}

// Replace gives an id that is in use to another value.
func (t *Table[T]) Replace(id uint64, v *T) { t.slots[uint32(id)].value = v }

// Remove ends an id that is in use.
func (t *Table[T]) Remove(id uint64) {
	t.slots[uint32(id)] = tableSlot[T]{}
	t.free = append(t.free, uint32(id))
	if t.Len() == 0 && len(t.slots) > Kept {
		t.slots, t.free = nil, nil
	}
}

// Len is the number of ids in use.
func (t *Table[T]) Len() int { return len(t.slots) - len(t.free) }
