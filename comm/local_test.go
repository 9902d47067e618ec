package comm

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
)

// Under -race this also shows that a collective orders what the ranks do.
func TestRunLocal(t *testing.T) {
	seen := make([]int, 5)
	require.NoError(t, RunLocal(patient(t), len(seen), func(ctx context.Context, c *Comm) error {
		seen[c.Rank()] = c.Rank()
		host, err := c.SplitByHost(ctx)
		return errors.Join(err, expect("all", seen, []int{0, 1, 2, 3, 4}), expect("on this host", host.Size(), 5))
	}))
	require.ErrorIs(t, RunLocal(patient(t), 0, nil), fabric.ErrInvalid)
	require.ErrorIs(t, Config{Provider: "pigeon"}.RunLocal(patient(t), 2, nil), fabric.ErrNoProvider)
}

func TestRunLocalGivesTheFirstFailure(t *testing.T) {
	trouble := errors.New("the real cause")
	for status, fail := range map[int]func(*Comm) error{
		1: func(*Comm) error { return trouble },
		2: func(c *Comm) error { defer func() { _ = c.Close() }(); panic(trouble) },
		7: func(c *Comm) error { c.Abort(7, trouble); return nil },
	} {
		err := RunLocal(patient(t), 4, func(_ context.Context, c *Comm) error {
			if c.Rank() == 2 {
				return fail(c)
			}
			_, err := Recv[byte](context.Background(), c, nil, (c.Rank()+2)%4, 0) // 1 and 3 wait for each other
			return err
		})
		require.ErrorIs(t, err, trouble)
		require.Regexp(t, "^rank 2: ", err.Error())
		require.Equal(t, status, statusFor(err))
	}
}

func TestWorldOverTheCallersEndpoints(t *testing.T) {
	const size = 3
	l := &localJob{values: make([][]byte, size), missing: size, exchanged: make(chan struct{})}
	var wg sync.WaitGroup
	left := make(chan struct{})
	for rank := range size {
		node := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
		cfg := Config{Over: node.Endpoint, Endpoint: fabric.EndpointConfig{Addresses: node.Addresses}, Startup: &Startup{
			Rank: rank, Size: size, Exchange: func(ctx context.Context, own []byte) ([][]byte, error) { return l.exchange(ctx, rank, own) },
		}}
		wg.Go(func() {
			ctx, k := patient(t), new(checker)
			world, err := cfg.Join(ctx)
			if err != nil {
				t.Error(err)
				return
			}
			ep, peers := world.Endpoint()
			k.equal("the same endpoint", ep == node.Endpoint, true)
			if rank == 0 {
				k.ok(world.Close())
				close(left)
			} else {
				<-left
			}
			if rank == 2 { // which is not next to rank 0, and has no link to it
				_, err = Recv[byte](ctx, world, nil, 0, 0)
				k.fails(err, fabric.ErrPeerLost, "rank 0", "left")
			}
			k.ok(world.Close())
			node.Finish(node.StartSend(peers[(rank+1)%size], 1, nil), node.StartRecv(peers[(rank+2)%size], 1, nil))
			_, err = cfg.Join(ctx)
			k.fails(err, fabric.ErrBusy, "another job")
			if err := k.err(); err != nil {
				t.Errorf("rank %d: %v", rank, err)
			}
		})
	}
	wg.Wait()
}

func TestWrongSettings(t *testing.T) {
	returning := func(values ...[]byte) *Startup {
		return &Startup{Size: 1, Exchange: func(context.Context, []byte) ([][]byte, error) { return values, nil }}
	}
	for says, cfg := range map[string]Config{
		"rank 2 of 2":         {Startup: &Startup{Rank: 2, Size: 2}},
		"returned 0 values":   {Startup: returning()},
		"the value of rank 0": {Startup: returning([]byte("x"))},
		"own value":           {Startup: returning(cardOn(t, 1, 1).appendTo(nil))},
		"Addresses":           {Over: fabric.UnsupportedEndpoint{}},
		"WEFT_PROFILE":        {Profile: filepath.Join(t.TempDir(), "no", "such")},
	} {
		_, err := cfg.Join(patient(t))
		require.ErrorIs(t, err, fabric.ErrInvalid)
		require.ErrorContains(t, err, says)
	}
	for _, variable := range []string{"WEFT_REPORT_AFTER", "WEFT_REDUCE_ORDER"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "soon")
			_, err := Join(patient(t))
			require.ErrorContains(t, err, variable)
		})
	}
	t.Setenv("WEFT_REDUCE_ORDER", " Hosts ")
	_, world := alone(t, Config{})
	require.True(t, world.job.hostOrder)
}

func TestProfileHasEveryCall(t *testing.T) {
	file := filepath.Join(t.TempDir(), "profile.json")
	require.NoError(t, Config{Profile: file}.RunLocal(patient(t), 3, func(ctx context.Context, c *Comm) error {
		sub, err := c.Dup(ctx)
		buf := make([]int, 5)
		return errors.Join(err, Allreduce(ctx, sub, buf, buf, Sum), Broadcast(ctx, c, buf[:1], 0), Broadcast(ctx, c, buf[:2], 0))
	}))
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	var timeline struct {
		TraceEvents []struct {
			Name, Ph string
			Pid      int
			Args     struct{ Bytes int }
		}
	}
	require.NoError(t, json.Unmarshal(text, &timeline))
	calls, bytes := map[int][]string{}, 0
	for _, e := range timeline.TraceEvents {
		calls[e.Pid], bytes = append(calls[e.Pid], e.Name), bytes+e.Args.Bytes
	}
	want := []string{"process_name", "Split", "Allreduce", "Broadcast", "Broadcast", "Close"}
	require.Equal(t, map[int][]string{1: want, 2: want, 3: want}, calls)
	require.Equal(t, 3*8*8, bytes)
}

// With a profile, as with Over, a rank asks before its first message whether the other has closed the world.
func TestAProfiledWorldCarriesMessages(t *testing.T) {
	cfg := Config{Profile: filepath.Join(t.TempDir(), "profile.json")}
	require.NoError(t, errors.Join(launch(t, cfg, 2, checking(func(ctx context.Context, c *Comm, k *checker) {
		for range 10 {
			_, err := Sendrecv[byte, byte](ctx, c, nil, 1-c.Rank(), 0, nil, 1-c.Rank(), 0)
			k.ok(err)
		}
	}))...))
}

func TestAPanicLeavesNoGoroutineOnTheCallersUnlockedEndpoint(t *testing.T) {
	node := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	world, err := Config{Over: node.Endpoint, CQ: unlocked, Endpoint: fabric.EndpointConfig{Addresses: node.Addresses}}.Join(patient(t))
	require.NoError(t, err)
	require.Panics(t, func() {
		defer func() {
			require.NoError(t, world.Close())
			require.Empty(t, world.job.slots.comms())
		}()
		panic("nothing serious")
	})
}
