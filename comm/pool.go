package comm

import (
	"sync"
	"sync/atomic"
)

// Transfers are kept by partner. So a few at a time are taken and given back with no
// lock, and the loss of a rank costs only as much as that rank's requests.

const (
	shelfSize = 4    // idle transfers that each partner keeps
	maxSpare  = 4096 // and that the communicator keeps beyond those
)

// A shelf has the transfers of one partner, or those of the collectives.
type shelf struct {
	idle  [shelfSize]atomic.Pointer[transfer]
	first *transfer // of a list of those and all that are in use; under pool.mu
}

// A home is where a transfer belongs.
type home struct {
	partner    *partner // nil for a collective
	shelf      *shelf
	prev, next *transfer
}

// A pool has the idle transfers that are on no shelf.
type pool struct {
	mu    sync.Mutex
	spare []*transfer
}

// take returns an idle transfer for a partner or, with nil, for a collective.
func (c *Comm) take(p *partner) (*transfer, error) {
	s := &c.collectives.shelf
	if p != nil {
		s = &p.shelf
	}
	for i := range s.idle {
		if t := s.idle[i].Load(); t != nil && s.idle[i].CompareAndSwap(t, nil) {
			return t, nil
		}
	}

	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	if len(c.pool.spare) == 0 {
		r, err := c.channel.NewRequest()
		if err != nil {
			return nil, err
		}
		c.pool.spare = append(c.pool.spare, &transfer{comm: c, request: r})
	}
	last := len(c.pool.spare) - 1
	t := c.pool.spare[last]
	c.pool.spare[last], c.pool.spare = nil, c.pool.spare[:last]
	t.home = home{partner: p, shelf: s, next: s.first}
	if s.first != nil {
		s.first.prev = t
	}
	s.first = t
	return t, nil
}

func (c *Comm) recycle(t *transfer) {
	s := t.shelf
	if t.packed != nil {
		t.release()
	}
	for i := range s.idle {
		if s.idle[i].Load() == nil && s.idle[i].CompareAndSwap(nil, t) {
			return
		}
	}

	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	if t.prev != nil {
		t.prev.next = t.next
	} else {
		s.first = t.next
	}
	if t.next != nil {
		t.next.prev = t.prev
	}
	t.home, t.packed = home{}, nil
	if len(c.pool.spare) < maxSpare {
		c.pool.spare = append(c.pool.spare, t)
	}
}

// handedOut returns a shelf's transfers that have a Request now.
func (p *pool) handedOut(s *shelf) (found []*transfer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for t := s.first; t != nil; t = t.next {
		if t.handedOut() {
			found = append(found, t)
		}
	}
	return found
}
