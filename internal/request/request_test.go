package request_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/request"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig is an adapter on an endpoint with queues of 1, that sends to itself.
// Progress is manual, so nothing happens between two calls.
type rig struct {
	fabric.Channel
	t       *testing.T
	ctx     context.Context
	node    *testenv.Node
	self    fabric.Peer
	handled []fabric.Completion
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, node: testenv.Open(t, testenv.Released(sockets.Provider()), testenv.NodeConfig{
		CQ:       fabric.CQConfig{ManualProgress: true},
		Domain:   fabric.DomainConfig{Linger: 1},
		Endpoint: fabric.EndpointConfig{SendQueue: 1, RecvQueue: 1},
	})}
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	t.Cleanup(cancel)
	r.ctx, r.self = ctx, r.node.Insert(r.node.Name())
	var err error
	r.Channel, err = request.OpenChannel(r.node.Endpoint, fabric.ChannelConfig{Number: 3, Handler: func(c fabric.Completion) {
		r.handled = append(r.handled, c)
	}})
	require.NoError(t, err)
	return r
}

func (r *rig) request() fabric.Request {
	req, err := r.NewRequest()
	require.NoError(r.t, err)
	return req
}

func (r *rig) wait(req fabric.Request) []fabric.Completion {
	r.t.Helper()
	results, err := req.Wait(r.ctx)
	require.NoError(r.t, err)
	return results
}

// next returns the handler's next completion.
func (r *rig) next() fabric.Completion {
	r.t.Helper()
	r.node.Until("the handler runs", func() bool { return len(r.handled) > 0 })
	c := r.handled[0]
	r.handled = r.handled[1:]
	return c
}

const blockerTag = 1 << 40

// fillSendQueue posts a send that stays until the function is called.
func (r *rig) fillSendQueue() (drain func()) {
	big := make([]byte, 1<<20)
	require.NoError(r.t, r.Send(big, fabric.SendOp{To: r.self, Tag: blockerTag, Flags: fabric.Quiet}))
	return func() { r.receive(blockerTag, len(big)) }
}

func (r *rig) receive(tag uint64, size int) []byte {
	r.t.Helper()
	buf, req := make([]byte, size), r.request()
	require.NoError(r.t, r.Recv(buf, fabric.RecvOp{Tag: tag, Request: req}))
	return buf[:r.wait(req)[0].Len]
}

func TestRoundLongerThanTheQueuesKeepsItsOrder(t *testing.T) {
	r := newRig(t)
	const n, size = 20, 100 << 10
	req := r.request()
	for range 2 {
		in := make([][]byte, n)
		for i := range uint64(n) {
			in[i] = make([]byte, size)
			require.NoError(t, r.Send(testenv.Pattern(i, size), fabric.SendOp{To: r.self, Context: ^i, Request: req}))
			require.NoError(t, r.Recv(in[i], fabric.RecvOp{Context: i, Request: req}))
		}
		require.False(t, req.Done())
		contexts := map[fabric.Op][]uint64{}
		for _, c := range r.wait(req) {
			contexts[c.Op] = append(contexts[c.Op], c.Context)
		}
		for i := range uint64(n) {
			testenv.Same(t, testenv.Pattern(i, size), in[i])
			require.Equal(t, []uint64{^i, i}, []uint64{contexts[fabric.OpSend][i], contexts[fabric.OpRecv][i]})
		}
		require.Empty(t, r.wait(req))
	}
	require.Empty(t, r.handled)
}

func TestEndOfContext(t *testing.T) {
	r := newRig(t)
	req := r.request()
	for range 3 { // one at the provider, and two waiting
		require.NoError(t, r.Recv(nil, fabric.RecvOp{Request: req}))
	}
	ended, cancel := context.WithCancel(r.ctx)
	cancel()
	require.ErrorIs(t, req.Await(ended), context.Canceled)
	require.False(t, req.Done())

	results, err := req.Wait(ended)
	require.Equal(t, context.Canceled, err)
	require.Len(t, results, 3)
	for _, c := range results {
		require.ErrorIs(t, c.Err, fabric.ErrCanceled)
	}

	req.Cancel() // has no effect on the next round
	require.NoError(t, r.Recv(nil, fabric.RecvOp{Request: req}))
	require.NoError(t, r.Send(nil, fabric.SendOp{To: r.self, Request: req}))
	require.Len(t, r.wait(req), 2)
}

func TestUnconfirmedSendMatchesItsContext(t *testing.T) {
	r := newRig(t)
	paused := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{CQ: fabric.CQConfig{ManualProgress: true}})
	peer := r.node.Insert(paused.Name())
	r.node.Others = []*testenv.Node{paused}
	r.node.Finish(r.node.StartSend(peer, 0, nil))

	req := r.request()
	require.NoError(t, r.Send(nil, fabric.SendOp{To: peer, Flags: fabric.Transmitted, Request: req}))
	ctx, cancel := context.WithCancel(r.ctx)
	cancel()
	_, err := req.Wait(ctx)
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorIs(t, err, fabric.ErrUnconfirmed)
}

func TestCancelByContext(t *testing.T) {
	r := newRig(t)
	canceled, spared := r.request(), r.request()
	require.NoError(t, r.Recv(nil, fabric.RecvOp{Context: 7, Request: canceled}))
	require.NoError(t, r.Recv(nil, fabric.RecvOp{Context: 8, Request: spared}))
	require.NoError(t, r.Recv(nil, fabric.RecvOp{Context: 7, Request: canceled, Flags: fabric.Detach}))
	require.ErrorIs(t, r.Cancel(9), fabric.ErrNotFound)
	require.NoError(t, r.Cancel(7))
	results, err := canceled.Wait(r.ctx)
	require.ErrorIs(t, err, fabric.ErrCanceled)
	require.Len(t, results, 2)
	require.ErrorIs(t, r.Cancel(7), fabric.ErrNotFound)

	require.NoError(t, r.Send(nil, fabric.SendOp{To: r.self, Flags: fabric.Inject}))
	require.EqualValues(t, 8, r.wait(spared)[0].Context)

	require.NoError(t, r.Recv(nil, fabric.RecvOp{Context: 7}))
	require.NoError(t, r.Cancel(7))
	require.ErrorIs(t, r.next().Err, fabric.ErrCanceled)
}

func TestDetach(t *testing.T) {
	r := newRig(t)
	req := r.request()
	require.NoError(t, r.Send(nil, fabric.SendOp{To: r.self, Context: 1, Flags: fabric.Detach, Request: req}))
	require.True(t, req.Done())
	require.EqualValues(t, 1, r.next().Context)

	drain := r.fillSendQueue()
	require.NoError(t, r.Send(nil, fabric.SendOp{To: r.self, Context: 2, Flags: fabric.Detach, Request: req}))
	require.False(t, req.Done())
	require.Equal(t, fabric.ErrAgain, r.Send(nil, fabric.SendOp{To: r.self, Flags: fabric.NotifyReady}))
	drain()
	require.Empty(t, r.wait(req))
	require.ElementsMatch(t, []fabric.Completion{
		{Op: fabric.OpSend, Context: 2, Peer: r.self}, {Op: fabric.OpReady, Peer: r.self},
	}, []fabric.Completion{r.next(), r.next()})
}

func TestWaitingPostsKeepTheirArguments(t *testing.T) {
	r := newRig(t)
	req, words := r.request(), []uint64{5}
	region := r.node.Expose(fabric.Bytes(words))
	drain := r.fillSendQueue()

	for _, flags := range []fabric.Flags{fabric.Inject, fabric.Inject | fabric.Detach} {
		head, tail := []byte("ab"), []byte("cd")
		require.NoError(t, r.Send(head, fabric.SendOp{To: r.self, Tag: 1, Rest: [][]byte{tail}, Flags: flags, Request: req}))
		clear(head)
		clear(tail)
	}
	rest := [][]byte{[]byte("cd")}
	require.NoError(t, r.Send([]byte("ab"), fabric.SendOp{To: r.self, Tag: 1, Rest: rest, Request: req}))
	clear(rest)
	operand, compare := []uint64{6}, []uint64{5}
	require.NoError(t, r.Atomic(fabric.Bytes(operand), fabric.AtomicOp{
		Peer: r.self, Region: region.Handle(), Kind: fabric.AtomicCompareSwap, Type: fabric.Uint64, Compare: fabric.Bytes(compare), Request: req,
	}))
	operand[0], compare[0] = 0, 0

	drain()
	require.Len(t, r.wait(req), 3, "all but the detached one")
	require.EqualValues(t, 6, words[0])
	for range 3 {
		require.Equal(t, "abcd", string(r.receive(1, 8)))
	}
}

func TestRemoteAccess(t *testing.T) {
	r := newRig(t)
	req, got := r.request(), make([]byte, 4)
	op := fabric.RMAOp{Peer: r.self, Region: r.node.Expose(make([]byte, 4)).Handle(), Flags: fabric.Fence, Request: req}
	require.NoError(t, r.Write([]byte("abcd"), op))
	require.NoError(t, r.Read(got, op))
	op.Offset = 1
	require.NoError(t, r.Read(make([]byte, 4), op))
	results, err := req.Wait(r.ctx)
	require.ErrorIs(t, err, fabric.ErrOutOfRange)
	require.Len(t, results, 3)
	require.Equal(t, "abcd", string(got))
	require.Empty(t, r.handled)
}

func TestNotify(t *testing.T) {
	r := newRig(t)
	req := r.request()
	req.Notify(1)
	require.Equal(t, fabric.Completion{Op: fabric.OpRequest, Context: 1}, r.next())

	require.NoError(t, r.Recv(nil, fabric.RecvOp{Request: req}))
	req.Notify(2)
	require.NoError(t, r.node.Progress())
	require.Empty(t, r.handled)
	require.NoError(t, r.Send(nil, fabric.SendOp{To: r.self, Flags: fabric.Inject}))
	require.Equal(t, fabric.Completion{Op: fabric.OpRequest, Context: 2}, r.next())
	require.True(t, req.Done())
	require.Len(t, r.wait(req), 1)
}

func TestCloseEndsEveryRound(t *testing.T) {
	for want, closeIt := range map[error]func(*rig) error{
		fabric.ErrCanceled: func(r *rig) error { return r.Close() },
		fabric.ErrClosed:   func(r *rig) error { return r.node.Close() },
	} {
		r := newRig(t)
		notified, awaited := r.request(), r.request()
		require.NoError(t, r.Recv(nil, fabric.RecvOp{Request: notified}))
		require.NoError(t, r.Recv(nil, fabric.RecvOp{Request: awaited, Flags: fabric.Detach}))
		notified.Notify(4)
		require.NoError(t, closeIt(r))
		require.Equal(t, fabric.Completion{Op: fabric.OpRequest, Context: 4}, r.next())
		for _, req := range []fabric.Request{notified, awaited} {
			_, err := req.Wait(r.ctx)
			require.ErrorIs(t, err, want)
		}
		require.ErrorIs(t, r.Recv(nil, fabric.RecvOp{Request: awaited}), fabric.ErrClosed)
		require.Empty(t, r.handled, "loss was not asked for")
	}
}

func TestWrongPosts(t *testing.T) {
	r := newRig(t)
	req := r.request()
	counter, err := r.node.OpenCounter()
	require.NoError(t, err)
	for name, op := range map[string]fabric.RecvOp{
		"quiet":            {Request: req, Flags: fabric.Quiet},
		"multi":            {Request: req, Flags: fabric.Multi | fabric.Untagged, MinFree: 1},
		"counted":          {Request: req, Counter: counter},
		"no request":       {Flags: fabric.Detach},
		"foreign request":  {Request: newRig(t).request()},
		"reserved context": {Context: 0xada9<<48 + 1},
		"provider's check": {Request: req, Flags: fabric.Untagged, Tag: 1},
	} {
		require.ErrorIs(t, r.Recv(make([]byte, 8), op), fabric.ErrInvalid, name)
		require.True(t, req.Done(), name)
	}
}

func TestRoundAllocatesNothing(t *testing.T) {
	r := newRig(t)
	req, buf := r.request(), make([]byte, 8)
	failed := false
	require.Zero(t, testing.AllocsPerRun(100, func() {
		failed = failed || r.Recv(buf, fabric.RecvOp{Request: req}) != nil
		failed = failed || r.Send(buf, fabric.SendOp{To: r.self, Flags: fabric.Inject, Request: req}) != nil
		_, err := req.Wait(r.ctx)
		failed = failed || err != nil
	}))
	require.False(t, failed)
}

func TestFloodIsGivenBack(t *testing.T) {
	r := newRig(t)
	req := r.request()
	before := testenv.LiveHeap()
	for i := range uint64(50_000) {
		require.NoError(t, r.Recv(nil, fabric.RecvOp{Context: i, Request: req}))
	}
	for i := range uint64(50_000) {
		require.NoError(t, r.Cancel(i))
	}
	for range 2 { // the completions are valid until the next Wait
		_, _ = req.Wait(r.ctx)
	}
	require.Less(t, testenv.LiveHeap()-before, 1<<20)
	require.True(t, req.Done())
}

// A stubEndpoint opens the channel that it was given.
type stubEndpoint struct {
	fabric.UnsupportedEndpoint
	ch fabric.Channel
}

func (e stubEndpoint) OpenChannel(fabric.ChannelConfig) (fabric.Channel, error) { return e.ch, nil }

type channelWithRequests struct{ fabric.UnsupportedChannel }

func (*channelWithRequests) NewRequest() (fabric.Request, error) {
	return fabric.UnsupportedRequest{}, nil
}

type channelWithBarriers struct{ fabric.UnsupportedChannel }

func (channelWithBarriers) OffloadBarrier(fabric.BarrierConfig) (fabric.Barrier, error) {
	return fabric.UnsupportedBarrier{}, nil
}

func openOver(t *testing.T, inner fabric.Channel) fabric.Channel {
	ch, err := request.OpenChannel(stubEndpoint{ch: inner}, fabric.ChannelConfig{Handler: func(fabric.Completion) {}})
	require.NoError(t, err)
	return ch
}

func TestProviderWithRequestsIsNotWrapped(t *testing.T) {
	own := new(channelWithRequests)
	require.Same(t, own, openOver(t, own))
}

func TestBarriersPassThrough(t *testing.T) {
	for inner, want := range map[fabric.Channel]error{channelWithBarriers{}: nil, fabric.UnsupportedChannel{}: fabric.ErrNotSupported} {
		offloader, ok := openOver(t, inner).(fabric.BarrierOffloader)
		require.True(t, ok)
		_, err := offloader.OffloadBarrier(fabric.BarrierConfig{})
		require.ErrorIs(t, err, want)
	}
}

func TestReleasedProviderLacksRequests(t *testing.T) {
	r := newRig(t)
	_, err := r.node.NewRequest()
	require.ErrorIs(t, err, fabric.ErrNotSupported)
	require.Panics(t, func() { _ = r.node.Send(nil, fabric.SendOp{To: r.self, Request: r.request()}) })
	require.Panics(t, func() { _ = r.node.Recv(nil, fabric.RecvOp{Flags: fabric.Detach}) })
}

func TestEndedLeavesCompletionsForWait(t *testing.T) {
	r := newRig(t)
	req := r.request()
	require.Empty(t, req.Ended(nil))
	for tag := range uint64(2) {
		require.NoError(t, r.Recv(nil, fabric.RecvOp{Tag: tag, Context: tag, Request: req}))
	}
	require.NoError(t, r.Send(nil, fabric.SendOp{To: r.self, Flags: fabric.Quiet}))
	r.node.Until("the first has ended", func() bool { return len(req.Ended(nil)) > 0 })
	require.False(t, req.Done())
	mine := fabric.Completion{Context: 99}
	ended := req.Ended([]fabric.Completion{mine})
	require.Equal(t, []fabric.Completion{mine, {Op: fabric.OpRecv, Peer: r.self}}, ended)

	require.NoError(t, r.Send(nil, fabric.SendOp{To: r.self, Tag: 1, Flags: fabric.Quiet}))
	require.Equal(t, []fabric.Completion{ended[1], {Op: fabric.OpRecv, Peer: r.self, Tag: 1, Context: 1}}, r.wait(req))
	require.Empty(t, req.Ended(nil))
}

func TestGuardedKeepsTheBuffer(t *testing.T) {
	r := newRig(t)
	req := r.request()
	for data, want := range []string{"old!", "new!"} {
		buf := []byte("old!")
		require.NoError(t, r.Recv(buf[:1], fabric.RecvOp{Rest: [][]byte{buf[1:]}, Data: 1, Flags: fabric.Guarded, Request: req}))
		require.NoError(t, r.Send([]byte("new"), fabric.SendOp{To: r.self, Data: uint64(data), Flags: fabric.Inject}))
		_, err := req.Wait(r.ctx)
		require.Equal(t, data == 0, errors.Is(err, fabric.ErrTruncated), "%v", err)
		require.Equal(t, want, string(buf))
	}
}
