package fabtests

import (
	"context"
	"errors"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func requestWaitCases() []*spec {
	return needing(fabric.Requests, []*spec{
		{name: "request/context", guarantee: peekClaimCancel, variants: everyWay, body: waitCancels,
			checks: "when its context ends, Wait cancels the round, and spares the link and what has ended"},
		{name: "request/await", guarantee: progress, variants: mixed, body: awaitLeaves,
			checks: "Await leaves the round going when its context ends, and the completions for Wait"},
		{name: "request/cancel", guarantee: peekClaimCancel, variants: shared, body: cancelRound,
			checks: "Cancel from another goroutine ends the round, and no other request's nor a later one"},
		{name: "request/cancel-race", guarantee: peekClaimCancel, variants: []variant{local, procsMin, manualMin}, body: cancelRacesRound,
			checks: "a receive whose request is cancelled as its message comes has all the data, or none"},
		{name: "request/close", guarantee: closing, variants: oneRank, ranks: 1, body: closeUnderRequest,
			checks: "closing a channel or an endpoint ends the wait for a request"},
		{name: "request/goroutines", guarantee: goroutines, variants: shared, body: manyRequests, tune: noSpin,
			checks: "goroutines that each sleep on a request of their own are all woken, beside one whose round never ends"},
	})
}

func waitCancels(r *rank) {
	req, unmatched := r.request(r.ep), marked(8)
	r.greet()
	for _, ctx := range []context.Context{r.endedContext(), nil} {
		r.on(0, func() {
			require.NoError(r, r.ep.Recv(unmatched, fabric.RecvOp{From: r.other, Tag: 1, Request: req}))
			for range 3 { // with the least credit, only the first is announced
				require.NoError(r, r.ep.Send(pattern(9, large), fabric.SendOp{To: r.other, Tag: 2, Request: req}))
			}
		})
		r.on(1, func() { r.arrival(fabric.RecvOp{Tag: 2}) })
		r.on(0, func() {
			if ctx == nil {
				ctx = r.within(r.moment()) // it ends during the wait
			}
			done, err := req.Wait(ctx)
			require.Error(r, ctx.Err(), "Wait returned before its context ended")
			require.ErrorIs(r, err, ctx.Err())
			r.allEndIn(done, 4, fabric.ErrCanceled)
		})
		r.both(func() {
			r.expect(r.other, 1, 8)
			r.give(r.other, 2, large)
		}, func() {
			r.give(r.other, 1, 8)
			r.expect(r.other, 2, large)
		})
		r.untouched(unmatched)
	}

	// What has ended keeps its result.
	r.both(func() {
		require.NoError(r, r.ep.Recv(make([]byte, 8), fabric.RecvOp{Tag: 3, Request: req}))
		require.NoError(r, req.Await(r.ctx))
		done, err := req.Wait(r.endedContext())
		require.NoError(r, err)
		require.Len(r, done, 1)

		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 3, Request: req}))
		require.NoError(r, req.Await(r.ctx))
		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 4, Request: req}))
		done, err = req.Wait(r.endedContext())
		require.ErrorIs(r, err, fabric.ErrTruncated)
		require.Len(r, done, 2)
	}, func() {
		r.give(r.other, 3, 8)
		r.give(r.other, 3, 8)
	})
	require.Zero(r, r.ep.Stats().LinksLost)
}

func awaitLeaves(r *rank) {
	req, buf := r.request(r.ep), make([]byte, large)
	r.on(1, func() {
		require.NoError(r, req.Await(r.ctx), "a round with no posts")
		require.NoError(r, r.ep.Recv(buf, fabric.RecvOp{Tag: 1, Request: req}))
		require.ErrorIs(r, req.Await(r.endedContext()), context.Canceled)
		require.ErrorIs(r, req.Await(r.within(r.moment())), context.DeadlineExceeded)
		require.False(r, req.Done())
	})
	r.both(func() { r.give(r.other, 1, large) }, func() {
		for range 2 {
			require.NoError(r, req.Await(r.ctx))
			require.True(r, req.Done())
		}
		r.holds(buf, 1)
		require.Equal(r, large, r.finish(req, 1)[0].Len)
	})
}

// whileAsleep runs wake while another goroutine is in wait.
func (r *rank) whileAsleep(wait, wake func()) {
	r.together(2, func(i int) {
		if i == 0 {
			wait()
		} else {
			time.Sleep(r.moment()) // for the other to fall asleep
			wake()
		}
	})
}

func cancelRound(r *rank) {
	req, spared := r.request(r.ep), r.request(r.ep)
	r.on(0, func() {
		// All have the same context, which must not matter.
		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 1, Request: req}))
		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 1, Request: spared}))
		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 1}))
		require.NoError(r, r.ep.Send(make([]byte, large), fabric.SendOp{To: r.other, Tag: 2, Request: req}))
	})
	r.on(1, func() { r.arrival(fabric.RecvOp{Tag: 2}) })
	r.on(0, func() {
		r.whileAsleep(func() {
			done, err := req.Wait(r.ctx)
			require.ErrorIs(r, err, fabric.ErrCanceled)
			r.allEndIn(done, 2, fabric.ErrCanceled)
		}, req.Cancel)
		req.Cancel()
		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 1, Request: req}))
	})
	r.both(func() {
		r.finish(spared, 1)
		r.ok(fabric.OpRecv, 0)
		r.finish(req, 1)
	}, func() {
		r.nothingToPeek(fabric.RecvOp{Tag: 2})
		for range 3 {
			r.give(r.other, 1, 0)
		}
	})
}

func cancelRacesRound(r *rank) {
	req, random := r.request(r.ep), r.random()
	for round := range uint64(r.count(60, 10000)) {
		size := []int{64, 64, large}[round%3]
		if r.meet(); r.id == 0 {
			r.give(r.other, round, size)
			continue
		}
		buf := marked(size)
		require.NoError(r, r.ep.Recv(buf, fabric.RecvOp{Tag: round, Request: req}))
		var err error
		r.together(2, func(i int) {
			if i == 0 {
				dawdle(random, 200*time.Microsecond)
				req.Cancel()
				return
			}
			var done []fabric.Completion
			done, err = req.Wait(r.ctx)
			require.Len(r, done, 1)
		})
		if errors.Is(err, fabric.ErrCanceled) {
			if size > 64 { // it may hold a part of the message, but gets no more
				mark(buf)
			}
			r.expect(r.other, round, size)
			r.untouched(buf)
		} else {
			require.NoError(r, err)
			r.holds(buf, round)
		}
	}
}

func closeUnderRequest(r *rank) {
	first, second := r.channel(1), r.channel(2)
	ends := func(want error, closer fabric.Channel, channels ...fabric.Channel) {
		var requests []fabric.Request
		for _, ch := range channels {
			req := r.request(ch)
			requests = append(requests, req)
			for range 2 {
				require.NoError(r, ch.Recv(nil, fabric.RecvOp{Request: req}))
			}
		}
		r.whileAsleep(func() {
			r.together(len(requests), func(i int) {
				done, err := requests[i].Wait(r.ctx)
				require.ErrorIs(r, err, want)
				r.allEndIn(done, 2, want)
			})
		}, func() { require.NoError(r, closer.Close()) })
		for i, ch := range channels {
			require.ErrorIs(r, ch.Recv(nil, fabric.RecvOp{Request: requests[i]}), fabric.ErrClosed)
			require.ErrorIs(r, errorOf(ch.NewRequest()), fabric.ErrClosed)
			requests[i].Cancel()
			r.finish(requests[i], 0)
		}
	}
	ends(fabric.ErrCanceled, first, first)
	ends(fabric.ErrClosed, r.ep, r.ep, second)
}

func manyRequests(r *rank) {
	const talkers = 4
	idle := r.request(r.ep)
	require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: talkers, Request: idle}))
	talk := func(i int) {
		req, in, out, tag := r.request(r.ep), make([]byte, 8), make([]byte, 8), uint64(i)
		for turn := range uint64(2 * r.count(50, 20000)) {
			if seed := turn*talkers + tag; int(turn%2) == r.id {
				require.NoError(r, r.ep.Send(fill(out, seed), fabric.SendOp{To: r.other, Tag: tag, Request: req}))
				r.finish(req, 1)
			} else {
				require.NoError(r, r.ep.Recv(in, fabric.RecvOp{Tag: tag, Request: req}))
				r.finish(req, 1)
				r.holds(in, seed)
			}
		}
	}
	r.together(2, func(i int) {
		if i == 0 {
			require.ErrorIs(r, errorOf(idle.Wait(r.ctx)), fabric.ErrCanceled)
			return
		}
		defer idle.Cancel()
		r.together(talkers, talk)
	})
}
