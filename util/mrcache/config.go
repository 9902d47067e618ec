package mrcache

import (
	"errors"
	"fmt"
	"strings"

	"github.com/weft-fabric/weft/util/monitor"
)

// Access is a set of rights on registered memory. Zero lets only the local
// device read. The cache just compares sets, so a provider may define more bits.
type Access uint32

// The rights that a registration can grant.
const (
	LocalWrite Access = 1 << iota
	RemoteRead
	RemoteWrite
	RemoteAtomic
)

// String lists the rights, as in "local-write|remote-read".
func (a Access) String() string {
	if a == 0 {
		return "local-read"
	}
	var names []string
	for bit, name := range []string{"local-write", "remote-read", "remote-write", "remote-atomic"} {
		if a&(1<<bit) != 0 {
			names = append(names, name)
			a &^= 1 << bit
		}
	}
	if a != 0 {
		names = append(names, fmt.Sprintf("%#x", uint32(a)))
	}
	return strings.Join(names, "|")
}

// The default limits.
const (
	DefaultMaxEntries = 1024
	DefaultMaxBytes   = 1 << 30
)

// Config holds a cache's callbacks, which are required, and its settings, whose
// zero values are the defaults. H is the provider's handle for a registration.
//
// The callbacks run with no lock held, from any goroutine and possibly several
// at once, until Close returns. They must not call the cache.
type Config[H any] struct {
	// Register registers exactly buf, which is pinned during the call. The handle
	// must hold no Go pointer into buf, or the buffer will never be collected.
	// After an error that matches [ErrNoResources], ENOMEM, ENOSPC or EAGAIN,
	// the cache flushes and tries again.
	Register func(buf []byte, access Access) (H, error)
	// Deregister is called once for each handle. The memory may be gone by then.
	Deregister func(H) error

	// Monitor watches the cached memory, and stays the caller's to close. If it
	// is nil, the cache opens and closes a [monitor.Default] of its own.
	Monitor monitor.Monitor

	// MaxEntries is the size of the cache. Nil means [DefaultMaxEntries], and a
	// size of 0, written new(0), turns caching off.
	MaxEntries *int
	// MaxBytes limits the total length of the entries. Zero means [DefaultMaxBytes].
	MaxBytes int64
	// NoLazy deregisters each entry at its last Delete, so that entries are shared only while in use.
	NoLazy bool
	// NoMerge registers the range asked for, and never its union with those that it overlaps.
	NoMerge bool
}

func (c *Config[H]) check() error {
	switch {
	case c.Register == nil || c.Deregister == nil:
		return errors.New("mrcache: Config needs both Register and Deregister")
	case c.MaxEntries != nil && *c.MaxEntries < 0:
		return fmt.Errorf("mrcache: MaxEntries is negative: %d", *c.MaxEntries)
	case c.MaxBytes < 0:
		return fmt.Errorf("mrcache: MaxBytes is negative: %d", c.MaxBytes)
	}
	return nil
}

var (
	// ErrNoResources is for [Config.Register] to wrap when freeing other registrations may help.
	ErrNoResources = errors.New("mrcache: no resources for another registration")
	// ErrEmptyBuffer means that a buffer has no bytes, and so nothing to register.
	ErrEmptyBuffer = errors.New("mrcache: buffer is empty")
	// ErrDeleted means that an Entry was deleted before.
	ErrDeleted = errors.New("mrcache: entry was already deleted")
	// ErrWrongCache means that an Entry is zero, or came from another cache.
	ErrWrongCache = errors.New("mrcache: entry is not from this cache")
	// ErrInUse means that Close found entries in use.
	ErrInUse = errors.New("mrcache: entries are still in use")
	// ErrClosed means that the cache is closed.
	ErrClosed = errors.New("mrcache: cache is closed")
)

// Stats counts what a cache has done, and what it holds.
type Stats struct {
	Searches      uint64 // calls of Search, Hold and Find
	Hits          uint64 // those that found an entry
	Deletes       uint64 // successful calls of Delete
	Merges        uint64 // entries replaced by a union
	Evictions     uint64 // entries dropped for a limit, by Flush, or for a wider one without merging
	Invalidations uint64 // entries dropped because their memory changed, or by Invalidate

	Registrations    uint64 // successful calls of Config.Register
	DeregisterErrors uint64 // failed calls of Config.Deregister
	Unwatched        uint64 // misses on memory that the monitor could not watch

	Entries       int   // registrations that a search can find
	PinnedBytes   int64 // their total length
	Idle          int   // those of them that nobody uses
	Uncached      int   // registrations outside the cache, which end at their last Delete
	UncachedBytes int64 // their total length
	InUse         int   // Entry values not yet deleted, and registrations in progress
}
