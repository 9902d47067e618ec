package card

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// A Chunk is registered memory outside the Go heap.
type Chunk struct {
	Buf  []byte
	Addr uint64 // as the device knows it
	Key  uint64 // for local use
	Home *Pool
}

// Part returns n bytes of c.
func (c Chunk) Part(offset, n int) Chunk {
	return Chunk{c.Buf[offset : offset+n : offset+n], c.Addr + uint64(offset), c.Key, c.Home}
}

// Release returns a chunk, which may be nil, to its pool.
func (c *Chunk) Release() {
	if c != nil {
		c.Home.free = append(c.Home.free, c)
	}
}

// A Registrar tells a device of a buffer, until end is called.
type Registrar func(buf []byte) (all Chunk, end func() error, err error)

// Allocate maps memory and registers it.
func Allocate(size int, register Registrar) (all Chunk, free func() error, err error) {
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return Chunk{}, nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	all, end, err := register(buf)
	if err != nil {
		return Chunk{}, nil, errors.Join(err, unix.Munmap(buf))
	}
	return all, func() error { return errors.Join(end(), unix.Munmap(buf)) }, nil
}

const (
	// SlabBytes is what a pool grows by, unless one chunk is larger.
	SlabBytes = 136 << 10
	growPause = 100 * time.Millisecond // after a failure, since each try empties the caches
)

// A Pool has bounce buffers of one size, which the links of a port share. It grows when
// it is empty, up to its limit.
type Pool struct {
	Register    Registrar
	Size, Limit int
	Total       int
	Shortage    error // why it last failed to grow

	free    []*Chunk
	slabs   []func() error // each frees the memory of one grow
	retryAt time.Time
}

// InUse counts the chunks that are out.
func (b *Pool) InUse() int { return b.Total - len(b.free) }

// Room counts those that can still be had.
func (b *Pool) Room() int { return b.Limit - b.InUse() }

func (b *Pool) grow() error {
	n := min(max(SlabBytes/b.Size, 1), b.Limit-b.Total)
	all, free, err := Allocate(n*b.Size, b.Register)
	if err != nil {
		return fmt.Errorf("bounce buffers: %w", err)
	}
	all.Home = b
	for i := range n {
		new(all.Part(i*b.Size, b.Size)).Release()
	}
	b.slabs, b.Total = append(b.slabs, free), b.Total+n
	return nil
}

// Get returns nil if there is no chunk. Below the limit, Shortage then says why.
func (b *Pool) Get() *Chunk {
	if len(b.free) == 0 {
		if b.Total == b.Limit || time.Now().Before(b.retryAt) {
			return nil
		}
		if b.Shortage = b.grow(); b.Shortage != nil {
			b.retryAt = time.Now().Add(growPause)
			return nil
		}
	}
	c := b.free[len(b.free)-1]
	b.free = b.free[:len(b.free)-1]
	return c
}

// Close frees all chunks, also those that are out.
func (b *Pool) Close() (err error) {
	for _, free := range b.slabs {
		err = errors.Join(err, free())
	}
	b.slabs = nil
	return err
}
