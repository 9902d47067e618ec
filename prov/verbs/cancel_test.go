//go:build verbs && cgo

package verbs

import (
	"bytes"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// cancel cancels the operations with context 0, and returns the error of the next to end.
func (n *node) cancel() error {
	n.t.Helper()
	limit := 50 * time.Millisecond
	if inGuest() {
		limit *= 30
	}
	start := time.Now()
	err := n.result(n.Cancel(0))
	n.t.Log("the cancel took", time.Since(start))
	require.Less(n.t, time.Since(start), limit)
	return err
}

// paused returns a link to a node that does nothing unless the test has it progress.
func (s setup) paused(t *testing.T) (a, b *node) {
	a = s.node(t)
	s.manual = true
	a, b = introduce(a, s.node(t))
	connect(a, b)
	return a, b
}

// startPull runs a node with manual progress until its device has the first requests of a
// pull, and keeps it from seeing their end.
func (n *node) startPull() {
	n.t.Helper()
	lane := &n.onlyLink().lane
	for start := time.Now(); !lane.ready; {
		require.NoError(n.t, n.Progress())
		require.Less(n.t, time.Since(start), hangLimit)
	}
	lane.ready = false
	defer func() {
		lane.ready = true
		lane.postBatch()
	}()
	for start := time.Now(); lane.waiting.first == nil; {
		require.NoError(n.t, n.Progress())
		require.Less(n.t, time.Since(start), hangLimit)
	}
}

// receivesNext checks that b's one posted receive gets a's next message, and no earlier one.
func receivesNext(a, b *node, in []byte) {
	a.t.Helper()
	out := pattern(large-1, 99)
	require.NoError(a.t, a.Send(out, fabric.SendOp{To: a.peer}))
	c := b.next()
	for n, start := 0, time.Now(); n == 0; { // b's answer may still wait for room
		var err error
		n, err = a.cq.Read(a.done[:])
		require.NoError(a.t, errors.Join(err, b.Progress()))
		require.Less(a.t, time.Since(start), hangLimit)
	}
	require.NoError(a.t, errors.Join(c.Err, a.done[0].Err))
	require.True(a.t, bytes.Equal(out, in[:c.Len]))
	require.Zero(a.t, a.Stats().LinksLost)
}

func TestCancelToStoppedPeer(t *testing.T) {
	leaksNothing(t)
	a, child := echo(t, setup{})
	require.NoError(t, a.Send(nil, fabric.SendOp{To: a.peer, Flags: fabric.Quiet}))
	a.must(a.Recv(nil, fabric.RecvOp{}))
	stop(t, child)
	a.must(a.Send(nil, fabric.SendOp{To: a.peer, Flags: fabric.Transmitted}))
	out := mapped(t, large)
	for i := range 5 {
		require.NoError(t, a.Send(fill(out, i), fabric.SendOp{To: a.peer}))
		require.ErrorIs(t, a.cancel(), fabric.ErrCanceled)
		replace(t, out)
	}
	require.Equal(t, 5, a.stat("revocations"))

	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	a.must(a.Recv(nil, fabric.RecvOp{}))
	require.NoError(t, a.Send(fill(out, 9), fabric.SendOp{To: a.peer, Flags: fabric.Quiet}))
	in := make([]byte, large)
	a.must(a.Recv(in, fabric.RecvOp{}))
	require.True(t, bytes.Equal(out, in))
	require.Zero(t, a.Stats().LinksLost)
}

func TestCancelDuringPull(t *testing.T) {
	for name, s := range map[string]setup{
		"read whole": {},
		"in parts":   {Config: Config{MaxTransfer: 100}},
		"least":      least,
	} {
		t.Run(name, func(t *testing.T) {
			a, b := s.paused(t)
			out, in := fill(mapped(t, large), 1), make([]byte, large)
			require.NoError(t, b.Recv(in, fabric.RecvOp{}))
			require.NoError(t, a.Send(out, fabric.SendOp{To: a.peer}))
			b.startPull()
			require.ErrorIs(t, a.cancel(), fabric.ErrCanceled)
			replace(t, out)
			receivesNext(a, b, in)
			require.Equal(t, name == "in parts", b.stat("repairs") == 1, "the key has ended with the send")
		})
	}
}

// The receiver has stopped between the steps that it takes on the board.
func TestCancelAfterClaim(t *testing.T) {
	for name, want := range map[string]error{"taken": nil, "given up": fabric.ErrCanceled} {
		t.Run(name, func(t *testing.T) {
			a, b := setup{}.paused(t)
			const claimed, taken = 8, 12 // in the first place, for its first offer
			board := b.onlyLink().board.buf
			board[claimed] = 1
			require.NoError(t, a.Send(pattern(large, 1), fabric.SendOp{To: a.peer}))
			require.NoError(t, a.Cancel(0))
			require.Eventually(t, func() bool { return a.stat("revocations") > 2 }, hangLimit, time.Millisecond)
			if want == nil {
				board[taken] = 1
			} else {
				board[claimed] = 0
			}
			require.ErrorIs(t, a.next().Err, want)
		})
	}
}

func TestCancelRacesWithPull(t *testing.T) {
	a, b := setup{Config: Config{MaxTransfer: large / 4}, domain: fabric.DomainConfig{CacheEntries: -1}}.paused(t)
	out, in, outcomes := mapped(t, large), make([]byte, large), map[bool]int{}
	for i := range rounds(100) {
		require.NoError(t, b.Recv(in, fabric.RecvOp{}))
		require.NoError(t, a.Send(fill(out, i), fabric.SendOp{To: a.peer}))
		b.startPull()
		revocations := a.stat("revocations")
		require.NoError(t, a.Cancel(0))
		ended := make(chan fabric.Completion, 1)
		go func() {
			var c [1]fabric.Completion
			_, _ = a.cq.Wait(t.Context(), c[:]) // It fails only when the test is over.
			clear(out)
			ended <- c[0]
		}()
		for a.stat("revocations") == revocations && len(ended) == 0 { // The receiver wakes as the revocation leaves.
			time.Sleep(50 * time.Microsecond)
		}
		time.Sleep(time.Duration(i%10) * 100 * time.Microsecond)
		for len(ended) == 0 {
			require.NoError(t, b.Progress())
		}
		err := (<-ended).Err
		if outcomes[err == nil]++; err == nil {
			require.NoError(t, b.next().Err)
			require.True(t, bytes.Equal(pattern(large, i), in))
		} else {
			require.ErrorIs(t, err, fabric.ErrCanceled)
			receivesNext(a, b, in)
		}
	}
	t.Log("delivered:", outcomes)
}

func TestOffersBeyondTheBoardAreCopied(t *testing.T) {
	const count = wire.Places + 2
	a, b := setup{endpoint: fabric.EndpointConfig{Depth: 2 * count}}.paused(t)
	out := pattern(large, 1)
	for range count {
		require.NoError(t, a.Send(out, fabric.SendOp{To: a.peer}))
	}
	require.Equal(t, 2, a.stat("declined"))
	require.NoError(t, a.Cancel(0))
	for range count {
		require.ErrorIs(t, a.next().Err, fabric.ErrCanceled)
	}
	in := make([]byte, large)
	require.NoError(t, b.Recv(in, fabric.RecvOp{}))
	receivesNext(a, b, in)
	require.Equal(t, 1, b.stat("pulls"), "the places are free again")
}

func TestCancelWhileLaneAwaitsRepair(t *testing.T) {
	a, b := setup{}.paused(t)
	buf, gone := make([]byte, large), b.region(make([]byte, 8), fabric.RemoteRead)
	op := fabric.RMAOp{Peer: a.peer, Region: b.region(buf, fabric.RemoteRead|fabric.RemoteWrite).Handle()}
	require.NoError(t, gone.Close())
	require.NoError(t, a.Read(make([]byte, 8), fabric.RMAOp{Peer: a.peer, Region: gone.Handle()}))
	require.Eventually(t, func() bool { return a.stat("repairs") == 1 }, hangLimit, time.Millisecond)
	require.ErrorIs(t, a.cancel(), fabric.ErrCanceled)

	kept := op
	kept.Context = 1
	require.NoError(t, a.Write([]byte{7}, kept))
	out := pattern(large, 1)
	for _, post := range []func() error{
		func() error { return a.Write(out, op) },
		func() error { return a.Read(out, op) },
		func() error { return a.Send(out, fabric.SendOp{To: a.peer}) },
	} {
		require.NoError(t, post())
		require.ErrorIs(t, a.cancel(), fabric.ErrCanceled)
	}
	kept.Offset = 1
	require.NoError(t, a.Write([]byte{8}, kept))
	require.NoError(t, b.Recv(nil, fabric.RecvOp{}))
	require.NoError(t, a.Send(nil, fabric.SendOp{To: a.peer, Flags: fabric.Quiet}))
	require.NoError(t, errors.Join(b.next().Err, a.next().Err, a.next().Err))
	require.True(t, bytes.Equal(append([]byte{7, 8}, make([]byte, large-2)...), buf))
}

func TestLongReadIsCutShort(t *testing.T) {
	const size, part = 16 << 20, 16
	a, b := setup{Config: Config{MaxTransfer: part}, endpoint: fabric.EndpointConfig{Depth: 4}}.pair(t)
	connect(a, b)
	out, in := pattern(size, 1), make([]byte, size)
	require.NoError(t, a.Read(in, fabric.RMAOp{Peer: a.peer, Region: b.region(out, fabric.RemoteRead).Handle()}))
	if err := a.result(a.Cancel(0)); err == nil { // The target was quicker with its copy.
		require.True(t, bytes.Equal(out, in))
	} else {
		require.ErrorIs(t, err, fabric.ErrCanceled)
	}
	require.Less(t, a.stat("rdma_requests"), size/part/2)
	carry(a, b, pattern(100, 2), make([]byte, 100))
}

func TestOnlyUnacknowledgedSendsAreLost(t *testing.T) {
	for name, promised := range map[string]bool{"announcement": false, "message": true} {
		t.Run(name, func(t *testing.T) {
			a, b := setup{}.paused(t)
			a.must(a.Send(nil, fabric.SendOp{To: a.peer, Flags: fabric.Transmitted}))
			require.NoError(t, b.onlyLink().qp.Halt()) // as when its process has just ended
			if promised {
				a.must(a.Send(nil, fabric.SendOp{To: a.peer}))
			}
			require.NoError(t, a.Send(make([]byte, large), fabric.SendOp{To: a.peer}))
			b.port.dropID(&b.onlyLink().id)
			err := a.next().Err
			require.ErrorIs(t, err, fabric.ErrPeerLost)
			require.Equal(t, promised, errors.Is(err, fabric.ErrUndelivered), "%v", err)
		})
	}
}

func TestNoLossWhenPeerHadEverything(t *testing.T) {
	t.Run("exit", func(t *testing.T) {
		a, child := echo(t, setup{})
		require.NoError(t, a.Send(pattern(10_000, 1), fabric.SendOp{To: a.peer, Flags: fabric.Quiet}))
		a.must(a.Recv(make([]byte, 10_000), fabric.RecvOp{}))
		require.NoError(t, a.Recv(nil, fabric.RecvOp{From: a.peer}))
		require.NoError(t, child.Process.Kill())
		err := a.next().Err
		require.ErrorIs(t, err, fabric.ErrPeerLost)
		require.NotErrorIs(t, err, fabric.ErrUndelivered)
		a.shut()
	})
	t.Run("close", func(t *testing.T) {
		a, b := setup{}.pair(t)
		carry(a, b, pattern(10_000, 1), make([]byte, 10_000))
		require.NoError(t, a.Recv(nil, fabric.RecvOp{From: a.peer}))
		b.shut()
		require.NotErrorIs(t, a.next().Err, fabric.ErrUndelivered)
		a.shut()
	})
}
