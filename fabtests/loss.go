package fabtests

import (
	"errors"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func lossCases() []*spec {
	// The window is larger than a socket's buffers, so that those fill.
	tune := func(s *settings) {
		briefLinger(s)
		s.endpoint.SendQueue, s.endpoint.Window = 32, 8*mib
	}
	const told = ", each send to a stopped peer that succeeded arrives, or its loss is reported"
	return []*spec{
		{name: "loss/disconnect", guarantee: closing, variants: stoppable, tune: tune, checks: "after Disconnect" + told,
			body: leaveStopped(func(r *rank) error { return r.ep.Disconnect(r.other) })},
		{name: "loss/remove", guarantee: closing, variants: stoppable, tune: tune, checks: "after Remove" + told,
			body: leaveStopped(func(r *rank) error { return r.av.Remove(r.other) })},
		{name: "loss/close", guarantee: closing, variants: stoppable, tune: tune, checks: "after Close" + told, body: leaveStopped(nil)},
		{name: "loss/killed", guarantee: closing, variants: stoppable, body: killedStopped,
			checks: "sends that succeeded to a stopped peer, which is then killed, are reported as lost, once"},
		{name: "loss/peer-closed", guarantee: closing, variants: defaultSizes, body: peerClosedFirst,
			checks: "a send to a peer that has closed fails, or its loss is reported"},
		{name: "loss/none-at-close", guarantee: closing, variants: everyWay, body: noFalseAlarm(false),
			checks: "no loss is reported for a peer that received all, and closed"},
		{name: "loss/none-at-exit", guarantee: closing, variants: stoppable, body: noFalseAlarm(true),
			checks: "no loss is reported for a peer that received all, and exited without Close"},
		{name: "loss/earlier-failure", guarantee: closing, variants: oneRank, ranks: 1, body: earlierFailure,
			checks: "Flush reports a failure from before it began, once, unless that has been read"},
		{name: "loss/later-success", guarantee: closing, variants: []variant{single, manualMin}, queue: 2, body: laterSuccess,
			needs:  fabric.RMA | fabric.Requests,
			checks: "Flush keeps its error when a later operation succeeds"},
		{name: "loss/unread-inject", guarantee: closing, variants: oneRank, ranks: 1, body: unreadInject,
			checks: "Close reports an inject that failed, unless the error has been read"},
		{name: "loss/expendable", guarantee: closing, variants: stoppable, body: expendable,
			checks: "Flush and Close leave out the losses and failures of an Expendable channel"},
	}
}

// closeAndTell closes the endpoint, and returns all that it said: by a Flush if one is
// wanted, by Close, and in completions, which stay in got.
func (r *rank) closeAndTell(flush bool) (said error) {
	if flush {
		said = r.ep.Flush(r.ctx, fabric.AnyPeer)
	}
	said = errors.Join(said, r.ep.Close())
	for r.poll() {
		continue
	}
	for _, c := range r.got {
		said = errors.Join(said, c.Err)
	}
	r.shut()
	return said
}

func (n *node) successes() (count int) {
	for _, c := range n.got {
		if c.Err == nil {
			count++
		}
	}
	return count
}

func leaveStopped(leave func(*rank) error) func(*rank) {
	return func(r *rank) {
		r.greet()
		buf := pattern(1, eagerLimit)
		if r.id == 1 {
			r.lossy = true // a link that is cut short cannot tell it that its greeting came
			r.awaitLinkDown(r.other)
			arrived := 0
			for ; r.ep.Stats().QueuedBytes > 0; arrived++ {
				r.recv(buf, fabric.RecvOp{})
				require.EqualValues(r, arrived, r.ok(fabric.OpRecv, 0).Data)
				r.holds(buf, 1)
			}
			tell(r, 0, arrived)
			return
		}
		r.freeze(1)
		r.saturate(func(i int) error { return r.ep.Send(buf, fabric.SendOp{To: r.other, Data: uint64(i)}) })
		if leave != nil {
			require.NoError(r, leave(r))
		}
		said := r.closeAndTell(leave != nil)
		r.signal(1, syscall.SIGCONT)
		require.Positive(r, r.successes())
		if arrived := hear[int](r, 1); arrived < r.successes() {
			require.True(r, errors.Is(said, fabric.ErrUndelivered), "%d sends succeeded, %d arrived, and no loss was reported", r.successes(), arrived)
		}
	}
}

func killedStopped(r *rank) {
	if r.greet(); r.id == 1 {
		r.awaitDeath()
	}
	if info, _ := r.ep.PeerInfo(r.other); info.Path == "verbs" {
		r.skip("an RDMA device acknowledges for a stopped process, and cannot tell what that had read when it died")
	}
	r.freeze(1)
	r.give(r.other, 1, 8)
	r.kill(1)
	r.awaitLinkDown(r.other)
	require.ErrorIs(r, r.ep.Flush(r.ctx, r.other), fabric.ErrUndelivered)
	require.NoError(r, r.closeAndTell(true))
}

func peerClosedFirst(r *rank) {
	for _, flush := range []bool{false, true} {
		r.greet()
		r.whileStill(1, r.shut)
		r.whileStill(0, func() {
			r.send(nil, fabric.SendOp{To: r.other})
			if r.take(fabric.OpSend, 0).Err == nil {
				require.ErrorIs(r, r.closeAndTell(flush), fabric.ErrUndelivered)
			} else {
				r.lossy = true
				r.shut()
			}
		})
		r.join(nil)
	}
}

func noFalseAlarm(exits bool) func(*rank) {
	return func(r *rank) {
		r.greet()
		for tag, size := range []int{8, large, 1000, 0} {
			r.both(func() { r.give(r.other, uint64(tag), size) }, func() { r.expect(r.other, uint64(tag), size) })
		}
		switch {
		case r.id == 1 && exits:
			r.awaitDeath()
		case r.id == 1:
			r.shut()
		default:
			if exits {
				r.kill(1)
			}
			r.awaitLinkDown(r.other)
			require.NoError(r, r.closeAndTell(true))
		}
	}
}

// failInject has an inject fail, and leaves its completion unread.
func (r *rank) failInject(dead fabric.Peer) {
	before := r.ep.Stats().Errors
	require.NoError(r, r.ep.Send(nil, fabric.SendOp{To: dead, Flags: fabric.Inject}))
	r.progressUntil("the inject to fail", func() bool { return r.ep.Stats().Errors > before })
}

func earlierFailure(r *rank) {
	dead := r.insert(r.deadName())
	for _, whom := range []fabric.Peer{dead, fabric.AnyPeer} {
		r.failInject(dead)
		require.NoError(r, r.ep.Flush(r.ctx, r.other), "a Flush of another peer")
		require.ErrorIs(r, r.ep.Flush(r.ctx, whom), fabric.ErrPeerLost)
		require.NoError(r, r.ep.Flush(r.ctx, whom), "the second Flush")
		r.lost(fabric.OpSend, 0, dead)

		r.failInject(dead)
		r.lost(fabric.OpSend, 0, dead)
		require.NoError(r, r.ep.Flush(r.ctx, whom), "a Flush after the error was read")
	}
}

// With manual progress both reads end inside the Flush. The error goes to a request, so
// that only the Flush itself can have kept it.
func laterSuccess(r *rank) {
	t := r.expose(8, fabric.RegionConfig{Access: fabric.RemoteRead})
	r.greet()
	r.on(0, func() {
		beyond, req := t.at(8), r.request(r.ep)
		beyond.Request = req
		require.NoError(r, r.ep.Read(make([]byte, 8), beyond))
		require.NoError(r, r.ep.Read(make([]byte, 8), t.flagged(0, fabric.Fence)))
		require.ErrorIs(r, r.ep.Flush(r.ctx, r.other), fabric.ErrOutOfRange)
		r.ok(fabric.OpRead, 0)
		_, err := req.Wait(r.ctx)
		require.ErrorIs(r, err, fabric.ErrOutOfRange)
	})
}

func unreadInject(r *rank) {
	name := r.deadName()
	dead := r.insert(name)
	r.failInject(dead)
	r.lost(fabric.OpSend, 0, dead)
	require.NoError(r, r.ep.Close(), "a Close after the error was read")
	r.rejoin(nil)

	r.failInject(r.insert(name))
	require.ErrorIs(r, r.ep.Close(), fabric.ErrPeerLost)
	r.shut()
}

func expendable(r *rank) {
	ended := make(chan error, 1)
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 1, Expendable: true, Handler: func(c fabric.Completion) {
		select {
		case ended <- c.Err:
		default:
			assert.Fail(r, "a completion that nothing accounts for", "%+v", c)
		}
	}})
	require.NoError(r, err)
	if r.meet(); r.id == 1 {
		r.awaitDeath()
	}
	send := func(flags fabric.Flags) error {
		require.NoError(r, ch.Send(nil, fabric.SendOp{To: r.other, Flags: flags}))
		require.NoError(r, r.ep.Flush(r.ctx, r.other))
		r.until("the handler", func() bool { return len(ended) > 0 })
		return <-ended
	}
	require.NoError(r, send(fabric.Delivered))
	r.freeze(1)
	require.NoError(r, send(0))
	r.kill(1)
	r.awaitLinkDown(r.other)
	require.ErrorIs(r, send(fabric.Inject), fabric.ErrPeerLost)
	require.NoError(r, r.closeAndTell(true))
}
