// Package address gives out the handles that stand for peers: for names that were
// inserted, and for strangers, which are admitted senders that were not.
//
// A handle is its slot's number plus 1, in the low 32 bits, and the count of that
// slot's earlier uses in the high ones. So a stale handle is never another peer's.
package address

import (
	"context"
	"fmt"
	"math"
	"net/netip"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// A Vector is a table of handles. Its zero value is empty. It is safe for
// concurrent use, and calls nothing outside with its lock held.
type Vector struct {
	// These are set before the first use.
	Host     [8]byte // see [ThisHost]
	Resolver Resolver

	mu        sync.Mutex
	closed    bool
	slots     []slot
	free      []uint32
	inserted  map[handshake.NameClaim]uint32
	local     int // inserted names that are on this host
	strangers strangerIndex
	wellKnown wellKnownIndex
	lookups   lookups
}

// An Entry is what a handle stands for. A stranger's is zero.
type Entry struct {
	Name     fabric.Name
	resolved *[]netip.AddrPort // a pointer, to keep the slots of ephemeral names small
}

// Resolved returns the addresses of a well-known name, and nil for any other.
func (e Entry) Resolved() []netip.AddrPort {
	if e.resolved == nil {
		return nil
	}
	return *e.resolved
}

func (e Entry) secret() handshake.Secret { return e.Name.Parts().Secret }

// A slot is in use while it has inserts or a stranger, and never has both.
type slot struct {
	Entry
	stranger *stranger
	reuses   uint32
	inserts  uint32
	holds    uint32 // by endpoints that keep state for it
}

// Slot returns a small number, for use as an index, that no other live handle has.
func Slot(p fabric.Peer) uint32 { return uint32(p) - 1 }

func (v *Vector) handle(i uint32) fabric.Peer {
	return fabric.Peer(v.slots[i].reuses)<<32 | fabric.Peer(i+1)
}

// find returns nil for a stale handle.
func (v *Vector) find(p fabric.Peer) *slot {
	i := Slot(p)
	if uint64(i) >= uint64(len(v.slots)) || v.handle(i) != p {
		return nil
	}
	if s := &v.slots[i]; s.inserts > 0 || s.stranger != nil {
		return s
	}
	return nil
}

func (v *Vector) newSlot() uint32 {
	if last := len(v.free) - 1; last >= 0 {
		i := v.free[last]
		v.free = v.free[:last]
		return i
	}
	v.slots = append(v.slots, slot{})
	return uint32(len(v.slots) - 1)
}

func (v *Vector) freeSlot(i uint32) {
	v.slots[i] = slot{reuses: v.slots[i].reuses + 1}
	if v.slots[i].reuses != math.MaxUint32 { // or else its handles would repeat
		v.free = append(v.free, i)
	}
}

// Claim returns what the endpoint with this entry's name shows when it dials.
func (v *Vector) Claim(e Entry) handshake.NameClaim {
	if addrs := e.Resolved(); addrs != nil {
		return e.secret().ClaimAt(addrs[0], v.Host)
	}
	return e.secret().Claim()
}

// Insert adds all the names or, on an error, none. Inserts are counted. A name
// takes over the handle of the latest stranger that proved it.
func (v *Vector) Insert(ctx context.Context, names ...fabric.Name) ([]fabric.Peer, error) {
	entries := make([]Entry, len(names))
	for i, name := range names {
		if name.IsZero() {
			return nil, fmt.Errorf("%w: name %d is empty", fabric.ErrInvalid, i)
		}
		e, err := v.Resolver.entryFor(ctx, name)
		if err != nil {
			return nil, err
		}
		entries[i] = e
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.closed {
		return nil, fabric.ErrClosed
	}
	if v.inserted == nil {
		v.inserted = map[handshake.NameClaim]uint32{}
	}
	peers := make([]fabric.Peer, len(names))
	for i, e := range entries {
		peers[i] = v.insert(e)
	}
	return peers, nil
}

func (v *Vector) insert(e Entry) fabric.Peer {
	claim := v.Claim(e)
	i, known := v.wellKnown.byName[e.Name]
	if known {
		v.move(i, e)
	} else if i, known = v.inserted[claim]; !known {
		if s := v.strangers.takeProven(claim, e); s != nil {
			i = s.slot
		} else {
			i = v.newSlot()
		}
		v.inserted[claim] = i
		v.countLocal(e, 1)
		v.slots[i].Entry, v.slots[i].stranger = e, nil
		if e.resolved != nil {
			v.wellKnown.add(i, e)
		}
	}
	v.slots[i].inserts++
	return v.handle(i)
}

// Remove undoes one insert. The last one makes the handle stale, and then calls
// forget, which must drop all state that is kept under the handle's [Slot]. The
// slot is not reused before forget returns.
func (v *Vector) Remove(p fabric.Peer, forget func(fabric.Peer)) error {
	last, err := v.uninsert(p)
	if last {
		forget(p)
		v.mu.Lock()
		defer v.mu.Unlock()
		v.freeSlot(Slot(p))
	}
	return err
}

func (v *Vector) uninsert(p fabric.Peer) (last bool, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.closed {
		return false, fabric.ErrClosed
	}
	s := v.find(p)
	if s == nil || s.inserts == 0 {
		return false, fabric.ErrBadPeer
	}
	s.inserts--
	if s.inserts == 0 {
		v.dropClaim(Slot(p))
		if s.resolved != nil {
			v.wellKnown.remove(Slot(p), s.Entry)
		}
		v.countLocal(s.Entry, -1)
	}
	return s.inserts == 0, nil
}

func (v *Vector) countLocal(e Entry, change int) {
	if e.resolved == nil && e.Name.Parts().Host == v.Host {
		v.local += change
	}
}

// Neighbours is the number of inserted ephemeral names that are on this host.
func (v *Vector) Neighbours() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.local
}

// Lookup returns what a handle stands for.
func (v *Vector) Lookup(p fabric.Peer) (Entry, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.closed {
		return Entry{}, fabric.ErrClosed
	}
	if s := v.find(p); s != nil {
		return s.Entry, nil
	}
	return Entry{}, fabric.ErrBadPeer
}

// Identify returns the handle of a dialer, with one hold: that of an inserted name
// which it proves, or else a stranger's.
func (v *Vector) Identify(cred handshake.Credential) fabric.Peer {
	v.mu.Lock()
	defer v.mu.Unlock()
	i := v.slotFor(cred)
	v.slots[i].holds++
	return v.handle(i)
}

// insertedAs finds the name that a dialer claims, or at which a dial has found its instance.
// Either way it must prove that name's secret.
func (v *Vector) insertedAs(cred handshake.Credential) (slot uint32, ok bool) {
	for _, claim := range cred.Claims {
		if i, ok := v.inserted[claim]; ok && cred.Proves(v.slots[i].secret()) {
			return i, true
		}
	}
	i, ok := v.wellKnown.found[cred.Instance]
	return i, ok && !cred.Alias && cred.Proves(v.slots[i].secret())
}

func (v *Vector) slotFor(cred handshake.Credential) uint32 {
	if i, ok := v.insertedAs(cred); ok {
		return i
	}
	if s := v.strangers.recognize(cred); s != nil {
		return s.slot
	}
	i := v.newSlot()
	v.slots[i].stranger = v.strangers.add(i, cred)
	return i
}

// NewHandle returns a handle, with one hold, that no name and no dialer will ever be given.
func (v *Vector) NewHandle() fabric.Peer {
	v.mu.Lock()
	defer v.mu.Unlock()
	i := v.newSlot()
	v.slots[i].stranger, v.slots[i].holds = &stranger{slot: i}, 1
	return v.handle(i)
}

// Hold keeps a stranger's handle alive. It returns false for a stale handle.
func (v *Vector) Hold(p fabric.Peer) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	s := v.find(p)
	if s != nil {
		s.holds++
	}
	return s != nil
}

// Release undoes one hold. A stranger's handle goes stale with its last.
func (v *Vector) Release(p fabric.Peer) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if s := v.find(p); s != nil {
		v.release(s)
	}
}

// ReleaseStranger is Release if the handle is a stranger's, and reports whether it is.
func (v *Vector) ReleaseStranger(p fabric.Peer) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	s := v.find(p)
	if s == nil || s.stranger == nil {
		return false
	}
	v.release(s)
	return true
}

func (v *Vector) release(s *slot) {
	s.holds--
	if s.holds == 0 && s.stranger != nil {
		v.strangers.remove(s.stranger)
		v.freeSlot(s.stranger.slot)
	}
}

// Audit lists the strangers' handles and counts all holds, for tests that look for leaks.
func (v *Vector) Audit() (strangers []fabric.Peer, holds int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for i, s := range v.slots {
		holds += int(s.holds)
		if s.stranger != nil {
			strangers = append(strangers, v.handle(uint32(i)))
		}
	}
	return strangers, holds
}

// Close makes Insert, Remove, Lookup and Close fail with [fabric.ErrClosed]. It ends the look-ups.
func (v *Vector) Close() error {
	defer v.lookups.running.Wait()
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.closed {
		return fabric.ErrClosed
	}
	v.closed = true
	for _, l := range v.lookups.byPeer {
		l.cancel()
	}
	return nil
}
