package mrcache_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/memtest"
	"github.com/weft-fabric/weft/util/monitor"
)

func TestHoldIsFoundPastTheLimits(t *testing.T) {
	for name, cfg := range map[string]config{"off": {MaxEntries: new(0)}, "too long": {MaxBytes: 100}} {
		t.Run(name, func(t *testing.T) {
			f, buf := open(t, cfg), buffers(t, 1, 4096)[0]
			held, err := f.Hold(buf, 0)
			require.NoError(t, err)
			require.False(t, f.Shared(held))
			e, err := f.Search(buf[10:], 0)
			require.NoError(t, err)
			require.True(t, f.Shared(held))
			require.NoError(t, f.Delete(e))
			require.EqualValues(t, 1, f.Stats().Registrations)
			require.NoError(t, f.Delete(held))
			require.Zero(t, f.Stats().Entries)
		})
	}
}

func TestHoldPastTheLimitsLeavesRoomForOthers(t *testing.T) {
	f, small := open(t, config{MaxBytes: 100}), buffers(t, 1, 64)[0]
	held, err := f.Hold(buffers(t, 1, 4096)[0], 0)
	require.NoError(t, err)
	require.Same(t, f.use(small), f.use(small))
	require.NoError(t, f.Delete(held))
}

func TestDisownedMemoryIsNotShared(t *testing.T) {
	heapOnly, err := monitor.Open(monitor.Config{Mode: monitor.HeapOnly})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, heapOnly.Close()) })
	f, buf := open(t, config{Monitor: heapOnly}), memtest.Fenced(t, 1)
	e, err := f.Search(buf, 0)
	require.NoError(t, err)
	require.Same(t, e.Handle(), f.use(buf))
	f.Disown(e)
	require.NotSame(t, e.Handle(), f.use(buf))
	require.NoError(t, f.Delete(e))
}
