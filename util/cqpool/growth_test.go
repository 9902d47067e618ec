package cqpool_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/util/cqpool"
)

func TestGrowth(t *testing.T) {
	var sizes []int
	pool, err := cqpool.New(cqpool.Config[int]{
		Device: t.Name(), Vectors: 1, MaxEntries: 100, CQEntries: 10, Growth: 4, Batch: 1,
		Create:  func(entries, _ int) (int, error) { sizes = append(sizes, entries); return entries, nil },
		Destroy: func(int) error { return nil },
	})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pool.Close()) })
	for range 16 {
		lease, err := pool.Get(cqpool.Request{Entries: 10})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, pool.Put(lease)) })
	}
	require.Equal(t, []int{10, 40, 100, 100}, sizes)
}
