//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Registered memory and, on most cards, queues count towards the process's limit of
// locked memory. Idle entries of its caches give way to all of them.

// memories has each *memory that is open.
var memories sync.Map

// lockLimit is the most bytes that the process may lock.
func lockLimit() int {
	var limit unix.Rlimit
	var rights [2]unix.CapUserData
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil ||
		unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &rights[0]) == nil && rights[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return math.MaxInt
	}
	return int(min(limit.Cur, math.MaxInt))
}

func isShortage(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
}

// withRoom calls create until it succeeds, or no idle entry is left to give way.
func withRoom[T any](create func() (T, error)) (T, error) {
	const maxTries = 1 << 14 // since other goroutines may fill the caches meanwhile
	for try := 0; ; try++ {
		made, err := create()
		if !isShortage(err) {
			return made, err
		}
		flushed := false
		for m := range memories.Range {
			flushed = m.(*memory).cache.Flush() || flushed
		}
		if !flushed || try == maxTries {
			return made, explainShortage(err)
		}
	}
}

// explainShortage adds the usual cause to an error that says only "no memory".
func explainShortage(err error) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	return fmt.Errorf("%w: the locked-memory limit (RLIMIT_MEMLOCK) is %d bytes (%d KiB); raise it with ulimit -l", err, limit.Cur, limit.Cur>>10)
}
