package dispatch_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/dispatch"
)

func TestManyCallers(t *testing.T) {
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		for _, manual := range []bool{false, true} {
			qc, ec := fabric.CQConfig{ManualProgress: manual}, fabric.EndpointConfig{SendQueue: 1}
			a, b := newNode(t, p, qc, ec), newNode(t, p, qc, ec)
			introduce(t, a, b)
			da, db := a.dispatcher(t, dispatch.Config{}), b.dispatcher(t, dispatch.Config{})
			var wg sync.WaitGroup
			for tag := range uint64(32) {
				size := 1 + 1000*int(tag)
				wg.Go(func() {
					for i := range 30 {
						out, in := bytes.Repeat([]byte{byte(i) + byte(tag)}, size), make([]byte, size)
						assert.NoError(t, da.Send(t.Context(), out, fabric.SendOp{To: a.peer, Tag: tag}))
						c, err := da.Recv(t.Context(), in, fabric.RecvOp{From: a.peer, Tag: tag, Context: 7})
						assert.NoError(t, err)
						assert.Equal(t, fabric.Completion{Op: fabric.OpRecv, Context: 7, Peer: a.peer, Tag: tag, Len: size, Size: size}, c)
						assert.True(t, bytes.Equal(out, in))
					}
				})
				wg.Go(func() {
					buf := make([]byte, size)
					for range 30 {
						c, err := db.Recv(t.Context(), buf, fabric.RecvOp{Tag: tag})
						assert.NoError(t, err)
						assert.NoError(t, db.Send(t.Context(), buf, fabric.SendOp{To: c.Peer, Tag: tag}))
					}
				})
			}
			wg.Wait()
			wg.Go(func() { assert.NoError(t, a.ep.Close()) })
			assert.NoError(t, b.ep.Close())
			wg.Wait()
		}
	})
}

func TestRemoteAccess(t *testing.T) {
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		a, b := pair(t, p, smallest)
		ended := make(chan fabric.Completion, 1)
		d := a.dispatcher(t, dispatch.Config{Handler: func(_ context.Context, c fabric.Completion) { ended <- c }})
		region, err := b.ep.Register(fabric.Bytes(make([]uint64, 1)), fabric.RegionConfig{Access: fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteAtomic})
		require.NoError(t, err)
		ctx, got := t.Context(), make([]uint64, 1)
		at := fabric.RMAOp{Peer: a.peer, Region: region.Handle(), Context: 5}
		add := fabric.AtomicOp{Peer: a.peer, Region: region.Handle(), Kind: fabric.AtomicAdd, Type: fabric.Uint64, Context: 5}

		require.NoError(t, d.Write(ctx, fabric.Bytes([]uint64{40}), at))
		require.NoError(t, d.Atomic(ctx, fabric.Bytes([]uint64{2}), add))
		require.NoError(t, d.Read(ctx, fabric.Bytes(got), at))
		require.EqualValues(t, 42, got[0])

		posted := func(err error, op fabric.Op) {
			require.NoError(t, err)
			c := <-ended
			require.NoError(t, c.Err)
			require.Equal(t, op, c.Op)
			require.EqualValues(t, 5, c.Context)
		}
		posted(d.PostWrite(ctx, fabric.Bytes([]uint64{7}), at), fabric.OpWrite)
		posted(d.PostAtomic(ctx, fabric.Bytes([]uint64{2}), add), fabric.OpAtomic)
		posted(d.PostRead(ctx, fabric.Bytes(got), at), fabric.OpRead)
		require.EqualValues(t, 9, got[0])

		at.Offset = 1
		require.ErrorIs(t, d.Read(ctx, fabric.Bytes(got), at), fabric.ErrOutOfRange)
	})
}

// Both sides give up at random moments, and at once reuse their buffers.
func TestCancellationLosesNothing(t *testing.T) {
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		a, b := pair(t, p, fabric.EndpointConfig{})
		da, db := a.dispatcher(t, dispatch.Config{}), b.dispatcher(t, dispatch.Config{})
		const messages = 400
		size := func(i int) int { return []int{64, 64, 64, 256 << 10}[i%4] }
		persist := func(random *rand.Rand, call func(context.Context) error) (cancelled int) {
			for ; ; cancelled++ {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.IntN(100*(1+cancelled)))*time.Microsecond)
				err := call(ctx)
				cancel()
				if err == nil || !assert.ErrorIs(t, err, context.DeadlineExceeded) {
					return cancelled
				}
			}
		}
		var wg sync.WaitGroup
		wg.Go(func() {
			random := rand.New(rand.NewPCG(1, 1))
			for i := range messages {
				persist(random, func(ctx context.Context) error {
					buf := bytes.Repeat([]byte{byte(i)}, size(i))
					defer clear(buf)
					return da.Send(ctx, buf, fabric.SendOp{To: a.peer, Data: uint64(i)})
				})
			}
		})
		random, buf, cancelled := rand.New(rand.NewPCG(2, 2)), make([]byte, 256<<10), 0
		for i := range messages {
			cancelled += persist(random, func(ctx context.Context) error {
				clear(buf[:64])
				c, err := db.Recv(ctx, buf, fabric.RecvOp{})
				if err == nil {
					assert.EqualValues(t, i, c.Data)
					assert.Equal(t, size(i), bytes.Count(buf[:c.Len], []byte{byte(i)}))
				}
				return err
			})
		}
		wg.Wait()
		require.NotZero(t, cancelled)
	})
}

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// Over a provider without requests, a blocking call needs a place in the queue.
func TestCancelWhileWaitingForRoom(t *testing.T) {
	a, b := pair(t, released, smallest)
	ended := make(chan fabric.Completion, 1)
	da := a.dispatcher(t, dispatch.Config{Handler: func(_ context.Context, c fabric.Completion) { ended <- c }})
	db := b.dispatcher(t, dispatch.Config{})
	require.NoError(t, da.PostRecv(t.Context(), nil, fabric.RecvOp{Tag: 1, Context: 9}))
	require.NoError(t, db.Send(t.Context(), []byte("kept"), fabric.SendOp{To: b.peer}))

	buf := make([]byte, 3)
	_, err := da.Recv(briefly(t), buf, fabric.RecvOp{})
	require.ErrorIs(t, err, context.DeadlineExceeded)

	require.NoError(t, da.Cancel(9))
	c, err := da.Recv(t.Context(), buf, fabric.RecvOp{})
	require.ErrorIs(t, err, fabric.ErrTruncated)
	require.Equal(t, "kep", string(buf))
	require.Equal(t, 4, c.Size)
	require.ErrorIs(t, (<-ended).Err, fabric.ErrCanceled)
}

// A sleeperContext tells when a call is about to sleep: only then does it need Done.
type sleeperContext struct {
	context.Context
	asleep func()
}

func (c sleeperContext) Done() <-chan struct{} {
	c.asleep()
	return c.Context.Done()
}

// startBlocked runs call in a goroutine of wg, and returns once it has blocked.
func startBlocked(t *testing.T, wg *sync.WaitGroup, call func(context.Context)) {
	asleep := make(chan struct{})
	wg.Go(func() { call(sleeperContext{t.Context(), sync.OnceFunc(func() { close(asleep) })}) })
	<-asleep
}

// There is room for one receive, so some of the calls wait for room.
func TestBlockedCallsEnd(t *testing.T) {
	for name, test := range map[string]struct {
		end  func(d *dispatch.Dispatcher, a, b *node) error
		want error
	}{
		"dispatcher closed": {func(d *dispatch.Dispatcher, _, _ *node) error { return d.Close() }, fabric.ErrClosed},
		"endpoint closed":   {func(_ *dispatch.Dispatcher, a, _ *node) error { _ = a.ep.Close(); return nil }, fabric.ErrClosed},
		"peer gone":         {func(_ *dispatch.Dispatcher, _, b *node) error { return b.ep.Close() }, fabric.ErrPeerLost},
	} {
		t.Run(name, func(t *testing.T) {
			eachProvider(t, func(t *testing.T, p fabric.Provider) {
				a, b := pair(t, p, smallest)
				d := a.dispatcher(t, dispatch.Config{})
				var wg sync.WaitGroup
				for range 5 {
					startBlocked(t, &wg, func(ctx context.Context) {
						_, err := d.Recv(ctx, nil, fabric.RecvOp{From: a.peer})
						assert.ErrorIs(t, err, test.want)
					})
				}
				require.NoError(t, test.end(d, a, b))
				wg.Wait()
			})
		})
	}
}

func TestPostWaitsForRoom(t *testing.T) {
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		a, _ := pair(t, p, smallest)
		ended := make(chan fabric.Completion, 4)
		d := a.dispatcher(t, dispatch.Config{Handler: func(_ context.Context, c fabric.Completion) { ended <- c }})
		var wg sync.WaitGroup
		startPost := func(id uint64, want error) {
			startBlocked(t, &wg, func(ctx context.Context) {
				assert.ErrorIs(t, d.PostRecv(ctx, nil, fabric.RecvOp{Context: id}), want)
			})
		}
		require.NoError(t, d.PostRecv(t.Context(), nil, fabric.RecvOp{Context: 1}))
		require.ErrorIs(t, d.PostRecv(briefly(t), nil, fabric.RecvOp{Context: 2}), context.DeadlineExceeded)

		startPost(3, fabric.ErrCanceled)
		startPost(4, nil)
		require.NoError(t, errors.Join(d.Cancel(3), d.Cancel(1)))
		wg.Wait()

		startPost(5, fabric.ErrClosed)
		require.NoError(t, d.Close())
		wg.Wait()
		require.Equal(t, []uint64{1, 4}, []uint64{(<-ended).Context, (<-ended).Context}, "only these were posted")
		require.NoError(t, d.Wait(t.Context()))
		require.Empty(t, ended)
	})
}

// The first send has no receive, and so keeps the only place in the queue.
func TestCloseEndsASendThatWaitsForRoom(t *testing.T) {
	for name, flags := range map[string]fabric.Flags{"plain": 0, "inject": fabric.Inject} {
		t.Run(name, func(t *testing.T) {
			eachProvider(t, func(t *testing.T, p fabric.Provider) {
				a, b := pair(t, p, smallest)
				d := a.dispatcher(t, dispatch.Config{Handler: func(context.Context, fabric.Completion) {}})
				defer func() { _ = b.ep.Close() }() // so that a has nothing to linger over
				require.NoError(t, a.ep.Send(make([]byte, 1<<20), fabric.SendOp{To: a.peer}))
				var wg sync.WaitGroup
				startBlocked(t, &wg, func(ctx context.Context) {
					assert.ErrorIs(t, d.PostSend(ctx, nil, fabric.SendOp{To: a.peer, Flags: flags}), fabric.ErrClosed)
				})
				require.NoError(t, d.Close())
				wg.Wait()
			})
		})
	}
}

func TestCancelSparesBlockingCalls(t *testing.T) {
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		a, b := pair(t, p, fabric.EndpointConfig{})
		d := a.dispatcher(t, dispatch.Config{})
		var wg sync.WaitGroup
		startBlocked(t, &wg, func(ctx context.Context) {
			_, err := d.Recv(ctx, nil, fabric.RecvOp{Context: 7})
			assert.NoError(t, err)
		})
		require.ErrorIs(t, d.Cancel(7), fabric.ErrNotFound)
		require.ErrorIs(t, d.Cancel(dispatch.MaxContext+1), fabric.ErrNotFound)
		require.NoError(t, b.ep.Send(nil, fabric.SendOp{To: b.peer}))
		wg.Wait()
	})
}

func TestBadArguments(t *testing.T) {
	a, _ := pair(t, sockets.Provider(), fabric.EndpointConfig{})
	for _, cfg := range []dispatch.Config{{MaxBlocked: -1}, {StallTimeout: -1}, {ReportLoss: true}, {Channel: -1}} {
		_, err := dispatch.New(a.ep, cfg)
		require.ErrorIs(t, err, fabric.ErrInvalid)
	}
	_, err := dispatch.New(nil, dispatch.Config{})
	require.ErrorIs(t, err, fabric.ErrInvalid)

	ctx, d := t.Context(), a.dispatcher(t, dispatch.Config{})
	counter, err := a.ep.OpenCounter()
	require.NoError(t, err)
	for _, op := range []fabric.SendOp{{Flags: fabric.Quiet}, {Flags: fabric.Inject}, {Counter: counter}, {Flags: fabric.Detach}, {Request: fabric.UnsupportedRequest{}}} {
		op.To = a.peer
		require.ErrorIs(t, d.Send(ctx, nil, op), fabric.ErrInvalid)
	}
	require.ErrorIs(t, d.Send(ctx, nil, fabric.SendOp{To: 999}), fabric.ErrBadPeer)
	require.ErrorIs(t, d.PostSend(ctx, nil, fabric.SendOp{To: a.peer}), fabric.ErrInvalid)
	d = a.dispatcher(t, dispatch.Config{Channel: 1, Handler: func(context.Context, fabric.Completion) {}})
	require.ErrorIs(t, d.PostRecv(ctx, nil, fabric.RecvOp{Context: dispatch.MaxContext + 1}), fabric.ErrInvalid)
	require.Zero(t, a.ep.Stats().Sends)
}

func TestLoneCallerAllocatesNothing(t *testing.T) {
	_, ping := startPingPong(t, "dispatch")
	require.Zero(t, testing.AllocsPerRun(500, ping))
}
