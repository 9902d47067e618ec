package mrcache

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
)

// A miss is a registration in progress.
type miss struct {
	reach   span // the most that it may register
	spoiled bool // Invalidate has touched reach; guarded by Cache.mu
}

// sharing says when a new registration is cached.
type sharing uint8

const (
	private sharing = iota // never
	shared                 // if the limits leave room
	held                   // always
)

func (c *Cache[H]) miss(buf []byte, access Access, how sharing) (Entry[H], error) {
	share := how != private
	if len(buf) == 0 {
		return Entry[H]{}, ErrEmptyBuffer
	}
	want := spanOf(buf)
	m := &miss{reach: want}
	var neighbours []*region[H]

	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return Entry[H]{}, ErrClosed
	}
	if share {
		neighbours = c.index.overlapping(want, access)
	}
	for _, n := range neighbours {
		m.reach = m.reach.union(n.span)
	}
	c.misses[m] = struct{}{}
	ticket := c.tickets.issue(buf, true)
	c.mu.Unlock()

	var err error
	r := c.registerUnion(buf, access, c.watchedAndValid(neighbours))
	if r == nil {
		r, err = c.registerExact(buf, access, share)
	}

	c.mu.Lock()
	delete(c.misses, m)
	if err != nil {
		c.tickets.redeem(ticket)
		c.mu.Unlock()
		return Entry[H]{}, fmt.Errorf("mrcache: register %d bytes for %v: %w", len(buf), access, err)
	}
	c.stats.Registrations++
	e := c.use(r, want, ticket)
	var dead []*region[H]
	if share && !m.spoiled && !r.stale {
		dead = c.admit(r, how)
	}
	if !r.cached {
		c.countUncached(r, +1)
	}
	_ = c.unlockAndDestroy(dead...) // counted in DeregisterErrors
	return e, nil
}

// watchedAndValid returns the regions whose memory is known to be unchanged,
// and drops those that are stale.
func (c *Cache[H]) watchedAndValid(regions []*region[H]) []*region[H] {
	return slices.DeleteFunc(regions, func(r *region[H]) bool {
		if _, ok := r.sub.(*unwatched); ok {
			return true
		}
		if r.sub.Valid() {
			return false
		}
		c.changed(r)
		return true
	})
}

// registerUnion registers buf together with the valid regions that overlap it,
// or returns nil. Live ranges that overlap are in one Go object, so the union is too.
func (c *Cache[H]) registerUnion(buf []byte, access Access, parts []*region[H]) *region[H] {
	want := spanOf(buf)
	union := want
	for _, part := range parts {
		union = union.union(part.span)
	}
	if c.config.NoMerge || union == want || union.size() > c.config.MaxBytes {
		return nil
	}
	r := &region[H]{span: union, access: access}
	wide := widen(buf, union)
	var err error
	if r.sub, err = c.config.Monitor.Subscribe(wide, func() { c.changed(r) }); err != nil {
		return nil
	}
	// The parts are not the caller's, and may change at any time. Asking again
	// now leaves no moment that neither their watch nor the union's covers.
	if len(c.watchedAndValid(parts)) == len(parts) {
		r.handle, err = c.config.Register(wide, access)
		// One flush only: a union is not worth emptying the cache for.
		if lacksResources(err) && c.Flush() {
			r.handle, err = c.config.Register(wide, access)
		}
		if err == nil {
			return r
		}
	}
	r.sub.Unsubscribe()
	return nil
}

func (c *Cache[H]) registerExact(buf []byte, access Access, watch bool) (*region[H], error) {
	r := &region[H]{span: spanOf(buf), access: access}
	if watch {
		// Watch first, or a change just after registering would go unseen.
		if sub, err := c.config.Monitor.Subscribe(buf, func() { c.changed(r) }); err == nil {
			r.sub = sub
		} else {
			c.mu.Lock()
			c.stats.Unwatched++
			c.unwatched = err
			c.mu.Unlock()
		}
	}
	if r.sub == nil {
		r.sub = new(unwatched)
	}
	var err error
	if r.handle, err = c.registerFlushing(buf, access); err != nil {
		r.sub.Unsubscribe()
	}
	return r, err
}

// contendedRetries is how often a registration may lose freed resources to
// other goroutines. Without a bound, their traffic could hold it for ever.
const contendedRetries = 64

func (c *Cache[H]) registerFlushing(buf []byte, access Access) (H, error) {
	c.mu.Lock()
	retries, destroyed := c.index.count+c.dying+contendedRetries, c.destroyed
	c.mu.Unlock()
	for ; ; retries-- {
		handle, err := c.config.Register(buf, access)
		if !lacksResources(err) || retries == 0 {
			return handle, err
		}
		c.Flush()
		// What another goroutine is deregistering frees resources just as well.
		c.mu.Lock()
		for c.destroyed == destroyed && c.dying > 0 {
			c.progress.Wait()
		}
		freed := c.destroyed != destroyed
		destroyed = c.destroyed
		c.mu.Unlock()
		if !freed {
			return handle, err
		}
	}
}

func lacksResources(err error) bool {
	return errors.Is(err, ErrNoResources) || errors.Is(err, syscall.ENOMEM) ||
		errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EAGAIN)
}

// admit caches r, which is in use, in place of the regions that it contains,
// unless entries in use leave no room. It is called with c.mu held.
func (c *Cache[H]) admit(r *region[H], how sharing) (dead []*region[H]) {
	if c.index.containing(r.span, r.access) != nil {
		return nil // Another goroutine was faster.
	}
	inside := slices.DeleteFunc(c.index.overlapping(r.span, r.access), func(o *region[H]) bool { return !r.contains(o.span) })
	busy, busyBytes := c.index.count-c.idle.count-c.beyond.count, c.index.bytes-c.idle.bytes-c.beyond.bytes
	for _, o := range inside {
		if o.users > 0 && !o.beyond {
			busy, busyBytes = busy-1, busyBytes-o.size()
		}
	}
	full := busy >= c.maxEntries || busyBytes+r.size() > c.config.MaxBytes
	if full && how != held {
		return nil
	}
	reason := &c.stats.Merges
	if c.config.NoMerge {
		reason = &c.stats.Evictions
	}
	for _, o := range inside {
		dead = c.drop(dead, o, reason)
	}
	if r.beyond = full; full {
		c.beyond.count++
		c.beyond.bytes += r.size()
	}
	for !full && (c.index.count-c.beyond.count >= c.maxEntries || c.index.bytes-c.beyond.bytes+r.size() > c.config.MaxBytes) {
		dead = c.drop(dead, c.idle.oldest(), &c.stats.Evictions)
	}
	c.index.add(r)
	return dead
}
