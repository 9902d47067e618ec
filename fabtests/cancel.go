package fabtests

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func cancelCases() []*spec {
	return []*spec{
		{name: "cancel/peek", guarantee: peekClaimCancel, variants: everyWay, body: peek,
			checks: "Peek describes the message that a receive would get, and leaves it there"},
		{name: "cancel/claim", guarantee: peekClaimCancel, variants: everyWay, queue: 2, body: claim,
			checks: "a claimed message goes to its ticket, once, and to no other receive"},
		{name: "cancel/receive", guarantee: peekClaimCancel, variants: everyWay, queue: 3, body: cancelReceives,
			checks: "Cancel ends the unmatched receives with its context, once, and no others"},
		{name: "cancel/send", guarantee: peekClaimCancel, variants: everyWay, body: cancelSend,
			checks: "an unmatched large send can be cancelled, and is then never received"},
		{name: "cancel/race-receive", guarantee: peekClaimCancel, variants: everyWay, body: cancelRacesReceive,
			checks: "a receive that is cancelled as its message comes has all the data, or leaves all to the next and is then untouched"},
		{name: "cancel/race-send", guarantee: peekClaimCancel, variants: mixed, queue: 2, body: cancelRacesSend,
			checks: "a send that is cancelled as it is matched is received if, and only if, it succeeds"},
		{name: "cancel/stalled", guarantee: peekClaimCancel, variants: []variant{procs}, body: cancelStalled,
			checks: "a cancel that a stopped peer cannot answer gives the buffer back after the peer timeout"},
	}
}

func (n *node) nothingToPeek(op fabric.RecvOp) {
	m, found, err := n.ep.Peek(op)
	require.NoError(n.r, err)
	require.False(n.r, found, "Peek found %+v", m)
}

func peek(r *rank) {
	for _, size := range []int{0, 8, large} {
		r.on(1, func() { r.nothingToPeek(fabric.RecvOp{Ignore: anyTag}) })
		r.both(func() {
			r.send(pattern(5, size), fabric.SendOp{To: r.other, Tag: 5, Data: 6})
			r.ok(fabric.OpSend, 0)
		}, func() {
			want := fabric.Message{From: r.other, Tag: 5, Data: 6, Size: size}
			require.Equal(r, want, r.arrival(fabric.RecvOp{Ignore: anyTag}))
			require.Equal(r, want, r.arrival(fabric.RecvOp{From: r.other, Tag: 5}))
			r.nothingToPeek(fabric.RecvOp{Tag: 4})
			r.nothingToPeek(fabric.RecvOp{From: r.peers[1], Tag: 5})
			r.nothingToPeek(fabric.RecvOp{Flags: fabric.Untagged})
			r.expect(r.other, 5, size)
		})
	}
}

func claim(r *rank) {
	for _, size := range []int{8, large} {
		buf, later := make([]byte, size), make([]byte, 8)
		r.both(func() { r.give(r.other, 1, size) }, func() {
			m := r.arrival(fabric.RecvOp{Tag: 1, Flags: fabric.Claim})
			require.NotZero(r, m.Ticket)
			require.Equal(r, size, m.Size)
			r.nothingToPeek(fabric.RecvOp{Ignore: anyTag})
			r.recv(later, fabric.RecvOp{Ignore: anyTag, Context: 2})
			r.recv(buf, fabric.RecvOp{Claimed: m.Ticket, Context: 1})
			c := r.ok(fabric.OpRecv, 1)
			require.Equal(r, fabric.Completion{Op: fabric.OpRecv, Context: 1, Peer: r.other, Tag: 1, Len: size, Size: size}, c)
			r.holds(buf, 1)
			require.ErrorIs(r, r.ep.Recv(buf, fabric.RecvOp{Claimed: m.Ticket}), fabric.ErrNotFound)
		})
		r.both(func() { r.give(r.other, 2, 8) }, func() {
			r.ok(fabric.OpRecv, 2)
			r.holds(later, 2)
		})
	}
}

func cancelReceives(r *rank) {
	cancelled, kept := marked(8), make([]byte, 8)
	r.on(1, func() {
		require.ErrorIs(r, r.ep.Cancel(1), fabric.ErrNotFound)
		r.recv(cancelled, fabric.RecvOp{Tag: 1, Context: 1})
		r.recv(cancelled, fabric.RecvOp{From: r.other, Ignore: anyTag, Context: 1, Flags: fabric.Quiet})
		r.recv(kept, fabric.RecvOp{Tag: 1, Context: 2})
		require.NoError(r, r.ep.Cancel(1))
		r.fails(fabric.OpRecv, 1, fabric.ErrCanceled)
		r.fails(fabric.OpRecv, 1, fabric.ErrCanceled)
		require.ErrorIs(r, r.ep.Cancel(1), fabric.ErrNotFound)
	})
	r.both(func() { r.give(r.other, 1, 8) }, func() {
		r.ok(fabric.OpRecv, 2)
		require.ErrorIs(r, r.ep.Cancel(2), fabric.ErrNotFound)
		r.holds(kept, 1)
		r.untouched(cancelled)
	})
}

func cancelSend(r *rank) {
	for _, announced := range []bool{false, true} {
		r.on(0, func() { r.send(pattern(9, large), fabric.SendOp{To: r.other, Tag: 1, Context: 1}) })
		if announced {
			r.on(1, func() { r.arrival(fabric.RecvOp{Tag: 1}) })
		}
		r.on(0, func() {
			require.NoError(r, r.ep.Cancel(1))
			r.fails(fabric.OpSend, 1, fabric.ErrCanceled)
		})
		r.both(func() { r.give(r.other, 1, large) }, func() { r.expect(r.other, 1, large) })
	}
}

// dawdle lets a random time pass, up to most, which a sleep would overshoot.
func dawdle(random *rand.Rand, most time.Duration) {
	for end := time.Now().Add(time.Duration(random.Int64N(int64(most)))); time.Now().Before(end); {
		runtime.Gosched()
	}
}

func (r *rank) random() *rand.Rand { return rand.New(rand.NewPCG(uint64(r.id), 1)) }

// cancelLate cancels an operation that may have ended already.
func (n *node) cancelLate(context uint64) {
	if err := n.ep.Cancel(context); err != nil {
		require.ErrorIs(n.r, err, fabric.ErrNotFound)
	}
}

func cancelRacesReceive(r *rank) {
	random := r.random()
	for round := range uint64(r.count(100, 10000)) {
		size := 64
		if r.job.Full && round%100 == 0 {
			size = 10 * mib
		} else if round%10 == 0 {
			size = r.bulk(mib)
		}
		buf := marked(size)
		if r.meet(); r.id == 0 {
			r.give(r.other, round, size)
			continue
		}
		r.recv(buf, fabric.RecvOp{Tag: round, Context: round})
		dawdle(random, 200*time.Microsecond)
		r.poll()
		r.cancelLate(round)
		r.cancelLate(round)
		if c := r.take(fabric.OpRecv, round); errors.Is(c.Err, fabric.ErrCanceled) {
			if size > 64 { // it may hold a part of the message, but gets no more
				mark(buf)
			}
			r.expect(r.other, round, size)
			r.untouched(buf)
		} else {
			require.NoError(r, c.Err)
			r.holds(buf, round)
		}
		require.ErrorIs(r, r.ep.Cancel(round), fabric.ErrNotFound)
	}
}

func cancelRacesSend(r *rank) {
	random, buf := r.random(), make([]byte, 64*kib)
	for round := range uint64(r.count(60, 5000)) {
		if r.meet(); r.id == 0 {
			r.send(fill(buf, round), fabric.SendOp{To: r.other, Context: round})
			dawdle(random, 100*time.Microsecond)
			r.cancelLate(round)
			c := r.take(fabric.OpSend, round)
			if c.Err != nil {
				require.ErrorIs(r, c.Err, fabric.ErrCanceled)
				r.give(r.other, 0, 1) // for the receive to get instead
			}
			tell(r, 1, c.Err == nil)
			continue
		}
		dawdle(random, 100*time.Microsecond)
		r.recv(buf, fabric.RecvOp{Context: round})
		if c := r.ok(fabric.OpRecv, round); hear[bool](r, 0) {
			require.Equal(r, len(buf), c.Len)
			r.holds(buf, round)
		} else {
			require.Equal(r, 1, c.Len)
		}
	}
}

// impatient reopens the rank's endpoint with a short peer timeout, and returns that.
func (r *rank) impatient() time.Duration {
	timeout := r.limit(100 * time.Millisecond)
	r.rejoin(func(s *settings) { s.domain.PeerTimeout = timeout })
	return timeout
}

func cancelStalled(r *rank) {
	timeout := r.impatient()
	r.on(0, func() { r.send(make([]byte, large), fabric.SendOp{To: r.other, Context: 1}) })
	r.on(1, func() { r.arrival(fabric.RecvOp{}) })
	r.on(0, func() {
		r.freeze(1)
		defer r.signal(1, syscall.SIGCONT)
		began := time.Now()
		require.NoError(r, r.ep.Cancel(1))
		if c := r.take(fabric.OpSend, 1); !errors.Is(c.Err, fabric.ErrCanceled) {
			require.ErrorIs(r, c.Err, fabric.ErrPeerLost)
			require.GreaterOrEqual(r, time.Since(began), timeout, "the link was broken before its time")
		}
	})
}
