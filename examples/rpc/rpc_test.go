package main

import (
	"bytes"
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/fabric"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func eachProvider(t *testing.T, test func(*testing.T, fabric.Hints)) {
	for _, provider := range []string{"sockets", "auto"} {
		t.Run(provider, func(t *testing.T) {
			test(t, fabric.Hints{Provider: provider, Config: fabric.DomainConfig{Interface: "lo"}})
		})
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	require.Eventually(t, done, 30*time.Second, time.Millisecond, what)
}

func TestClientsComeAndGo(t *testing.T) {
	eachProvider(t, func(t *testing.T, hints fabric.Hints) {
		s, err := listen(hints, "127.0.0.1:0", "barley", map[string]procedure{"upper": upper})
		require.NoError(t, err)
		for _, repeats := range []int{0, 1, 1000, 400_000} {
			c := &client{hints: hints, server: s.ep.Name()}
			data := bytes.Repeat([]byte("weft, 1"), repeats)
			changed, err := c.call(t.Context(), "upper", nil, data)
			require.NoError(t, err)
			require.Equal(t, strconv.Itoa(4*repeats), string(changed))
			require.True(t, bytes.Equal(bytes.Repeat([]byte("WEFT, 1"), repeats), data))
			_, err = c.call(t.Context(), "lower", nil, nil)
			require.EqualError(t, err, `no procedure "lower"`)
			_, err = c.call(t.Context(), "upper", make([]byte, maxMessage), nil)
			require.ErrorContains(t, err, "as bulk data")
			c.close()
		}
		stranger := &client{hints: hints, server: s.ep.Name().WithKey("rye")}
		_, err = stranger.call(t.Context(), "upper", nil, nil)
		require.ErrorIs(t, err, fabric.ErrNotAdmitted)
		stranger.close()
		eventually(t, "the clients are forgotten", func() bool { return len(s.ep.PeerStats()) == 1 })
		require.NoError(t, s.shutdown(t.Context()))
	})
}

func TestDeadlineReachesTheServerAndRevokesTheBulk(t *testing.T) {
	eachProvider(t, func(t *testing.T, hints fabric.Hints) {
		gaveUp, pushed := make(chan struct{}), make(chan error)
		s, err := listen(hints, "127.0.0.1:0", "", map[string]procedure{"late": func(ctx context.Context, c *call) ([]byte, error) {
			<-ctx.Done()
			<-gaveUp
			pushed <- c.push(context.WithoutCancel(ctx), []byte("late"), 0)
			return []byte("late"), nil
		}})
		require.NoError(t, err)
		c, bulk := &client{hints: hints, server: s.ep.Name()}, []byte("mine")
		_, err = c.call(t.Context(), "", nil, nil)
		require.NoError(t, err)

		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		_, err = c.call(ctx, "late", nil, bulk)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		close(gaveUp)
		require.ErrorIs(t, <-pushed, fabric.ErrBadKey)
		require.Equal(t, "mine", string(bulk))
		eventually(t, "the late reply is dropped", func() bool { return c.current.ep.Stats().Discarded == 1 })
		c.close()
		require.NoError(t, s.shutdown(t.Context()))
	})
}

func TestRestartLosesAndRepeatsNothing(t *testing.T) {
	eachProvider(t, func(t *testing.T, hints fabric.Hints) {
		var ran [2]atomic.Int64
		started, release := make(chan struct{}), make(chan struct{})
		procedures := func(generation int) map[string]procedure {
			return map[string]procedure{
				"count": func(context.Context, *call) ([]byte, error) { ran[generation].Add(1); return nil, nil },
				"slow": func(ctx context.Context, c *call) ([]byte, error) {
					close(started)
					<-release
					return upper(ctx, c)
				},
			}
		}
		old, err := listen(hints, "127.0.0.1:0", "", procedures(0))
		require.NoError(t, err)
		c := &client{hints: hints, server: old.ep.Name()}

		var callers sync.WaitGroup
		var called atomic.Int64
		callers.Go(func() {
			bulk := []byte("across")
			_, err := c.call(t.Context(), "slow", nil, bulk)
			assert.NoError(t, err)
			assert.Equal(t, "ACROSS", string(bulk))
		})
		for range 4 {
			callers.Go(func() {
				for ran[1].Load() < 100 {
					if _, err := c.call(t.Context(), "count", nil, nil); !assert.NoError(t, err) {
						return
					}
					called.Add(1)
				}
			})
		}
		<-started
		eventually(t, "calls to the old server", func() bool { return ran[0].Load() >= 100 })
		drained := make(chan error, 1)
		go func() { drained <- old.shutdown(t.Context()) }()
		var next *server
		eventually(t, "the address is free", func() bool {
			next, err = listen(hints, c.server.String(), "", procedures(1))
			return err == nil
		})
		eventually(t, "calls to the successor", func() bool { return ran[1].Load() >= 100 })
		require.Empty(t, drained, "a call is still running there")
		close(release)
		callers.Wait()
		require.NoError(t, <-drained)
		require.Equal(t, called.Load(), ran[0].Load()+ran[1].Load())
		c.close()
		require.NoError(t, next.shutdown(t.Context()))
	})
}

func TestShutdownCutsOffAtItsDeadline(t *testing.T) {
	eachProvider(t, func(t *testing.T, hints fabric.Hints) {
		draining, giveUp := context.WithCancel(t.Context())
		s, err := listen(hints, "127.0.0.1:0", "", map[string]procedure{"stuck": func(ctx context.Context, _ *call) ([]byte, error) {
			giveUp()
			<-ctx.Done()
			return nil, errors.New("cut off")
		}})
		require.NoError(t, err)
		var server sync.WaitGroup
		server.Go(func() {
			<-draining.Done()
			assert.ErrorContains(t, s.shutdown(draining), "cut off 1 clients")
		})
		c := &client{hints: hints, server: s.ep.Name()}
		_, err = c.call(t.Context(), "stuck", nil, nil)
		require.Error(t, err)
		c.close()
		server.Wait()
	})
}
