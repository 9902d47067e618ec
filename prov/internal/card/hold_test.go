package card

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/util/mrcache"
)

func TestHoldEndsItsEntryAndIsReused(t *testing.T) {
	cache, err := mrcache.New(mrcache.Config[int]{
		Register:   func([]byte, mrcache.Access) (int, error) { return 0, nil },
		Deregister: func(int) error { return nil },
	})
	require.NoError(t, err)
	buf := make([]byte, 4096)
	hold := func(spare **Hold[int]) *Hold[int] {
		e, err := cache.Hold(buf, 0)
		require.NoError(t, err)
		return NewHold(cache, e, spare)
	}

	var spare *Hold[int]
	first := hold(&spare)
	require.NoError(t, first.Close())
	again, other, alone := hold(&spare), hold(&spare), hold(nil)
	require.Same(t, first, again)
	require.NotSame(t, again, other)
	require.Equal(t, 3, cache.Stats().InUse)

	for _, h := range []*Hold[int]{again, other, alone} {
		require.NoError(t, h.Close())
	}
	require.NoError(t, cache.Close())
	runtime.KeepAlive(buf)
}
