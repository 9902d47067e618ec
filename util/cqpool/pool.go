// Package cqpool shares a device's completion queues (CQs) among queue pairs,
// and spreads them over its completion vectors, so that no one CPU takes all
// the interrupts.
//
// [Pool.Get] chooses a vector, and reserves entries in the least used CQ on it
// that has room. Reservations never exceed a CQ's size, so it cannot overrun
// while each user keeps within its own. The pool starts empty, and grows in batches.
package cqpool

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
)

// A Pool holds CQs of one device. It is safe from many goroutines.
type Pool[Q any] struct {
	config Config[Q]
	device *device

	mu     sync.Mutex
	closed bool
	shared [][]*queue[Q] // by vector
	load   []VectorStats
}

type queue[Q any] struct {
	handle     Q
	vector     int
	size, used int
	exclusive  bool
}

// A Lease is room in a CQ, from Get until Put.
type Lease[Q any] struct {
	pool     *Pool[Q]
	queue    *queue[Q]
	entries  int
	returned bool // guarded by pool.mu
}

// CQ returns what [Config.Create] returned.
func (l *Lease[Q]) CQ() Q { return l.queue.handle }

// Vector returns the CQ's completion vector.
func (l *Lease[Q]) Vector() int { return l.queue.vector }

// Entries returns the number of entries reserved.
func (l *Lease[Q]) Entries() int { return l.entries }

// New returns a pool, with no CQs yet.
func New[Q any](config Config[Q]) (*Pool[Q], error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	config.CQEntries = min(cmp.Or(config.CQEntries, DefaultCQEntries), config.MaxEntries)
	config.Batch = cmp.Or(config.Batch, DefaultBatch)
	d, err := attach(config.Device, config.Vectors)
	if err != nil {
		return nil, err
	}
	return &Pool[Q]{
		config: config,
		device: d,
		shared: make([][]*queue[Q], config.Vectors),
		load:   make([]VectorStats, config.Vectors),
	}, nil
}

// Get reserves room in a CQ. Pair it with a [Pool.Put].
func (p *Pool[Q]) Get(req Request) (*Lease[Q], error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, ErrClosed
	}
	vector, err := p.config.resolve(req)
	if err != nil {
		return nil, err
	}
	vector = p.device.claim(req.Policy, vector, req.Entries)
	var q *queue[Q]
	if req.Exclusive {
		q, err = p.create(req.Entries, vector, true)
	} else if q = p.leastUsed(vector, req.Entries); q == nil {
		q, err = p.grow(vector, req)
	}
	if err != nil {
		p.device.add(vector, VectorStats{Leases: -1, Entries: -req.Entries})
		return nil, err
	}
	q.used += req.Entries
	p.load[vector].add(VectorStats{Leases: 1, Entries: req.Entries})
	return &Lease[Q]{pool: p, queue: q, entries: req.Entries}, nil
}

func (p *Pool[Q]) leastUsed(vector, entries int) *queue[Q] {
	var best *queue[Q]
	for _, q := range p.shared[vector] {
		if q.size-q.used >= entries && (best == nil || q.used < best.used) {
			best = q
		}
	}
	return best
}

// grow makes a CQ on vector, and the rest of a batch where like requests will
// go next: on the following vectors that lack room, or on the one they name.
func (p *Pool[Q]) grow(vector int, req Request) (*queue[Q], error) {
	size := p.config.CQEntries
	if growth := p.config.Growth; growth > 1 {
		for range p.shared[vector] {
			size = min(size*min(growth, p.config.MaxEntries), p.config.MaxEntries)
		}
	}
	size = max(size, req.Entries)
	first, err := p.create(size, vector, false)
	if err != nil {
		return nil, err
	}
	for i := 1; i < p.config.Batch; i++ {
		next := vector
		if req.Policy == LeastLoaded || req.Policy == RoundRobin {
			if next = (vector + i) % p.config.Vectors; p.leastUsed(next, req.Entries) != nil {
				continue
			}
		}
		if _, err := p.create(size, next, false); err != nil {
			break // A request that needs this CQ will meet the error itself.
		}
	}
	return first, nil
}

func (p *Pool[Q]) create(size, vector int, exclusive bool) (*queue[Q], error) {
	handle, err := p.config.Create(size, vector)
	if err != nil {
		return nil, fmt.Errorf("cqpool: create a CQ of %d entries on vector %d of %s: %w", size, vector, p.config.Device, err)
	}
	q := &queue[Q]{handle: handle, vector: vector, size: size, exclusive: exclusive}
	if !exclusive {
		p.shared[vector] = append(p.shared[vector], q)
	}
	p.count(vector, VectorStats{CQs: 1})
	return q, nil
}

func (p *Pool[Q]) destroy(q *queue[Q]) error {
	p.count(q.vector, VectorStats{CQs: -1})
	if err := p.config.Destroy(q.handle); err != nil {
		return fmt.Errorf("cqpool: destroy a CQ on vector %d of %s: %w", q.vector, p.config.Device, err)
	}
	return nil
}

func (p *Pool[Q]) count(vector int, delta VectorStats) {
	p.load[vector].add(delta)
	p.device.add(vector, delta)
}

// Put returns a lease, once none of its completions can still be in the CQ. A
// second Put returns [ErrReturned], and one on the wrong pool [ErrWrongPool];
// neither changes anything. Any other error is from [Config.Destroy].
func (p *Pool[Q]) Put(l *Lease[Q]) error {
	if l == nil || l.pool != p {
		return ErrWrongPool
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.returned {
		return ErrReturned
	}
	l.returned = true
	l.queue.used -= l.entries
	p.count(l.queue.vector, VectorStats{Leases: -1, Entries: -l.entries})
	if l.queue.exclusive {
		return p.destroy(l.queue)
	}
	return nil
}

// Trim destroys the shared CQs that nobody uses, which otherwise stay until Close.
func (p *Pool[Q]) Trim() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.trim()
}

func (p *Pool[Q]) trim() (err error) {
	for vector, queues := range p.shared {
		p.shared[vector] = slices.DeleteFunc(queues, func(q *queue[Q]) bool {
			if q.used == 0 {
				err = errors.Join(err, p.destroy(q))
			}
			return q.used == 0
		})
	}
	return err
}

// Stats shows how load is spread. Its slices are indexed by vector.
type Stats struct {
	Total   VectorStats   // this pool, on all vectors
	Vectors []VectorStats // this pool
	Device  []VectorStats // all the process's pools for the device
}

// Stats returns the present load.
func (p *Pool[Q]) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Stats{Total: p.total(), Vectors: slices.Clone(p.load), Device: p.device.snapshot()}
}

func (p *Pool[Q]) total() (sum VectorStats) {
	for _, v := range p.load {
		sum.add(v)
	}
	return sum
}

// Close destroys every CQ. With leases outstanding it returns [ErrInUse], and
// the pool stays open and unchanged. A second Close does nothing.
func (p *Pool[Q]) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil
	}
	if n := p.total().Leases; n > 0 {
		return fmt.Errorf("%w: put back all %d before Close", ErrInUse, n)
	}
	p.closed = true
	defer detach(p.config.Device)
	return p.trim()
}
