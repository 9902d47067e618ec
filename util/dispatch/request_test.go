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

// The receives and sends that block first are the last to be matched.
func TestBlockedCallsTakeNoPlaceInAQueue(t *testing.T) {
	const calls = 4
	a, b := pair(t, sockets.Provider(), fabric.EndpointConfig{SendQueue: 1, RecvQueue: 1, EagerLimit: 1})
	da, db := a.dispatcher(t, dispatch.Config{}), b.dispatcher(t, dispatch.Config{})
	const size = 64 << 10
	var wg sync.WaitGroup
	for tag := range uint64(calls) {
		startBlocked(t, &wg, func(ctx context.Context) {
			_, err := da.Recv(ctx, nil, fabric.RecvOp{Tag: tag})
			assert.NoError(t, err)
		})
		startBlocked(t, &wg, func(ctx context.Context) {
			assert.NoError(t, da.Send(ctx, make([]byte, size), fabric.SendOp{To: a.peer, Tag: tag}))
		})
	}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	for i := range uint64(calls) {
		tag := calls - 1 - i
		require.NoError(t, db.Send(ctx, nil, fabric.SendOp{To: b.peer, Tag: tag, Flags: fabric.Delivered}))
		require.Zero(t, a.ep.Stats().Unexpected, "the receive was not posted")
		_, err := db.Recv(ctx, make([]byte, size), fabric.RecvOp{Tag: tag})
		require.NoError(t, err)
	}
	wg.Wait()
}

// A watchedEndpoint counts the runs of its channels' handlers.
type watchedEndpoint struct {
	fabric.Endpoint
	runs atomic.Int64
}

func (e *watchedEndpoint) OpenChannel(cfg fabric.ChannelConfig) (fabric.Channel, error) {
	handler := cfg.Handler
	cfg.Handler = func(c fabric.Completion) {
		e.runs.Add(1)
		handler(c)
	}
	return e.Endpoint.OpenChannel(cfg)
}

func TestBlockingCallsRunNoHandler(t *testing.T) {
	a, b := pair(t, sockets.Provider(), fabric.EndpointConfig{})
	watched := &watchedEndpoint{Endpoint: a.ep}
	a.ep = watched
	da, db := a.dispatcher(t, dispatch.Config{}), b.dispatcher(t, dispatch.Config{})
	require.NoError(t, da.Send(t.Context(), nil, fabric.SendOp{To: a.peer}))
	require.NoError(t, db.Send(t.Context(), nil, fabric.SendOp{To: b.peer}))
	_, err := da.Recv(t.Context(), nil, fabric.RecvOp{})
	require.NoError(t, err)
	require.Zero(t, watched.runs.Load())
}
