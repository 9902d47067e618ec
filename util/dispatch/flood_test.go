package dispatch_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/dispatch"
)

// The handler is slow, and each inject leaves an error for it.
func TestInjectsToADeadPeerAreHeldBack(t *testing.T) {
	const bound, batch = 1 << 14, 1 << 10
	a, b := pair(t, sockets.Provider(), fabric.EndpointConfig{})
	require.NoError(t, b.ep.Close())
	inject := fabric.SendOp{To: a.peer, Flags: fabric.Inject}
	slow, resume := context.WithCancel(t.Context())
	var handled atomic.Int64
	var d *dispatch.Dispatcher
	d = a.dispatcher(t, dispatch.Config{Handler: func(ctx context.Context, c fabric.Completion) {
		<-slow.Done()
		assert.ErrorIs(t, c.Err, fabric.ErrPeerLost)
		if handled.Add(1) == 1 {
			assert.NoError(t, d.PostSend(ctx, nil, inject), "the handler itself is not held back")
		}
	}})
	// Handlers run in order, so this one tells that the dispatcher has all earlier errors.
	caughtUp := make(chan struct{})
	marker, err := a.ep.OpenChannel(fabric.ChannelConfig{Number: 1, Handler: func(fabric.Completion) { caughtUp <- struct{}{} }})
	require.NoError(t, err)
	post := func(n int) {
		for range n {
			require.NoError(t, d.PostSend(t.Context(), nil, inject))
		}
		_ = a.ep.Flush(t.Context(), a.peer) // fails like the injects, unless they have ended
		require.NoError(t, marker.Post(fabric.Completion{}))
		<-caughtUp
	}
	for range bound / batch {
		post(batch)
	}
	require.NoError(t, d.PostSend(t.Context(), nil, fabric.SendOp{To: a.peer}), "only quiet posts are held back")
	require.NoError(t, d.PostSend(t.Context(), nil, fabric.SendOp{To: a.peer}))
	post(0)
	require.ErrorIs(t, d.PostSend(briefly(t), nil, inject), context.DeadlineExceeded)

	var wg sync.WaitGroup
	startBlocked(t, &wg, func(ctx context.Context) { assert.NoError(t, d.PostSend(ctx, nil, inject)) })
	resume()
	wg.Wait()
	post(0)
	require.NoError(t, d.Wait(t.Context()))
	require.EqualValues(t, bound+4, handled.Load())
}

func TestBacklogOfCompletionsIsGivenBack(t *testing.T) {
	const completions = 100_000
	slow, resume := context.WithCancel(t.Context())
	var handled sync.WaitGroup
	handled.Add(completions)
	l := newLoop(t, dispatch.Config{Handler: func(context.Context, fabric.Completion) {
		<-slow.Done()
		handled.Done()
	}})
	before := testenv.LiveHeap()
	for range completions {
		require.NoError(t, l.PostSend(t.Context(), nil, fabric.SendOp{To: l.self}))
		_, err := l.Recv(t.Context(), nil, fabric.RecvOp{})
		require.NoError(t, err)
	}
	resume()
	handled.Wait()
	require.Less(t, testenv.LiveHeap()-before, 2<<20)
}
