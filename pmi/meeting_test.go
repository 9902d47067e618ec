package pmi

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/pmiwire"
	"github.com/weft-fabric/weft/internal/testenv"
)

// meet connects one rank for each list of variables, all with those of shared too.
func meet(t *testing.T, shared string, ranks ...string) ([]*Client, []error) {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	clients, errs := make([]*Client, len(ranks)), make([]error, len(ranks))
	var all sync.WaitGroup
	for i, own := range ranks {
		all.Go(func() {
			if clients[i], errs[i] = connectWith(ctx, own+" WEFT_JOB_KEY=secret "+shared); errs[i] == nil {
				t.Cleanup(func() { assert.NoError(t, clients[i].Close()) })
			}
		})
	}
	all.Wait()
	return clients, errs
}

const pair = "WEFT_RENDEZVOUS=127.0.0.1:7000 WEFT_SIZE=2"

func barrier(t *testing.T, clients []*Client) {
	var all sync.WaitGroup
	for _, c := range clients {
		all.Go(func() { assert.NoError(t, c.Barrier(t.Context())) })
	}
	all.Wait()
}

func TestValuesShowAfterABarrier(t *testing.T) {
	if !testenv.Isolate(t) {
		return
	}
	ctx := t.Context()
	c, errs := meet(t, pair, "WEFT_RANK=0", "WEFT_RANK=1")
	require.Equal(t, []error{nil, nil}, errs)
	for round, value := range [][]byte{{}, noise(1, MaxValueSize)} {
		key := fmt.Sprint("k", round)
		require.NoError(t, c[1].Put(ctx, key, value))
		require.ErrorContains(t, c[1].Put(ctx, key, nil), "duplicate")
		for _, c := range c {
			_, err := c.Get(ctx, key)
			require.ErrorIs(t, err, ErrNotFound)
		}
		barrier(t, c)
		for _, c := range c {
			got, err := c.Get(ctx, key)
			require.NoError(t, err)
			require.Equal(t, value, got)
		}
	}

	var err error
	for i := 0; err == nil; i++ {
		require.Less(t, i, pmiwire.MaxBatch/MaxValueSize)
		err = c[1].Put(ctx, fmt.Sprint("big", i), make([]byte, MaxValueSize))
	}
	require.ErrorContains(t, err, "limit")
	barrier(t, c)

	require.NoError(t, c[1].Abort(ctx, 9))
	<-c[0].Aborted()
	rank, status := c[0].AbortStatus()
	require.Equal(t, []int{1, 9}, []int{rank, status})
}

func TestBadVariableReachesTheOthers(t *testing.T) {
	t.Parallel()
	if !testenv.Isolate(t) {
		return
	}
	for i, bad := range []struct{ zero, one, want string }{
		{"WEFT_RANK=0", "WEFT_RANK=one", `WEFT_RANK="one"`},
		{"WEFT_RANK=0", "WEFT_RANK=2", "rank 2: WEFT_RANK=2"},
		{"WEFT_RANK=0 WEFT_SIZE=two", "WEFT_RANK=1", `rank 0: WEFT_SIZE="two"`},
	} {
		_, errs := meet(t, fmt.Sprintf("WEFT_RENDEZVOUS=127.0.0.1:%d %s", 7001+i, pair), bad.zero, bad.one)
		for _, err := range errs {
			assert.ErrorContains(t, err, bad.want)
		}
	}
}

func TestJoinTimeoutNamesWhoIsMissing(t *testing.T) {
	if !testenv.Isolate(t) {
		return
	}
	t.Setenv("WEFT_JOIN_TIMEOUT", "50 ms")
	for rank, want := range []string{"rank 1 never came", "rank 0 never came"} {
		_, errs := meet(t, pair, fmt.Sprint("WEFT_RANK=", rank))
		require.ErrorContains(t, errs[0], want)
		require.ErrorContains(t, errs[0], "WEFT_JOIN_TIMEOUT (50ms)")
	}
}

// torchrun's store holds MASTER_PORT, and waits for its clients to speak.
func TestMasterPortIsTaken(t *testing.T) {
	t.Parallel()
	if !testenv.Isolate(t) {
		return
	}
	store, err := net.Listen("tcp", ":29500")
	require.NoError(t, err)
	defer func() { assert.NoError(t, store.Close()) }()
	c, errs := meet(t, "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=3", "RANK=0", "RANK=1", "RANK=2")
	require.Equal(t, []error{nil, nil, nil}, errs)
	barrier(t, c)
}
