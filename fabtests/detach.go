package fabtests

import (
	"context"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func detachCases() []*spec {
	tune := func(s *settings) { s.endpoint.SendQueue, s.endpoint.RecvQueue = 1, 1 }
	return needing(fabric.Requests, []*spec{
		{name: "detach/back-pressure", guarantee: neverBlocks, variants: everyWay, body: detachWaits, tune: tune,
			checks: "a detached post holds its request only until it has room, and then completes to the handler"},
		{name: "detach/order", guarantee: order, variants: everyWay, needs: fabric.Counters, body: detachInOrder, tune: tune,
			checks: "posts that wait for room, injects too, keep their bytes and their order, and later ones do not pass them"},
		{name: "detach/cancel", guarantee: peekClaimCancel, variants: everyWay, body: detachCancelled, tune: tune,
			checks: "a cancel or a close ends a post that waits for room, at its request and with no effect, and spares one that has room"},
	})
}

// detach posts a large send on rank 0, and a receive for it on rank 1. The tag is
// also the context, and the seed of the payload. It returns the buffer.
func (r *rank) detach(ch fabric.Channel, req fabric.Request, tag uint64) []byte {
	if r.id == 0 {
		buf := pattern(tag, large)
		require.NoError(r, ch.Send(buf, fabric.SendOp{To: r.other, Tag: tag, Context: tag, Flags: fabric.Detach, Request: req}))
		return buf
	}
	buf := marked(large)
	require.NoError(r, ch.Recv(buf, fabric.RecvOp{Tag: tag, Context: tag, Flags: fabric.Detach, Request: req}))
	return buf
}

// detachEnds requires that the handler of channel 1 hears of the success of such a post.
func (r *rank) detachEnds(buf []byte, tag uint64) {
	r.ok([]fabric.Op{fabric.OpSend, fabric.OpRecv}[r.id], via(1, tag))
	r.holds(buf, tag)
}

// detachAndEnd is the other rank's answer to detach.
func (r *rank) detachAndEnd(ch fabric.Channel, req fabric.Request, tag uint64) {
	buf := r.detach(ch, req, tag)
	r.finish(req, 0)
	r.detachEnds(buf, tag)
}

func detachWaits(r *rank) {
	ch := r.channel(1)
	req := r.request(ch)
	for waiter := range 2 { // the sender, and then the receiver
		var first, second []byte
		r.on(waiter, func() {
			first = r.detach(ch, req, 1)
			require.True(r, req.Done(), "a post that had room holds its request")
			r.finish(req, 0)
			second = r.detach(ch, req, 2)
			require.ErrorIs(r, req.Await(r.within(r.moment())), context.DeadlineExceeded, "a post beyond the queue")
		})
		r.on(1-waiter, func() { r.detachAndEnd(ch, req, 1) })
		r.on(waiter, func() {
			r.finish(req, 0) // although the second has not ended
			r.detachEnds(first, 1)
			r.quiet()
		})
		if r.id == waiter {
			r.detachEnds(second, 2)
		} else {
			r.detachAndEnd(ch, req, 2)
		}
		r.meet()
	}
}

func detachInOrder(r *rank) {
	const count = 24
	ch, counter := r.channel(1), r.counter()
	requests := []fabric.Request{r.request(ch), r.request(ch)}
	attached, bufs := r.request(ch), make([][]byte, count+1)
	size := func(i int) int { return []int{large, min(8, r.info.Limits.InjectSize), 0}[i%3] }
	post := func(i int, flags fabric.Flags, req fabric.Request, counter fabric.Counter) error {
		if r.id == 1 {
			bufs[i] = make([]byte, size(i))
			return ch.Recv(bufs[i], fabric.RecvOp{Flags: flags, Request: req, Counter: counter})
		}
		buf := pattern(uint64(i), size(i))
		if size(i) < large && flags != 0 {
			flags |= fabric.Inject
			defer clear(buf)
		}
		return ch.Send(buf, fabric.SendOp{To: r.other, Flags: flags, Request: req, Counter: counter})
	}
	for first := range 2 {
		postAll := func() {
			for i := range count {
				require.NoError(r, post(i, fabric.Detach, requests[i%2], counter))
			}
			if r.id == first {
				require.False(r, r.accepted(post(count, 0, nil, nil)), "a post behind others that wait for room")
			}
			require.NoError(r, post(count, 0, attached, nil))
		}
		if r.on(first, postAll); r.id != first {
			postAll()
		}
		for _, req := range requests {
			r.finish(req, 0)
		}
		r.finish(attached, 1)
		require.NoError(r, counter.Wait(r.ctx, uint64(first+1)*count))
		for i, buf := range bufs {
			r.holds(buf, uint64(i))
		}
		r.meet()
	}
}

func detachCancelled(r *rank) {
	ch := r.channel(1)
	req, behind := r.request(ch), r.request(ch)
	cancelled := func(ctx context.Context, want error) {
		done, err := req.Wait(ctx)
		require.ErrorIs(r, err, want)
		r.allEndIn(done, 1, fabric.ErrCanceled)
		require.EqualValues(r, 2, done[0].Context)
	}
	for waiter := range 2 {
		var first, last []byte
		r.on(waiter, func() {
			first = r.detach(ch, req, 1)
			r.detach(ch, req, 2)
			cancelled(r.endedContext(), context.Canceled)
			r.detach(ch, req, 2)
			require.NoError(r, ch.Cancel(2))
			cancelled(r.ctx, fabric.ErrCanceled)
			r.detach(ch, req, 2)
			last = r.detach(ch, behind, 3)
			req.Cancel()
			cancelled(r.ctx, fabric.ErrCanceled)
			require.False(r, behind.Done(), "a cancel made room in a full queue")
		})
		if r.id == waiter {
			r.finish(behind, 0)
			r.detachEnds(first, 1)
			r.detachEnds(last, 3)
		} else {
			r.detachAndEnd(ch, req, 1)
			r.detachAndEnd(ch, req, 3)
			_, found, err := ch.Peek(fabric.RecvOp{Ignore: anyTag})
			require.NoError(r, err)
			require.False(r, found, "a message that was cancelled")
		}
		r.meet()
	}

	// Each rank has a tag of its own, so that nothing matches.
	tag := 4 + uint64(r.id)
	r.detach(ch, req, tag)
	r.detach(ch, req, 2)
	r.on(0, func() {
		require.NoError(r, ch.Close())
		r.fails(fabric.OpSend, via(1, tag), fabric.ErrCanceled)
	})
	r.on(1, func() {
		require.NoError(r, ch.Close())
		r.fails(fabric.OpRecv, via(1, tag), fabric.ErrCanceled)
	})
	cancelled(r.ctx, fabric.ErrCanceled)
}
