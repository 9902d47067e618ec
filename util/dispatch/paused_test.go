package dispatch_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/dispatch"
)

// pausedPair links a dispatcher to a peer that runs only inside its own calls.
func pausedPair(t *testing.T, p fabric.Provider) (a, b *node, da, db *dispatch.Dispatcher) {
	a = newNode(t, p, fabric.CQConfig{}, fabric.EndpointConfig{})
	b = newNode(t, p, fabric.CQConfig{ManualProgress: true}, fabric.EndpointConfig{})
	introduce(t, a, b)
	da, db = a.dispatcher(t, dispatch.Config{}), b.dispatcher(t, dispatch.Config{})
	require.NoError(t, db.Send(t.Context(), nil, fabric.SendOp{To: b.peer, Flags: fabric.Delivered}))
	_, err := da.Recv(t.Context(), nil, fabric.RecvOp{})
	require.NoError(t, err)
	return a, b, da, db
}

func TestDeadlinesHoldAgainstAPausedPeer(t *testing.T) {
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		a, b, da, db := pausedPair(t, p)
		big := make([]byte, 1<<20)
		fails := func(unconfirmed bool, call func(context.Context) error) {
			t.Helper()
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			start, err := time.Now(), call(ctx)
			require.Less(t, time.Since(start), time.Second) // far below the peer timeout, with room for a busy host
			require.ErrorIs(t, err, context.DeadlineExceeded)
			if unconfirmed {
				require.ErrorIs(t, err, fabric.ErrUnconfirmed)
			} else {
				require.NotErrorIs(t, err, fabric.ErrUnconfirmed)
			}
		}
		fails(false, func(ctx context.Context) error { return da.Send(ctx, big, fabric.SendOp{To: a.peer, Tag: 1}) })
		fails(true, func(ctx context.Context) error {
			return da.Send(ctx, nil, fabric.SendOp{To: a.peer, Tag: 2, Flags: fabric.Delivered})
		})
		fails(false, func(ctx context.Context) error {
			_, err := da.Call(ctx, big, fabric.SendOp{To: a.peer, Tag: 1}, nil, fabric.RecvOp{Tag: 3})
			return err
		})

		require.NoError(t, db.Send(t.Context(), nil, fabric.SendOp{To: b.peer, Tag: 3}))
		_, err := da.Recv(t.Context(), nil, fabric.RecvOp{Tag: 3})
		require.NoError(t, err, "the failed Call left its receive behind")
		require.Zero(t, a.ep.Stats().LinksLost)
	})
}

func TestCloseSaysThatACallMayTakeEffect(t *testing.T) {
	a, _, da, _ := pausedPair(t, sockets.Provider())
	var wg sync.WaitGroup
	startBlocked(t, &wg, func(ctx context.Context) {
		err := da.Send(ctx, nil, fabric.SendOp{To: a.peer, Flags: fabric.Delivered})
		assert.ErrorIs(t, err, fabric.ErrClosed)
		assert.ErrorIs(t, err, fabric.ErrUnconfirmed)
	})
	require.NoError(t, da.Close())
	wg.Wait()
}

func TestLostSendIsReportedAfterClose(t *testing.T) {
	if testenv.Role(t, "peer", func(parent *testenv.Pipe) {
		n := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
		parent.Say(n.Name())
		parent.Meet()
	}) {
		return
	}
	child := testenv.Start(t, "peer")
	a := newNode(t, sockets.Provider(), fabric.CQConfig{}, fabric.EndpointConfig{})
	peer, err := a.av.Insert(testenv.Hear[fabric.Name](child.Pipe))
	require.NoError(t, err)
	d := a.dispatcher(t, dispatch.Config{Channel: 1})
	require.NoError(t, d.Send(t.Context(), nil, fabric.SendOp{To: peer, Flags: fabric.Delivered}))
	child.Stop()
	require.NoError(t, d.Send(t.Context(), []byte("lost"), fabric.SendOp{To: peer}))
	require.NoError(t, d.Close())
	child.Kill()
	a.awaitNoLinks(t)
	require.ErrorIs(t, a.ep.Flush(t.Context(), fabric.AnyPeer), fabric.ErrUndelivered)
}

func (n *node) awaitNoLinks(t *testing.T) {
	require.Eventually(t, func() bool { return n.ep.Stats().Links == 0 }, testenv.Patience, time.Millisecond)
}

func TestDiscardSparesRepliesThatAreAwaited(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	a, b := pair(t, sockets.Provider(), fabric.EndpointConfig{})
	server, err := serve(ctx, b.ep, make([]byte, 8), func([]byte) []byte { return nil })
	require.NoError(t, err)
	client := a.dispatcher(t, dispatch.Config{})
	require.NoError(t, client.PostRecv(ctx, nil, fabric.RecvOp{Flags: fabric.Discard | fabric.Quiet, Context: 1}))
	for range 100 { // Delivered lets the reply come before the send has ended
		_, err := client.Call(ctx, nil, fabric.SendOp{To: a.peer, Flags: fabric.Delivered}, nil, fabric.RecvOp{})
		require.NoError(t, err)
	}
	require.NoError(t, client.Cancel(1))
	require.NoError(t, server.Close())

	old := newNode(t, released, fabric.CQConfig{}, fabric.EndpointConfig{}).dispatcher(t, dispatch.Config{})
	require.ErrorIs(t, old.PostRecv(ctx, nil, fabric.RecvOp{Flags: fabric.Discard}), fabric.ErrNotSupported)
}
