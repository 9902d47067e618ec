package dispatch_test

import (
	"context"
	"errors"
	"flag"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/dispatch"
)

var full = flag.Bool("full", false, "have the handlers on each side answer 100,000 messages")

// Each side floods the other with requests, whose handlers block to answer.
func TestHandlersAnswerWithFullQueues(t *testing.T) {
	const question, answer = 0, 1
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		messages := 5000 // more than MaxBlocked
		if *full {
			messages = 100_000
		}
		a, b := pair(t, p, smallest)
		var wg sync.WaitGroup
		for _, n := range []*node{a, b} {
			var d *dispatch.Dispatcher
			var seen [2]uint64
			anything := fabric.RecvOp{Ignore: 1}
			wg.Add(2 * messages)
			d = n.dispatcher(t, dispatch.Config{Handler: func(ctx context.Context, c fabric.Completion) {
				if errors.Is(c.Err, fabric.ErrCanceled) {
					return
				}
				defer wg.Done()
				// No lock: handlers that have not blocked never overlap.
				if c.Err != nil || c.Data != seen[c.Tag] {
					t.Errorf("got %+v, want number %d", c, seen[c.Tag])
				}
				seen[c.Tag]++
				assert.NoError(t, d.PostRecv(ctx, nil, anything))
				if c.Tag == question {
					assert.NoError(t, d.Send(ctx, nil, fabric.SendOp{To: c.Peer, Tag: answer, Data: c.Data}))
				}
			}})
			require.NoError(t, d.PostRecv(t.Context(), nil, anything))
			wg.Go(func() {
				for i := range uint64(messages) {
					assert.NoError(t, d.Send(t.Context(), nil, fabric.SendOp{To: n.peer, Tag: question, Data: i}))
				}
			})
		}
		wg.Wait()
		if p == released { // any other keeps the waiting posts itself, and refuses none
			require.NotZero(t, a.ep.Stats().Refused+b.ep.Stats().Refused, "the queues were never full")
		}
	})
}

// A loop is a dispatcher that sends to itself.
type loop struct {
	*dispatch.Dispatcher
	t    *testing.T
	self fabric.Peer
}

func newLoop(t *testing.T, cfg dispatch.Config) loop {
	n := newNode(t, sockets.Provider(), fabric.CQConfig{}, fabric.EndpointConfig{})
	introduce(t, n, n)
	return loop{n.dispatcher(t, cfg), t, n.peer}
}

// raise makes completions with the contexts from first to last, in that order.
func (l loop) raise(first, last uint64) {
	const tag = 1 << 32
	for i := first; i <= last; i++ {
		require.NoError(l.t, l.PostRecv(l.t.Context(), nil, fabric.RecvOp{Tag: tag, Context: i}))
		l.signal(tag)
	}
}

func (l loop) signal(tag uint64) {
	require.NoError(l.t, l.Send(l.t.Context(), nil, fabric.SendOp{To: l.self, Tag: tag}))
}

func TestHandlersRunInOrderAndAlone(t *testing.T) {
	var running atomic.Int32
	order := make(chan uint64, 1000)
	newLoop(t, dispatch.Config{Handler: func(_ context.Context, c fabric.Completion) {
		assert.EqualValues(t, 1, running.Add(1))
		runtime.Gosched()
		order <- c.Context
		running.Add(-1)
		if c.Context%100 == 0 {
			runtime.Goexit()
		}
	}}).raise(0, 999)
	for i := range uint64(1000) {
		require.Equal(t, i, <-order)
	}
}

// newBlockers returns a loop whose handlers each wait for a signal of their own.
func newBlockers(t *testing.T, cfg dispatch.Config) (l *loop, started chan uint64, ended chan error) {
	l, started, ended = new(loop), make(chan uint64, 10), make(chan error, 10)
	cfg.Handler = func(ctx context.Context, c fabric.Completion) {
		started <- c.Context
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		_, err := l.Recv(ctx, nil, fabric.RecvOp{Tag: c.Context})
		ended <- err
	}
	*l = newLoop(t, cfg)
	return l, started, ended
}

func TestBoundHoldsDispatchUp(t *testing.T) {
	l, started, ended := newBlockers(t, dispatch.Config{MaxBlocked: 2, StallTimeout: time.Hour})
	l.raise(1, 6)
	expect := func(contexts ...uint64) {
		t.Helper()
		for _, want := range contexts {
			require.Equal(t, want, <-started)
		}
		select {
		case extra := <-started:
			t.Fatalf("handler %d started past the bound", extra)
		case <-briefly(t).Done():
		}
	}
	expect(1, 2, 3)
	l.signal(1) // a blocked handler returns
	expect(4)
	l.signal(4) // the one that held dispatch up returns
	expect(5)
	require.NoError(t, errors.Join(<-ended, <-ended))

	require.ErrorIs(t, l.Wait(briefly(t)), context.DeadlineExceeded)
	require.NoError(t, l.Close())
	require.NoError(t, l.Wait(t.Context()))
	require.Len(t, ended, 4)
	for range 4 {
		require.Error(t, <-ended)
	}
}

func TestStallIsAnErrorAndNotAHang(t *testing.T) {
	l, started, ended := newBlockers(t, dispatch.Config{MaxBlocked: 1, StallTimeout: 20 * time.Millisecond})
	l.raise(1, 4)
	for range 3 {
		require.ErrorIs(t, <-ended, dispatch.ErrStalled)
	}
	require.Len(t, started, 4)
	l.signal(1)
	require.NoError(t, <-ended)
}

func TestEvents(t *testing.T) {
	a, b := pair(t, sockets.Provider(), fabric.EndpointConfig{})
	events := make(chan fabric.Completion, 4)
	b.dispatcher(t, dispatch.Config{ReportLoss: true, Handler: func(_ context.Context, c fabric.Completion) { events <- c }})
	region, err := b.ep.Register(make([]byte, 1), fabric.RegionConfig{Access: fabric.RemoteWrite, Context: dispatch.MaxContext + 1})
	require.NoError(t, err)
	op := fabric.RMAOp{Peer: a.peer, Region: region.Handle(), Flags: fabric.WithData, Data: 8}
	require.NoError(t, a.dispatcher(t, dispatch.Config{}).Write(t.Context(), []byte{1}, op))
	c := <-events
	require.Equal(t, fabric.OpRemoteWrite, c.Op)
	require.EqualValues(t, 8, c.Data)

	require.NoError(t, a.ep.Close())
	c = <-events
	require.Equal(t, fabric.OpPeerLost, c.Op)
	require.Equal(t, b.peer, c.Peer)
}

func TestFloodOfRemoteWritesBreaksTheLink(t *testing.T) {
	a, b := pair(t, sockets.Provider(), fabric.EndpointConfig{})
	b.dispatcher(t, dispatch.Config{Handler: func(ctx context.Context, _ fabric.Completion) { <-ctx.Done() }})
	region, err := b.ep.Register(nil, fabric.RegionConfig{Access: fabric.RemoteWrite})
	require.NoError(t, err)
	lost, cancel := context.WithCancel(t.Context())
	defer cancel()
	d := a.dispatcher(t, dispatch.Config{ReportLoss: true, Handler: func(context.Context, fabric.Completion) { cancel() }})
	op := fabric.RMAOp{Peer: a.peer, Region: region.Handle(), Flags: fabric.WithData | fabric.Quiet}
	const bound = 1 << 18
	writes := 0
	for ; d.PostWrite(lost, nil, op) == nil; writes++ {
		require.Less(t, writes, 4*bound)
	}
	require.Greater(t, writes, bound)
}

func TestPanicIsNotSwallowed(t *testing.T) {
	out, err := childCommand(t, "panic").CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(out), "panic: from the handler")
}

func panicInHandler(n *node) error {
	d, err := dispatch.New(n.ep, dispatch.Config{Handler: func(context.Context, fabric.Completion) { panic("from the handler") }})
	if err != nil {
		return err
	}
	err = errors.Join(d.PostRecv(context.Background(), nil, fabric.RecvOp{}), d.Cancel(0))
	if err == nil {
		time.Sleep(time.Minute) // the panic ends the process long before
	}
	return err
}
