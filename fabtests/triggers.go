package fabtests

import (
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func triggerCases() []*spec {
	return needing(fabric.Triggers|fabric.Counters|fabric.DomainObjects|fabric.Requests|fabric.RMA|fabric.Atomics, []*spec{
		{name: "triggers/operations", guarantee: progress, variants: everyWay, queue: 5, body: triggeredOperations,
			checks: "each kind of operation waits for its threshold, and then starts with no call, from its buffer as it is then"},
		{name: "triggers/order", guarantee: order, variants: everyWay, queue: 6, body: triggerOrder,
			checks: "triggers start by threshold, and then in the order of posting"},
		{name: "triggers/cancel", guarantee: peekClaimCancel, variants: everyWay, queue: 3, body: cancelTriggers,
			checks: "a trigger that is cancelled, or whose channel closes, ends once and never starts"},
		{name: "triggers/errors", guarantee: once, variants: oneRank, ranks: 1, queue: 3, body: triggerErrors,
			checks: "a counter's error or its closing ends its triggers, and those behind them; so does the endpoint's Close"},
		{name: "triggers/lost-peer", guarantee: lostPeer, variants: acrossProcs, queue: 2, body: triggersLosePeer,
			checks: "a trigger that names a lost peer ends without its threshold"},
		{name: "triggers/domain", guarantee: progress, variants: shared, body: domainTriggers,
			checks: "a domain's counter starts an operation on another queue, and wakes one who sleeps on its descriptor"},
		{name: "triggers/chain", guarantee: noDeadlock, variants: onlyLocal, ranks: 1, body: triggerChains,
			checks: "a long chain runs to its end, or fails to its end with errors that do not grow"},
		{name: "triggers/misuse", guarantee: bounded, variants: oneRank, ranks: 1, body: triggerMisuse,
			tune:   func(s *settings) { s.endpoint.TriggerQueue = 1 },
			checks: "a wrong trigger is refused, a full queue of them is back-pressure, and it holds up no other post"},
		{name: "datagram/triggers", guarantee: once, variants: oneRank, ranks: 1, needs: fabric.Datagram, bare: true, body: overDatagrams(triggeredDatagrams),
			checks: "a datagram waits for its trigger too, within the limits of its kind"},
		{name: "triggers/cost", guarantee: bounded, variants: []variant{procs, single}, body: triggersAllocateNothing,
			checks: "a triggered message allocates nothing"},
	})
}

func after(c fabric.Counter, threshold uint64) fabric.Trigger {
	return fabric.Trigger{Counter: c, Threshold: threshold}
}

// triggeredOperations has rank 0 set up a chain, which a message from rank 1 sets off.
func triggeredOperations(r *rank) {
	t := r.expose(8+large, fabric.RegionConfig{Access: allRights})
	came, done := r.counter(), r.counter()
	relayed, readBack, old := make([]byte, large), make([]byte, large), make([]byte, 8)
	r.on(0, func() {
		access, swap := t.at(8), t.atomic(fabric.AtomicSwap, fabric.Uint64)
		access.Counter, swap.Counter, swap.Result = done, done, old
		r.recv(relayed, fabric.RecvOp{Tag: 1, Counter: came})
		require.NoError(r, r.ep.AddAfter(after(came, 1), 10, fabric.AddOp{Counter: done}))
		require.NoError(r, r.ep.WriteAfter(after(done, 10), relayed, access))
		require.NoError(r, r.ep.ReadAfter(after(done, 11), readBack, access))
		require.NoError(r, r.ep.AtomicAfter(after(done, 12), relayed[:8], swap))
		require.NoError(r, r.ep.SendAfter(after(done, 13), readBack, fabric.SendOp{To: r.other, Tag: 1, Context: 7}))
		require.NoError(r, r.ep.Flush(r.ctx, fabric.AnyPeer), "a Flush does not wait for them")
		r.staysQuiet()
		r.counts(done, 0, 0)
	})
	r.on(1, func() {
		r.untouched(t.memory)
		r.give(r.other, 1, large)
		r.expect(r.other, 1, large)
		r.holds(t.memory[8:], 1)
		require.Equal(r, t.memory[:8], t.memory[8:16])
	})
	r.on(0, func() {
		require.Equal(r, large, r.ok(fabric.OpSend, 7).Len)
		r.counts(done, 13, 0)
		r.untouched(old)
	})
}

func triggerOrder(r *rank) {
	thresholds := []uint64{3, 1, 2, 1, 3, 2}
	for _, c := range []fabric.Counter{r.counter(), r.domainCounter()} {
		r.both(func() {
			for i, threshold := range thresholds {
				require.NoError(r, r.ep.SendAfter(after(c, threshold), make([]byte, i%2*large), fabric.SendOp{To: r.other, Tag: uint64(i)}))
			}
			c.Add(3)
			for range thresholds {
				r.ok(fabric.OpSend, 0)
			}
		}, func() {
			for _, want := range []uint64{1, 3, 2, 5, 0, 4} {
				r.recv(make([]byte, large), fabric.RecvOp{Ignore: ^uint64(0)})
				require.Equal(r, want, r.ok(fabric.OpRecv, 0).Tag)
			}
		})
	}
}

func cancelTriggers(r *rank) {
	c, ch, req := r.counter(), r.channel(1), r.request(r.ep)
	r.both(func() {
		for context := range uint64(2) {
			require.NoError(r, r.ep.SendAfter(after(c, 1), nil, fabric.SendOp{To: r.other, Tag: context, Context: context}))
		}
		require.NoError(r, r.ep.Cancel(0))
		r.fails(fabric.OpSend, 0, fabric.ErrCanceled)
		require.ErrorIs(r, r.ep.Cancel(0), fabric.ErrNotFound)

		require.NoError(r, r.ep.SendAfter(after(c, 1), nil, fabric.SendOp{To: r.other, Request: req}))
		require.False(r, req.Done())
		done, _ := req.Wait(r.endedContext())
		r.allEndIn(done, 1, fabric.ErrCanceled)

		require.NoError(r, ch.AddAfter(after(c, 1), 5, fabric.AddOp{Counter: r.counter()}))
		require.NoError(r, ch.Close())
		r.fails(fabric.OpAdd, via(1, 0), fabric.ErrCanceled)
		c.Add(1)
		r.ok(fabric.OpSend, 1)
	}, func() { r.expect(r.other, 1, 0) })
	r.staysQuiet()
	require.Zero(r, r.ep.Stats().QueuedBytes, "a cancelled message came")
}

func triggerErrors(r *rank) {
	self := r.peers[0]
	for _, open := range []func() fabric.Counter{r.counter, r.domainCounter} {
		first, second := open(), open()
		require.NoError(r, r.ep.AddAfter(after(first, 2), 1, fabric.AddOp{Counter: second, Context: 1}))
		require.NoError(r, r.ep.SendAfter(after(second, 1), nil, fabric.SendOp{To: self, Context: 2}))
		r.recv(nil, fabric.RecvOp{Tag: 1, Counter: first})
		r.give(self, 1, 8)
		r.fails(fabric.OpRecv, 0, fabric.ErrTruncated)
		r.staysQuiet()
		first.Add(1)
		require.ErrorIs(r, r.fails(fabric.OpAdd, 1, fabric.ErrNotStarted).Err, fabric.ErrTruncated)
		require.ErrorIs(r, r.fails(fabric.OpSend, 2, fabric.ErrNotStarted).Err, fabric.ErrTruncated)
		r.counts(second, 0, 1)

		require.NoError(r, r.ep.SendAfter(after(first, 9), nil, fabric.SendOp{To: self, Flags: fabric.Quiet}))
		require.NoError(r, first.Close())
		r.fails(fabric.OpSend, 0, fabric.ErrClosed)
	}

	c := r.domainCounter()
	require.NoError(r, r.ep.SendAfter(after(c, 2), nil, fabric.SendOp{To: self}))
	require.NoError(r, r.ep.AddAfter(after(c, 1), 0, fabric.AddOp{Counter: c, Flags: fabric.Report}))
	c.Add(1)
	require.NoError(r, r.ep.Close())
	r.ok(fabric.OpAdd, 0)
	r.fails(fabric.OpSend, 0, fabric.ErrClosed)
	c.Add(1)
}

func triggersLosePeer(r *rank) {
	r.greet()
	if r.id == 1 {
		r.awaitDeath()
	}
	never, sent := r.counter(), r.counter()
	require.NoError(r, r.ep.SendAfter(after(never, 1), nil, fabric.SendOp{To: r.other, Counter: sent}))
	require.NoError(r, r.ep.AddAfter(after(sent, 1), 1, fabric.AddOp{Counter: r.counter()}))
	r.kill(1)
	r.lost(fabric.OpSend, 0, r.other)
	r.fails(fabric.OpAdd, 0, fabric.ErrPeerLost)
	never.Add(1)
	r.lossy = true
}

func domainTriggers(r *rank) {
	c := r.domainCounter()
	nodes, peers := r.openSiblings()
	r.both(func() {
		r.give(r.other, 1, 8)
		r.expect(peers[1], 1, 8)
	}, func() {
		buf := make([]byte, 8)
		require.NoError(r, nodes[1].ep.SendAfter(after(c, 1), buf, fabric.SendOp{To: r.other, Tag: 1}))
		r.recv(buf, fabric.RecvOp{Tag: 1, Counter: c})
	})
	r.on(1, func() {
		n := nodes[1]
		n.ok(fabric.OpSend, 0)
		require.NoError(r, n.ep.AddAfter(after(c, 2), 1, fabric.AddOp{Counter: c, Flags: fabric.Report}))
		for n.arm(); n.readable(r.moment()); n.arm() {
			n.quiet()
		}
		c.Add(1)
		require.True(r, n.readable(r.job.Timeout))
		n.ok(fabric.OpAdd, 0)
		r.counts(c, 3, 0)
	})
}

func triggerChains(r *rank) {
	length := uint64(r.count(20000, 60000))
	for _, open := range []func() fabric.Counter{r.counter, r.domainCounter} {
		chain := func() fabric.Counter {
			c := open()
			for i := length; i > 0; i-- {
				require.NoError(r, r.ep.AddAfter(after(c, i), 1, fabric.AddOp{Counter: c, Context: i}))
			}
			return c
		}
		c := chain()
		c.Add(1)
		require.NoError(r, c.Wait(r.ctx, length+1))

		c = chain()
		r.recv(nil, fabric.RecvOp{Counter: c})
		require.NoError(r, r.ep.Cancel(0))
		r.fails(fabric.OpRecv, 0, fabric.ErrCanceled)
		want := r.fails(fabric.OpAdd, 1, fabric.ErrNotStarted).Err.Error()
		for i := uint64(2); i <= length; i++ {
			require.EqualError(r, r.take(fabric.OpAdd, i).Err, want)
		}
	}
}

func triggerMisuse(r *rank) {
	c, self, closed := r.counter(), fabric.SendOp{To: r.peers[0]}, r.counter()
	require.NoError(r, closed.Close())
	require.ErrorIs(r, r.ep.SendAfter(fabric.Trigger{}, nil, self), fabric.ErrInvalid)
	require.ErrorIs(r, r.ep.SendAfter(after(r.open(nil).counter(), 1), nil, self), fabric.ErrInvalid)
	require.ErrorIs(r, r.ep.SendAfter(after(closed, 1), nil, self), fabric.ErrClosed)
	require.ErrorIs(r, r.ep.SendAfter(after(c, 1), nil, fabric.SendOp{To: self.To, Flags: fabric.Inject}), fabric.ErrInvalid)
	require.ErrorIs(r, r.ep.SendAfter(after(c, 1), nil, fabric.SendOp{To: self.To + 9}), fabric.ErrBadPeer)
	require.ErrorIs(r, r.ep.AtomicAfter(after(c, 1), nil, fabric.AtomicOp{Peer: self.To}), fabric.ErrInvalid)
	require.ErrorIs(r, r.ep.AddAfter(after(c, 1), 1, fabric.AddOp{}), fabric.ErrInvalid)

	for i := range uint64(2) {
		require.NoError(r, r.ep.SendAfter(after(c, i+1), nil, self))
		require.False(r, r.accepted(r.ep.SendAfter(after(c, i+1), nil, self)))
		r.send(nil, fabric.SendOp{To: self.To, Counter: c})
		r.ok(fabric.OpSend, 0)
		r.expect(self.To, 0, 0)
		r.expect(self.To, 0, 0)
	}
}

func triggeredDatagrams(r *rank) {
	c, op := r.counter(), fabric.SendOp{To: r.peers[0], Tag: 1}
	require.ErrorIs(r, r.ep.SendAfter(after(c, 1), make([]byte, r.info.Limits.DatagramSize+1), op), fabric.ErrInvalid)
	require.ErrorIs(r, r.ep.WriteAfter(after(c, 1), nil, fabric.RMAOp{Peer: op.To}), fabric.ErrNotSupported)
	require.NoError(r, r.ep.SendAfter(after(c, 1), pattern(1, 8), op))
	r.staysQuiet()
	c.Add(1)
	r.ok(fabric.OpSend, 0)
	r.expect(fabric.AnyPeer, 1, 8)
}

func triggersAllocateNothing(r *rank) {
	buf := make([]byte, 8)
	r.both(func() { r.give(r.other, 1, 8) }, func() { // the first message that has to wait fills a pool
		r.arrival(fabric.RecvOp{Tag: 1})
		r.expect(r.other, 1, 8)
	})
	for _, c := range []fabric.Counter{r.counter(), r.domainCounter()} {
		var next uint64
		r.allocatesNothing("triggered sends", func() {
			next++
			if r.id == 0 {
				r.frugally(r.ep.Send(buf, fabric.SendOp{To: r.other}))
				r.frugally(r.ep.Recv(buf, fabric.RecvOp{}))
				return
			}
			require.NoError(r, r.ep.SendAfter(after(c, next), buf, fabric.SendOp{To: r.other}))
			r.frugally(r.ep.Recv(buf, fabric.RecvOp{Counter: c}))
		})
	}
}
