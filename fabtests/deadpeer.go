package fabtests

import (
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// smallQueue is the size of every queue in these cases. So twice as many errors
// can be unread: a full CQ, and the operations that were accepted before it filled.
const smallQueue = 4

func deadPeerCases() []*spec {
	tune := func(s *settings) {
		s.cq.Size, s.endpoint.SendQueue, s.endpoint.RecvQueue = smallQueue, smallQueue, smallQueue
	}
	// The first release did not promise these bounds, and no provider of it has Requests.
	return needing(fabric.Requests|fabric.RMA|fabric.Atomics|fabric.Counters, []*spec{
		{name: "errors/unread", guarantee: bounded, variants: oneRank, ranks: 1, body: unreadErrors, tune: tune,
			checks: "posts to a dead peer, quiet ones too, are refused once the CQ is full of errors, and each accepted one fails once"},
		{name: "errors/unhandled", guarantee: bounded, variants: []variant{manualMin}, ranks: 1, body: unhandledErrors, tune: tune,
			checks: "posts to a dead peer on a channel cannot run ahead of its handler without limit"},
		{name: "errors/detached", guarantee: bounded, variants: []variant{manualMin}, ranks: 1, body: detachedErrors, tune: tune,
			checks: "a caller that detaches posts to a dead peer is held back until the handler has caught up"},
		{name: "errors/only-errors", guarantee: neverBlocks, variants: oneRank, ranks: 1, body: quietOnFullQueue, tune: tune,
			checks: "a CQ that is full of successes refuses no quiet post"},
	})
}

// A postKind is one way to post an operation that names a peer.
type postKind struct {
	name string
	op   fabric.Op
	post func() error
}

// postsToTheDead returns a peer that has gone, and every kind of post to it.
func (r *rank) postsToTheDead(ch fabric.Channel) (fabric.Peer, []postKind) {
	dead := r.open(nil)
	region, err := dead.ep.Register(r.mapped(8), fabric.RegionConfig{Access: allRights})
	require.NoError(r, err)
	t := target{peer: r.insert(dead.ep.Name()), handle: region.Handle()}
	dead.shut()
	r.lossy = true

	buf := make([]byte, 8)
	send := func(op fabric.SendOp) func() error {
		op.To = t.peer
		return func() error { return ch.Send(buf, op) }
	}
	recv := func(op fabric.RecvOp) func() error {
		op.From = t.peer
		return func() error { return ch.Recv(buf, op) }
	}
	counted, add := t.at(0), t.atomic(fabric.AtomicAdd, fabric.Uint64)
	counted.Counter, add.Flags = r.counter(), fabric.Quiet
	return t.peer, []postKind{
		{"send", fabric.OpSend, send(fabric.SendOp{})},
		{"inject", fabric.OpSend, send(fabric.SendOp{Flags: fabric.Inject})},
		{"quiet send", fabric.OpSend, send(fabric.SendOp{Flags: fabric.Quiet})},
		{"counted send", fabric.OpSend, send(fabric.SendOp{Counter: r.counter()})},
		{"receive", fabric.OpRecv, recv(fabric.RecvOp{})},
		{"quiet receive", fabric.OpRecv, recv(fabric.RecvOp{Flags: fabric.Quiet})},
		{"counted receive", fabric.OpRecv, recv(fabric.RecvOp{Counter: r.counter()})},
		{"injected write", fabric.OpWrite, func() error { return ch.Write(buf, t.flagged(0, fabric.Inject)) }},
		{"counted write", fabric.OpWrite, func() error { return ch.Write(buf, counted) }},
		{"quiet read", fabric.OpRead, func() error { return ch.Read(buf, t.flagged(0, fabric.Quiet)) }},
		{"quiet atomic", fabric.OpAtomic, func() error { return ch.Atomic(buf, add) }},
	}
}

// progressUntil is until, but reads no completion.
func (r *rank) progressUntil(what string, done func() bool) {
	for !done() {
		require.NoError(r, r.ctx.Err(), "waiting for %s", what)
		require.NoError(r, r.ep.Progress())
		yield()
	}
}

func unreadErrors(r *rank) {
	dead, kinds := r.postsToTheDead(r.ep)
	var failed uint64
	for _, kind := range kinds {
		accepted := 0
		postAll := func() (more bool) {
			for ; r.accepted(kind.post()); more = true {
				accepted, failed = accepted+1, failed+1
				require.LessOrEqual(r, accepted, 2*smallQueue, "%ss accepted, with no error read", kind.name)
			}
			return more
		}
		for postAll() { // until a refusal for which only the CQ can be the reason
			r.progressUntil("the posts to fail", func() bool { return r.ep.Stats().Errors >= failed })
		}
		require.GreaterOrEqual(r, accepted, smallQueue, "%ss accepted, with the CQ empty at first", kind.name)
		for range accepted {
			r.lost(kind.op, 0, dead)
		}
		r.quiet()
	}
}

// mostUnhandled is generous: no setting says how many errors may wait for a handler.
const mostUnhandled = 4096

// lossCounter opens a channel whose handler counts completions, which must all be
// for a lost peer. It is for manual progress.
func (r *rank) lossCounter() (ch fabric.Channel, handled *int) {
	handled = new(int)
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 1, Handler: func(c fabric.Completion) {
		assert.ErrorIs(r, c.Err, fabric.ErrPeerLost)
		*handled++
	}})
	require.NoError(r, err)
	return ch, handled
}

func unhandledErrors(r *rank) {
	ch, handled := r.lossCounter()
	_, kinds := r.postsToTheDead(ch)
	for _, kind := range kinds {
		accepted := 0
		for *handled = 0; r.accepted(kind.post()); accepted++ {
			require.Less(r, accepted, mostUnhandled, "%ss accepted, with no progress call", kind.name)
		}
		require.GreaterOrEqual(r, accepted, smallQueue, "%ss accepted, with every error handled", kind.name)
		r.progressUntil("the handler", func() bool { return *handled >= accepted })
		require.Equal(r, accepted, *handled, "errors of %ss", kind.name)
	}
}

func detachedErrors(r *rank) {
	ch, handled := r.lossCounter()
	req, dead, posted := r.request(ch), r.insert(r.deadName()), 0
	r.lossy = true
	for ; req.Done(); posted++ {
		require.Less(r, posted, mostUnhandled, "posts that found room, with no progress call")
		require.NoError(r, ch.Send(nil, fabric.SendOp{To: dead, Flags: fabric.Inject | fabric.Detach, Request: req}))
	}
	r.finish(req, 0)
	r.progressUntil("the handler", func() bool { return *handled >= posted })
	require.Equal(r, posted, *handled)
}

func quietOnFullQueue(r *rank) {
	c, buf := r.counter(), make([]byte, 8)
	for range smallQueue {
		require.NoError(r, r.ep.Post(fabric.Completion{Op: fabric.OpCollective}))
	}
	require.False(r, r.accepted(r.ep.Recv(buf, fabric.RecvOp{})), "a post that would add to a full CQ")
	require.NoError(r, r.ep.Recv(buf, fabric.RecvOp{Counter: c}))
	require.NoError(r, r.ep.Send(pattern(1, 8), fabric.SendOp{To: r.other, Flags: fabric.Inject}))
	require.NoError(r, c.Wait(r.ctx, 1))
	r.holds(buf, 1)
	for range smallQueue {
		r.ok(fabric.OpCollective, 0)
	}
}
