package fabtests

import (
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func splitCases() []*spec {
	return needing(fabric.SplitCQ, []*spec{
		{name: "split/completions", guarantee: once, variants: mixed, queue: 2, needs: fabric.Messages | fabric.MultiRecv | fabric.RMA, body: splitCompletions,
			checks: "receives and remote writes complete on the RecvCQ, and all else on the CQ"},
		{name: "split/progress", guarantee: progress, variants: everyWay, body: splitProgress, tune: noSpin,
			checks: "a wait on either queue, or on its descriptor, makes progress for both"},
		{name: "split/waiters", guarantee: goroutines, variants: shared, body: splitWaiters, tune: noSpin,
			checks: "one goroutine sleeps on each queue, and no wake-up is lost"},
		{name: "split/full", guarantee: neverBlocks, variants: oneRank, ranks: 1, queue: 2, body: splitFull,
			tune:   func(s *settings) { s.cq.Size = 1 },
			checks: "a full queue refuses only the posts that would add to it"},
		{name: "split/misuse", guarantee: closing, variants: onlyLocal, ranks: 1, body: splitMisuse,
			checks: "queues that cannot share a lock are refused, and a RecvCQ in use refuses to close"},
	})
}

func (r *rank) openQueue(config fabric.CQConfig) fabric.CQ {
	cq, err := r.dom.OpenCQ(config)
	require.NoError(r, err)
	return cq
}

func (r *rank) openSplit(cq, recvCQ fabric.CQ) (fabric.Endpoint, error) {
	config := r.config.endpoint
	config.CQ, config.RecvCQ = cq, recvCQ
	return r.dom.OpenEndpoint(config)
}

// split gives every rank a new endpoint with a RecvCQ, and returns the node that reads that queue.
func (r *rank) split() *node {
	in := &node{r: r, dom: r.dom, cq: r.openQueue(r.config.cq), av: r.av, config: r.config}
	var err error
	in.ep, err = r.openSplit(r.cq, in.cq)
	r.supported("RecvCQ", err)
	r.ep = in.ep
	r.introduce()
	return in
}

func splitCompletions(r *rank) {
	in := r.split()
	t := r.expose(8, fabric.RegionConfig{Access: readWrite, Context: 9})
	r.both(func() {
		for _, size := range []int{8, large, 8} {
			r.give(r.other, 1, size)
		}
		r.giveUntagged(8)
		r.put(pattern(1, 8), t.flagged(0, fabric.WithData))
		r.get(make([]byte, 8), t.at(0))
		r.read(make([]byte, 8), t.at(8))
		r.fails(fabric.OpRead, 0, fabric.ErrOutOfRange)
	}, func() {
		in.expect(r.other, 1, 8)
		in.expect(r.other, 1, large)
		in.recv(nil, fabric.RecvOp{Tag: 1, Flags: fabric.Quiet})
		in.fails(fabric.OpRecv, 0, fabric.ErrTruncated)
		in.recv(make([]byte, 8), fabric.RecvOp{Flags: fabric.Untagged | fabric.Multi, MinFree: 8})
		in.ok(fabric.OpRecv, 0)
		in.ok(fabric.OpRelease, 0)
		in.ok(fabric.OpRemoteWrite, 9)
	})
	in.recv(nil, fabric.RecvOp{Context: 1})
	require.NoError(r, r.ep.Close())
	in.fails(fabric.OpRecv, 1, fabric.ErrClosed)
	in.quiet()
}

// In each round rank 0 answers only once the operation that is not waited for has ended.
func splitProgress(r *rank) {
	in := r.split()
	for _, onDescriptor := range []bool{false, true} {
		r.both(func() {
			r.give(r.other, 1, large)
			in.expect(r.other, 2, large)
		}, func() {
			in.recv(make([]byte, large), fabric.RecvOp{Tag: 1})
			r.send(pattern(2, large), fabric.SendOp{To: r.other, Tag: 2})
			r.sleep(onDescriptor)
			r.ok(fabric.OpSend, 0)
			in.ok(fabric.OpRecv, 0)
		})
		r.both(func() {
			in.expect(r.other, 3, large)
			r.give(r.other, 4, large)
		}, func() {
			r.send(pattern(3, large), fabric.SendOp{To: r.other, Tag: 3})
			in.recv(make([]byte, large), fabric.RecvOp{Tag: 4})
			in.sleep(onDescriptor)
			in.ok(fabric.OpRecv, 0)
			r.ok(fabric.OpSend, 0)
		})
	}
}

func splitWaiters(r *rank) {
	in := r.split()
	r.together(2, func(i int) {
		for tag := range uint64(r.count(100, 20000)) {
			if size := []int{8, large}[tag%2]; i == 0 {
				r.give(r.other, tag, size)
			} else {
				in.expect(r.other, tag, size)
			}
		}
	})
	in.quiet()
}

func splitFull(r *rank) {
	in := r.split()
	send := func() error { return r.ep.Send(nil, fabric.SendOp{To: r.other}) }
	recv := func(context uint64) error { return r.ep.Recv(nil, fabric.RecvOp{Context: context}) }

	require.NoError(r, r.ep.Post(fabric.Completion{Op: fabric.OpCollective}))
	require.False(r, r.accepted(send()), "a send on a full CQ")
	require.NoError(r, recv(1), "a receive beside a full CQ")
	r.ok(fabric.OpCollective, 0)

	require.NoError(r, r.ep.Cancel(1))
	require.NoError(r, r.ep.Progress())
	require.False(r, r.accepted(recv(2)), "a receive on a full RecvCQ")
	require.NoError(r, send(), "a send beside a full RecvCQ")
	in.fails(fabric.OpRecv, 1, fabric.ErrCanceled)
	in.expect(r.other, 0, 0)
	r.ok(fabric.OpSend, 0)
}

func splitMisuse(r *rank) {
	in := r.split()
	unlocked := fabric.CQConfig{ManualProgress: true, SingleGoroutine: true}
	open := func(cq, recvCQ fabric.CQ) error { return errorOf(r.openSplit(cq, recvCQ)) }
	r.allFail(fabric.ErrInvalid, map[string]error{
		"another progress":       open(r.cq, r.openQueue(fabric.CQConfig{ManualProgress: true})),
		"another locking":        open(r.openQueue(fabric.CQConfig{ManualProgress: true}), r.openQueue(unlocked)),
		"another domain's queue": open(r.cq, r.open(nil).cq),
		"no CQ":                  open(nil, in.cq),
	})
	require.Error(r, open(r.cq, r.sibling(true).cq), "two queues that each have an endpoint")
	require.ErrorIs(r, in.cq.Close(), fabric.ErrBusy)

	// Queues that share already may be paired in any way.
	for _, pair := range [][2]fabric.CQ{{r.cq, in.cq}, {in.cq, r.cq}, {r.cq, r.cq}, {r.openQueue(r.config.cq), in.cq}} {
		ep, err := r.openSplit(pair[0], pair[1])
		require.NoError(r, err)
		require.NoError(r, ep.Close())
	}

	// One of them can close, and the other goes on.
	require.NoError(r, r.ep.Close())
	require.NoError(r, in.cq.Close())
	r.ep = r.sibling(false).ep
	r.introduce()
	r.give(r.other, 1, 8)
	r.expect(r.other, 1, 8)
}
