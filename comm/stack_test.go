package comm

import (
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// Between two deferred calls, and while a panic is printed, only the runtime's frames are above the panic's.
func TestAPanicIsSeenWhileOnlyTheRuntimeRuns(t *testing.T) {
	var begun, ended atomic.Bool
	go func() {
		defer func() { ended.Store(true); _ = recover() }()
		for range 100_000 {
			defer runtime.Gosched()
		}
		defer begun.Store(true)
		panic("a test")
	}()
	for !ended.Load() {
		if begun.Load() && !somePanic() {
			require.True(t, ended.Load(), "the panic was missed")
		}
	}
}
