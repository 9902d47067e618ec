// Package card has what the transports for RDMA cards have in common: registered bounce
// buffers, the registration cache and its local regions, rings of requests, the limit of locked
// memory, and the pace of polls through cgo.
package card

import (
	"fmt"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"
)

// AddressOf needs unsafe because a device knows a buffer by its address.
func AddressOf(buf []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buf))) }

// LockLimit is the most bytes that the process may lock. Registered memory counts
// towards it and, on most cards, so do queues.
func LockLimit() int {
	var limit unix.Rlimit
	var rights [2]unix.CapUserData
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil ||
		unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &rights[0]) == nil && rights[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return math.MaxInt
	}
	return int(min(limit.Cur, math.MaxInt))
}

// ExplainShortage adds the usual cause to an error that says only "no memory".
func ExplainShortage(err error) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	return fmt.Errorf("%w: the locked-memory limit (RLIMIT_MEMLOCK) is %d bytes (%d KiB); raise it with ulimit -l", err, limit.Cur, limit.Cur>>10)
}
