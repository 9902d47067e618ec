package fabtests

import (
	"context"
	"errors"
	"slices"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func requestCases() []*spec {
	return needing(fabric.Requests, []*spec{
		{name: "request/rounds", guarantee: once, variants: everyWay, body: requestRounds,
			checks: "a request serves round after round, of any number of posts, and gets each completion once"},
		{name: "request/never-refused", guarantee: noDeadlock, variants: everyWay, body: neverRefused, tune: queuesOfOne,
			checks: "posts that name a request are accepted with every queue full, take no place in one, and keep their order"},
		{name: "request/errors", guarantee: once, variants: mixed, body: requestErrors,
			checks: "errors go to the request and nowhere else, and Wait gives them in the order of ending and returns the first"},
		{name: "request/inject", guarantee: sent, variants: mixed, body: requestInjects,
			checks: "an inject that names a request gives its buffer back at once, and completes there"},
		{name: "request/remote-access", guarantee: remoteAccess, variants: mixed, needs: fabric.RMA | fabric.Atomics, body: requestAccesses,
			checks: "reads, writes and atomics share a round, and a refused one harms no other"},
		{name: "request/notify", guarantee: once, variants: mixed, body: notifyRounds,
			checks: "Notify raises one OpRequest when the round has ended, or at once if it has, and a handler may then call Wait"},
		{name: "request/ended", guarantee: once, variants: mixed, body: requestEnded,
			checks: "Ended appends the completions so far, in the order of ending, and leaves them for Wait"},
		{name: "request/guarded", guarantee: order, variants: mixed, body: guardedReceives,
			checks: "a Guarded receive takes a message with other Data and leaves its buffer alone, whatever the size and whichever comes first"},
		{name: "request/inspect", guarantee: order, variants: mixed, needs: fabric.Counters, body: inspectQueues,
			checks: "a channel that is an Inspector counts the messages that find no receive, and lists them and its posts"},
		{name: "request/misuse", guarantee: once, variants: oneRank, ranks: 1, needs: fabric.Messages | fabric.Counters | fabric.MultiRecv, body: requestMisuse,
			checks: "a request of another channel, or with a flag that excludes it, is refused with ErrInvalid"},
	})
}

func queuesOfOne(s *settings) { s.endpoint.SendQueue, s.endpoint.RecvQueue, s.cq.Size = 1, 1, 1 }

// supported requires that a call succeeded, and skips the case if the provider does not have it.
func (r *rank) supported(call string, err error) {
	if errors.Is(err, fabric.ErrNotSupported) {
		r.skip("the provider does not support " + call + ": " + err.Error())
	}
	require.NoError(r, err, call)
}

func (r *rank) request(ch fabric.Channel) fabric.Request {
	req, err := ch.NewRequest()
	r.supported("NewRequest", err)
	return req
}

// finish waits for a round of so many posts, which must all succeed.
func (r *rank) finish(req fabric.Request, posts int) []fabric.Completion {
	done, err := req.Wait(r.ctx)
	require.NoError(r, err)
	require.Len(r, done, posts)
	require.True(r, req.Done(), "Done after Wait")
	for _, c := range done {
		require.NoError(r, c.Err, "a completion of a round for which Wait gave no error")
	}
	return done
}

// allEndIn requires that so many posts ended, all in one kind of error.
func (r *rank) allEndIn(done []fabric.Completion, posts int, want error) {
	require.Len(r, done, posts)
	for _, c := range done {
		require.ErrorIs(r, c.Err, want, "%v with context %d", c.Op, c.Context)
		require.ErrorAs(r, c.Err, new(*fabric.OpError))
	}
}

// endedContext is a context that has been cancelled.
func (r *rank) endedContext() context.Context {
	ctx, cancel := context.WithCancel(r.ctx)
	cancel()
	return ctx
}

func requestRounds(r *rank) {
	sizes := []int{8, 0, large, 1000}
	for _, ch := range []fabric.Channel{r.ep, r.channel(1)} {
		req := r.request(ch)
		for round, pairs := range []int{0, 1, 4, 1, 9, 0, 2} {
			var want []fabric.Completion
			bufs := make([][]byte, pairs)
			for i := range bufs {
				tag, size := uint64(100*round+i), sizes[i%len(sizes)]
				bufs[i] = make([]byte, size)
				require.NoError(r, ch.Send(pattern(tag, size), fabric.SendOp{To: r.other, Tag: tag, Data: ^tag, Context: tag, Request: req}))
				require.NoError(r, ch.Recv(bufs[i], fabric.RecvOp{From: r.other, Tag: tag, Context: tag, Request: req}))
				want = append(want, fabric.Completion{Op: fabric.OpSend, Context: tag, Peer: r.other, Len: size},
					fabric.Completion{Op: fabric.OpRecv, Context: tag, Peer: r.other, Tag: tag, Data: ^tag, Len: size, Size: size})
			}
			done := slices.Clone(r.finish(req, 2*pairs))
			for i, c := range done {
				if c.Op == fabric.OpSend { // its other fields are the provider's choice
					done[i] = fabric.Completion{Op: c.Op, Context: c.Context, Peer: c.Peer, Len: c.Len}
				}
			}
			require.ElementsMatch(r, want, done)
			for i, buf := range bufs {
				r.holds(buf, uint64(100*round+i))
			}
		}
	}
}

func neverRefused(r *rank) {
	const count, plainTag = 24, 1
	req, bufs := r.request(r.ep), make([][]byte, count)
	size := func(i int) int { return []int{8, eagerLimit + 1, 0}[i%3] }
	post := func(from, to int) {
		for i := from; i < to; i++ {
			if r.id == 0 {
				require.NoError(r, r.ep.Send(pattern(uint64(i), size(i)), fabric.SendOp{To: r.other, Request: req}))
			} else {
				bufs[i] = make([]byte, size(i))
				require.NoError(r, r.ep.Recv(bufs[i], fabric.RecvOp{Request: req}))
			}
		}
	}
	plain := func() error {
		if r.id == 0 {
			return r.ep.Send(make([]byte, large), fabric.SendOp{To: r.other, Tag: plainTag})
		}
		return r.ep.Recv(make([]byte, large), fabric.RecvOp{Tag: plainTag})
	}
	for first := range 2 { // the rank that posts while the other has not, so that its queue stays full
		r.on(first, func() {
			post(0, count/2)
			require.NoError(r, plain(), "a post behind others that name a request")
			require.False(r, r.accepted(plain()), "a post beyond the queue")
			require.NoError(r, r.ep.Post(fabric.Completion{Op: fabric.OpCollective})) // fills the CQ
			post(count/2, count)
			require.EqualValues(r, 1, r.ep.Stats().Refused)
		})
		if r.id != first {
			require.NoError(r, plain())
			require.NoError(r, r.ep.Post(fabric.Completion{Op: fabric.OpCollective}))
			post(0, count)
		}
		r.finish(req, count)
		r.ok(fabric.OpCollective, 0)
		r.ok([]fabric.Op{fabric.OpSend, fabric.OpRecv}[r.id], 0)
		for i, buf := range bufs {
			r.holds(buf, uint64(i))
		}
		r.meet()
	}
}

func contextsOf(done []fabric.Completion) (contexts []uint64) {
	for _, c := range done {
		contexts = append(contexts, c.Context)
	}
	return contexts
}

func requestErrors(r *rank) {
	channels := []fabric.Channel{r.ep, r.channel(1)}
	for _, ch := range channels {
		req := r.request(ch)
		// The receives end from the last to the first: cancelled, truncated, and whole.
		r.on(1, func() {
			for i, size := range []int{8, 4, 8} {
				require.NoError(r, ch.Recv(make([]byte, size), fabric.RecvOp{Tag: uint64(i), Context: uint64(i), Request: req}))
			}
			require.NoError(r, ch.Cancel(2))
		})
		r.both(func() {
			for _, tag := range []uint64{1, 0} {
				require.NoError(r, ch.Send(pattern(tag, 8), fabric.SendOp{To: r.other, Tag: tag, Flags: fabric.Delivered, Request: req}))
				r.finish(req, 1)
			}
		}, func() {
			done, err := req.Wait(r.ctx)
			require.Equal(r, []uint64{2, 1, 0}, contextsOf(done))
			require.ErrorIs(r, err, fabric.ErrCanceled)
			r.allEndIn(done[:1], 1, fabric.ErrCanceled)
			r.allEndIn(done[1:2], 1, fabric.ErrTruncated)
			require.NoError(r, done[2].Err)
			r.finish(req, 0) // the error went with its round
		})
	}
	for _, ch := range channels {
		req := r.request(ch)
		r.greet()
		require.NoError(r, ch.Recv(nil, fabric.RecvOp{From: r.other, Tag: 8, Request: req}))
		for range 3 { // with the least credit, some have not left
			require.NoError(r, ch.Send(make([]byte, large), fabric.SendOp{To: r.other, Tag: 9, Request: req}))
		}
		r.meet()
		r.on(0, func() { require.NoError(r, r.ep.Disconnect(r.other)) })
		done, err := req.Wait(r.ctx)
		require.ErrorIs(r, err, fabric.ErrPeerLost)
		r.allEndIn(done, 4, fabric.ErrPeerLost)
		r.meet()
	}
}

func requestInjects(r *rank) {
	const count = 12
	req, buf := r.request(r.ep), make([]byte, r.info.Limits.InjectSize)
	size := func(i uint64) int { return []int{min(8, len(buf)), len(buf), 0}[i%3] }
	for range 2 { // without a link, and with one
		r.on(0, func() {
			for i := range uint64(count) {
				require.NoError(r, r.ep.Send(fill(buf[:size(i)], i), fabric.SendOp{To: r.other, Tag: i, Flags: fabric.Inject, Request: req}))
				clear(buf)
			}
		})
		r.both(func() { r.finish(req, count) }, func() {
			for i := range uint64(count) {
				r.expect(r.other, i, size(i))
			}
		})
	}
}

func requestAccesses(r *rank) {
	const count, small = 6, 8
	req := r.request(r.ep)
	t := r.expose(count*large+small, fabric.RegionConfig{Access: allRights})
	at := func(offset int, flags fabric.Flags) fabric.RMAOp {
		op := t.flagged(offset, flags)
		op.Request = req
		return op
	}
	r.on(0, func() {
		for i := range count {
			require.NoError(r, r.ep.Write(pattern(uint64(i), large), at(small+i*large, 0)))
		}
		word := pattern(count, small)
		require.NoError(r, r.ep.Write(word, at(0, fabric.Inject)))
		clear(word)
		for _, c := range r.finish(req, count+1) {
			require.Equal(r, fabric.OpWrite, c.Op)
		}

		bufs := make([][]byte, count)
		for i := range bufs {
			bufs[i] = make([]byte, large)
			require.NoError(r, r.ep.Read(bufs[i], at(small+i*large, 0)))
		}
		require.NoError(r, r.ep.Write(word, at(2*count*large, 0)))
		add := t.atomic(fabric.AtomicAdd, fabric.Uint64)
		add.Result, add.Request = make([]byte, small), req
		require.NoError(r, r.ep.Atomic(word, add))
		done, err := req.Wait(r.ctx)
		require.ErrorIs(r, err, fabric.ErrOutOfRange)
		require.Len(r, done, count+2)
		for _, c := range done {
			require.Equal(r, c.Op == fabric.OpWrite, c.Err != nil, "whether the %v failed", c.Op)
		}
		for i, buf := range bufs {
			r.holds(buf, uint64(i))
		}
		r.holds(add.Result, count)
	})
}

func notifyRounds(r *rank) {
	req, buf := r.request(r.ep), make([]byte, large)
	r.on(1, func() {
		req.Notify(1) // of a round with no posts
		r.take(fabric.OpRequest, 1)
		r.finish(req, 0)
		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 1, Request: req}))
		require.NoError(r, r.ep.Recv(buf, fabric.RecvOp{Tag: 2, Request: req}))
		req.Notify(2)
	})
	r.on(0, func() { r.give(r.other, 1, 0) })
	r.on(1, r.staysQuiet)
	r.both(func() {
		r.give(r.other, 2, large)
		r.give(r.other, 3, 0)
		r.give(r.other, 4, 0)
	}, func() {
		r.take(fabric.OpRequest, 2)
		require.True(r, req.Done())
		r.finish(req, 2)
		r.holds(buf, 2)

		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 3, Request: req}))
		require.NoError(r, req.Await(r.ctx))
		req.Notify(3)
		r.take(fabric.OpRequest, 3)
		r.finish(req, 1)

		require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: 4, Request: req})) // this round raises nothing
		r.finish(req, 1)
	})
	notifyHandler(r)
}

// notifyHandler has a handler collect each round, and start the next.
func notifyHandler(r *rank) {
	const rounds = 10
	var ch fabric.Channel
	var req fabric.Request
	start := func(round uint64) {
		assert.NoError(r, ch.Recv(nil, fabric.RecvOp{From: r.other, Tag: round, Request: req}))
		assert.NoError(r, ch.Send(nil, fabric.SendOp{To: r.other, Tag: round, Request: req}))
		req.Notify(round)
	}
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 1, Handler: func(c fabric.Completion) {
		assert.Equal(r, fabric.OpRequest, c.Op)
		done, err := req.Wait(r.ctx)
		assert.NoError(r, err)
		assert.Len(r, done, 2)
		if c.Context < rounds {
			start(c.Context + 1)
		} else {
			assert.NoError(r, r.ep.Post(c))
		}
	}})
	require.NoError(r, err)
	req = r.request(ch)
	start(1)
	r.take(fabric.OpRequest, rounds)
}

func requestMisuse(r *rank) {
	self, buf, ch := r.peers[0], make([]byte, 8), r.channel(1)
	own, channels := r.request(r.ep), r.request(ch)
	send := func(op fabric.SendOp) error { op.To = self; return r.ep.Send(buf, op) }
	r.allFail(fabric.ErrInvalid, map[string]error{
		"a channel's request on the endpoint": send(fabric.SendOp{Request: channels}),
		"the endpoint's request on a channel": ch.Recv(buf, fabric.RecvOp{Request: own}),
		"another channel's request":           r.channel(2).Send(buf, fabric.SendOp{To: self, Request: channels}),
		"another endpoint's request":          send(fabric.SendOp{Request: r.request(r.open(nil).ep)}),
		"another provider's request":          send(fabric.SendOp{Request: fabric.UnsupportedRequest{}}),
		"a quiet send":                        send(fabric.SendOp{Request: own, Flags: fabric.Quiet}),
		"a quiet receive":                     r.ep.Recv(buf, fabric.RecvOp{Request: own, Flags: fabric.Quiet}),
		"a counted send":                      send(fabric.SendOp{Request: own, Counter: r.counter()}),
		"Multi":                               r.ep.Recv(buf, fabric.RecvOp{Request: own, Flags: fabric.Multi | fabric.Untagged}),
		"another wrong argument":              send(fabric.SendOp{Request: own, Tag: 1, Flags: fabric.Untagged}),
		"Detach with no request":              ch.Send(buf, fabric.SendOp{To: self, Flags: fabric.Detach}),
		"Detach on the endpoint":              send(fabric.SendOp{Request: own, Flags: fabric.Detach}),
	})
	require.ErrorIs(r, r.ep.Send(buf, fabric.SendOp{To: self + 1000, Request: own}), fabric.ErrBadPeer)
	for _, req := range []fabric.Request{own, channels} {
		require.True(r, req.Done(), "a refused post joined the round")
		r.finish(req, 0)
	}
	r.nothingToPeek(fabric.RecvOp{Ignore: anyTag})
}

func requestEnded(r *rank) {
	req := r.request(r.ep)
	for range 2 {
		require.Empty(r, req.Ended(nil), "before the round's first post")
		for tag := range uint64(3) {
			require.NoError(r, r.ep.Recv(nil, fabric.RecvOp{Tag: tag, Context: tag, Request: req}))
		}
		want := []fabric.Completion{{Context: 99}} // the caller's own, which must stay
		for _, tag := range []uint64{2, 0, 1} {
			require.False(r, req.Done())
			r.meet()
			r.send(nil, fabric.SendOp{To: r.other, Tag: tag, Flags: fabric.Inject})
			r.until("a receive ends", func() bool { return len(req.Ended(nil)) == len(want) })
			want = append(want, fabric.Completion{Op: fabric.OpRecv, Context: tag, Peer: r.other, Tag: tag})
			require.Equal(r, want, req.Ended(want[:1:1]))
		}
		require.Equal(r, want[1:], r.finish(req, 3))
	}
}

func guardedReceives(r *rank) {
	const wanted = 7
	req := r.request(r.ep)
	require.ErrorIs(r, r.ep.Recv(nil, fabric.RecvOp{Flags: fabric.Guarded}), fabric.ErrInvalid, "without a request")
	for _, size := range []int{8, 9000, large} {
		for _, early := range []bool{false, true} { // whether the message comes before its receive
			for _, data := range []uint64{wanted + 1, wanted} {
				buf := pattern(2, size)
				post := func() {
					op := fabric.RecvOp{From: r.other, Data: wanted, Flags: fabric.Guarded, Request: req}
					if size == large {
						op.Rest = [][]byte{buf[8:]}
						r.recv(buf[:8], op)
					} else {
						r.recv(buf, op)
					}
				}
				if !early {
					r.on(1, post)
				}
				r.both(func() {
					r.send(pattern(1, size), fabric.SendOp{To: r.other, Data: data})
					r.ok(fabric.OpSend, 0)
				}, func() {
					if early {
						r.arrival(fabric.RecvOp{})
						post()
					}
					done, err := req.Wait(r.ctx)
					require.Equal(r, []uint64{data, uint64(size)}, []uint64{done[0].Data, uint64(done[0].Size)})
					if data == wanted {
						require.NoError(r, err)
						r.holds(buf, 1)
					} else {
						require.ErrorIs(r, err, fabric.ErrTruncated)
						require.Zero(r, done[0].Len)
						r.holds(buf, 2)
					}
				})
			}
		}
	}
}

func inspectQueues(r *rank) {
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 5, Handler: func(fabric.Completion) {}})
	require.NoError(r, err)
	inspector, ok := ch.(fabric.Inspector)
	if !ok {
		r.skip("the provider does not support Inspector")
	}
	arrivals, req := r.counter(), r.request(ch)
	require.NoError(r, inspector.CountArrivals(arrivals))
	require.NoError(r, ch.Recv(make([]byte, 3), fabric.RecvOp{Tag: 8, Ignore: 16, Request: req}))
	r.meet()
	sends := r.request(ch)
	for tag := range uint64(2) {
		require.NoError(r, ch.Send(nil, fabric.SendOp{To: r.other, Tag: tag, Data: 9, Request: sends}))
	}
	r.finish(sends, 2)
	require.NoError(r, arrivals.Wait(r.ctx, 2))
	require.Equal(r, fabric.Backlog{
		Posts:     []fabric.Pending{{Op: fabric.OpRecv, Tag: 8, Ignore: 16, Size: 3}},
		Unmatched: []fabric.Message{{From: r.other, Data: 9}},
		More:      1,
	}, inspector.Backlog(1))
	r.meet()
	require.NoError(r, ch.Close())
}
