//go:build verbs && cgo

package verbs

import (
	"errors"
	"sync"
	"syscall"

	"github.com/weft-fabric/weft/prov/internal/card"
)

// Registered memory and, on most cards, queues count towards the process's limit of
// locked memory. Idle entries of its caches give way to all of them.

// memories has each *memory that is open.
var memories sync.Map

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
			return made, card.ExplainShortage(err)
		}
	}
}
