package mrcache

import (
	"errors"
	"fmt"
)

// The methods in this file, except changed, are called with c.mu held. Those
// that return regions hand the caller the duty to pass them to unlockAndDestroy.

// use returns the entry for a ticket's use of r.
func (c *Cache[H]) use(r *region[H], buf span, k ticket) Entry[H] {
	r.users++
	if u, ok := r.sub.(*unwatched); ok && buf == r.span {
		u.wholeUsers++
		c.tickets.slots[k.slot].vouches = u
	}
	return Entry[H]{cache: c, region: r, ticket: k}
}

// unvouch ends e's word for memory that nothing watches.
func (c *Cache[H]) unvouch(e Entry[H]) {
	slot := &c.tickets.slots[e.ticket.slot]
	if u := slot.vouches; u != nil {
		slot.vouches = nil
		if u.wholeUsers--; u.wholeUsers == 0 {
			c.drop(nil, e.region, nil)
		}
	}
}

func (c *Cache[H]) release(e Entry[H]) []*region[H] {
	r := e.region
	c.unvouch(e)
	c.tickets.redeem(e.ticket)
	if (c.config.NoLazy || r.beyond) && r.users == 1 {
		c.drop(nil, r, nil)
	}
	if r.users--; r.users > 0 {
		return nil
	}
	if r.cached {
		c.idle.add(r)
		return nil
	}
	c.countUncached(r, -1)
	return []*region[H]{r}
}

// drop takes r out of the cache, if it is there, and counts that in reason. It
// appends r to dead if nobody uses it.
func (c *Cache[H]) drop(dead []*region[H], r *region[H], reason *uint64) []*region[H] {
	if !r.cached {
		return dead
	}
	if reason != nil {
		*reason++
	}
	if r.beyond {
		c.beyond.count--
		c.beyond.bytes -= r.size()
	}
	c.index.remove(r)
	c.idle.forget(r)
	if r.users > 0 {
		c.countUncached(r, +1)
		return dead
	}
	c.idle.remove(r)
	return append(dead, r)
}

func (c *Cache[H]) countUncached(r *region[H], delta int) {
	c.stats.Uncached += delta
	c.stats.UncachedBytes += int64(delta) * r.size()
}

// unlockAndDestroy releases c.mu and deregisters the regions.
func (c *Cache[H]) unlockAndDestroy(dead ...*region[H]) error {
	c.dying += len(dead)
	c.mu.Unlock()
	var failures error
	for _, r := range dead {
		err := c.config.Deregister(r.handle)
		r.sub.Unsubscribe()
		c.mu.Lock()
		if err != nil {
			c.stats.DeregisterErrors++
			failures = errors.Join(failures, fmt.Errorf("mrcache: deregister %d bytes: %w", r.size(), err))
		}
		c.dying--
		c.destroyed++
		c.progress.Broadcast()
		c.mu.Unlock()
	}
	return failures
}

// changed is the monitor's notification, which may come before r is cached.
func (c *Cache[H]) changed(r *region[H]) {
	c.mu.Lock()
	r.stale = true
	_ = c.unlockAndDestroy(c.drop(nil, r, &c.stats.Invalidations)...) // counted in DeregisterErrors
}
