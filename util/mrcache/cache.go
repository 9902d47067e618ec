// Package mrcache caches device registrations of memory, and never returns a
// stale one.
//
// A provider brackets each use of a buffer with [Cache.Search] and
// [Cache.Delete]. In between, the buffer is pinned and registered. Afterwards
// the registration waits for the next use, without keeping a Go buffer alive,
// and a [monitor.Monitor] is asked on every hit whether it still holds. Memory
// that the monitor cannot watch is registered afresh, and shared only while in use.
//
// An empty buffer has nothing to register: Search and Register return
// [ErrEmptyBuffer], Find finds nothing, and Invalidate does nothing.
//
// See docs/memory.md for the changes to memory that go unseen.
package mrcache

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/weft-fabric/weft/util/monitor"
)

// A Cache holds the registrations of one device or protection domain. It is
// safe from many goroutines, and holds no lock while it calls the device or the monitor.
type Cache[H any] struct {
	config     Config[H]
	maxEntries int
	ownMonitor *monitor.Default

	mu        sync.Mutex
	closed    bool
	index     index[H]
	idle      idleSet[H]
	tickets   tickets
	misses    map[*miss]struct{}
	stats     Stats
	unwatched error
	beyond    struct { // the cached regions that the limits leave out
		count int
		bytes int64
	}

	dying     int       // regions on their way to Deregister
	destroyed uint64    // regions that have been through it
	progress  sync.Cond // signals a change to those two
}

// openCaches keeps each cache reachable until Close. Otherwise one abandoned
// with an entry in use would lose its Pinner, which makes the runtime panic.
var openCaches sync.Map

// New returns an empty cache, which holds resources until [Cache.Close].
func New[H any](config Config[H]) (*Cache[H], error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	c := &Cache[H]{config: config, maxEntries: DefaultMaxEntries, index: newIndex[H](), misses: make(map[*miss]struct{})}
	c.progress.L = &c.mu
	c.config.MaxBytes = cmp.Or(config.MaxBytes, DefaultMaxBytes)
	if config.MaxEntries != nil {
		c.maxEntries = *config.MaxEntries
	}
	if config.Monitor == nil {
		own, err := monitor.Open(monitor.Config{})
		if err != nil {
			return nil, err
		}
		c.ownMonitor, c.config.Monitor = own, own
	}
	openCaches.Store(c, nil)
	return c, nil
}

// Search returns an entry that contains buf and has exactly these rights, and
// registers one if there is none. It succeeds even if the cache is full of
// entries in use. Pair it with a [Cache.Delete], and do not unmap or discard buf before then.
func (c *Cache[H]) Search(buf []byte, access Access) (Entry[H], error) {
	if e, ok := c.Find(buf, access); ok {
		return e, nil
	}
	if c.maxEntries == 0 {
		return c.miss(buf, access, private)
	}
	return c.miss(buf, access, shared)
}

// Hold is Search for a buffer that the caller has set aside for many uses. Until
// its Delete, searches find it even if the cache is full or off. It keeps buf alive
// but need not pin it, so each use on the device takes an entry of its own.
func (c *Cache[H]) Hold(buf []byte, access Access) (Entry[H], error) {
	if e, ok := c.find(buf, access, false); ok {
		return e, nil
	}
	return c.miss(buf, access, held)
}

// Find is like [Cache.Search], but never registers. An entry that it finds
// needs a [Cache.Delete] too.
func (c *Cache[H]) Find(buf []byte, access Access) (Entry[H], bool) {
	return c.find(buf, access, true)
}

func (c *Cache[H]) find(buf []byte, access Access, pin bool) (Entry[H], bool) {
	if len(buf) == 0 {
		return Entry[H]{}, false
	}
	want := spanOf(buf)
	c.mu.Lock()
	c.stats.Searches++
	for {
		r := c.index.containing(want, access)
		if r == nil {
			c.mu.Unlock()
			return Entry[H]{}, false
		}
		if r.users == 0 {
			c.idle.remove(r)
		}
		e := c.use(r, want, c.tickets.issue(buf, pin))
		c.stats.Hits++
		c.mu.Unlock()
		if r.sub.Valid() {
			return e, true
		}
		c.mu.Lock()
		c.stats.Hits--
		c.drop(nil, r, &c.stats.Invalidations)  // Nothing to destroy yet: e uses it.
		_ = c.unlockAndDestroy(c.release(e)...) // counted in DeregisterErrors
		c.mu.Lock()
	}
}

// Register returns a registration of exactly buf that is never shared or kept,
// so that its [Cache.Delete] revokes it. Use it for memory whose key a peer must
// lose. Like Search, it pins buf, and flushes the cache if the device is short of resources.
func (c *Cache[H]) Register(buf []byte, access Access) (Entry[H], error) {
	return c.miss(buf, access, private)
}

// Delete ends one use of an entry. A second Delete returns [ErrDeleted], and
// one on the wrong cache [ErrWrongCache]; neither changes anything. If the
// registration ends here, any other error is from [Config.Deregister].
func (c *Cache[H]) Delete(e Entry[H]) error {
	if e.cache != c {
		return ErrWrongCache
	}
	c.mu.Lock()
	if !c.tickets.valid(e.ticket) {
		c.mu.Unlock()
		return ErrDeleted
	}
	c.stats.Deletes++
	// A peer may write until Deregister returns, so the address must not be reused before.
	object := c.tickets.slots[e.ticket.slot].object
	dead := c.release(e)
	if dead == nil {
		c.mu.Unlock()
		return nil
	}
	err := c.unlockAndDestroy(dead...)
	runtime.KeepAlive(object)
	return err
}

// Disown lets the caller unmap or discard an entry's buffer before its Delete. It
// is for a registration that has to outlast its use, as until a window on it is closed.
func (c *Cache[H]) Disown(e Entry[H]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.cache == c && c.tickets.valid(e.ticket) {
		c.unvouch(e)
	}
}

// Shared reports whether e's registration has another user.
func (c *Cache[H]) Shared(e Entry[H]) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return e.cache == c && e.region.users > 1
}

// Flush deregisters the entry that has been idle longest, and reports whether there was one.
func (c *Cache[H]) Flush() bool {
	c.mu.Lock()
	var dead []*region[H]
	if c.idle.count > 0 {
		dead = c.drop(dead, c.idle.oldest(), &c.stats.Evictions)
	}
	_ = c.unlockAndDestroy(dead...) // counted in DeregisterErrors
	return len(dead) > 0
}

// Invalidate drops every entry that shares a byte with buf, whatever its
// rights. Call it after a change that the monitor cannot see; it does not touch
// buf. An entry in use keeps its handle until its last Delete.
func (c *Cache[H]) Invalidate(buf []byte) {
	if len(buf) == 0 {
		return
	}
	changed := spanOf(buf)
	c.mu.Lock()
	for m := range c.misses {
		m.spoiled = m.spoiled || m.reach.overlaps(changed)
	}
	var dead []*region[H]
	for access := range c.index.trees {
		for _, r := range c.index.overlapping(changed, access) {
			dead = c.drop(dead, r, &c.stats.Invalidations)
		}
	}
	_ = c.unlockAndDestroy(dead...) // counted in DeregisterErrors
}

// Stats returns the counters.
func (c *Cache[H]) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.stats
	s.Entries, s.PinnedBytes = c.index.count, c.index.bytes
	s.Idle, s.InUse = c.idle.count, c.tickets.outstanding()
	return s
}

// WhyUnwatched returns the monitor's reason for the latest buffer that it could
// not watch, and so was not kept. It is nil if there has been none.
func (c *Cache[H]) WhyUnwatched() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.unwatched
}

// Close deregisters everything. With entries in use it returns [ErrInUse], and
// the cache stays open and unchanged. A second Close does nothing.
func (c *Cache[H]) Close() error {
	c.mu.Lock()
	if n := c.tickets.outstanding(); n > 0 {
		c.mu.Unlock()
		return fmt.Errorf("%w: delete all %d before Close", ErrInUse, n)
	}
	c.closed = true
	var dead []*region[H]
	for c.idle.count > 0 {
		dead = c.drop(dead, c.idle.oldest(), nil)
	}
	err := c.unlockAndDestroy(dead...)

	c.mu.Lock()
	for c.dying > 0 {
		c.progress.Wait()
	}
	c.mu.Unlock()
	openCaches.Delete(c)
	if c.ownMonitor != nil {
		err = errors.Join(err, c.ownMonitor.Close())
	}
	return err
}
