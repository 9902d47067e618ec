package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

const (
	usualLimit   = 16 << 10
	raisedLimit  = 32 << 10
	awaitedLimit = 64 << 10
)

// An eagerPair is a sender and a receiver, on a transport with limits of its own.
type eagerPair struct {
	sender, receiver *rig
	to               fabric.Peer
}

func newEagerPair(t *testing.T, ec fabric.EndpointConfig) *eagerPair {
	net := newSimNet(1)
	net.traits.EagerLimit, net.traits.AwaitedLimit = raisedLimit, awaitedLimit
	p := &eagerPair{sender: newRig(t, net, fabric.DomainConfig{}, ec), receiver: newRig(t, net, fabric.DomainConfig{}, ec)}
	p.to = p.sender.insert(p.receiver.ep.Name())
	p.pass(0, true)
	return p
}

// pass moves one message, whose receive is posted before or after it has come.
func (p *eagerPair) pass(size int, awaited bool) (announced bool) {
	t, in, before := p.sender.t, make([]byte, size), p.sender.ep.Stats().Rendezvous
	require.NoError(t, p.sender.ep.Send(noise[:size], fabric.SendOp{To: p.to}))
	if !awaited {
		runAll(p.sender, p.receiver)
	}
	require.NoError(t, p.receiver.ep.Recv(in, fabric.RecvOp{}))
	runAll(p.sender, p.receiver)
	require.NoError(t, p.sender.one().Err)
	require.NoError(t, p.receiver.one().Err)
	require.Equal(t, noise[:size], in)
	return p.sender.ep.Stats().Rendezvous > before
}

// announcedOf passes so many awaited messages, and counts those that were announced.
func (p *eagerPair) announcedOf(count, size int) (announced int) {
	for range count {
		if p.pass(size, true) {
			announced++
		}
	}
	return announced
}

func TestTransportRaisesTheEagerLimit(t *testing.T) {
	p := newEagerPair(t, fabric.EndpointConfig{})
	for _, awaited := range []bool{true, false} {
		require.False(t, p.pass(raisedLimit, awaited))
		require.True(t, p.pass(raisedLimit+1, awaited))
	}
}

func TestLargeMessageWithoutCreditIsAnnounced(t *testing.T) {
	const window, count = 128 << 10, 10
	for size, want := range map[int]int{usualLimit: 0, raisedLimit: count - (window-credit.Cost(0))/credit.Cost(raisedLimit)} {
		p := newEagerPair(t, fabric.EndpointConfig{Window: window})
		for range count { // while the receiver stands still, and so returns no credit
			require.NoError(t, p.sender.ep.Send(noise[:size], fabric.SendOp{To: p.to}))
		}
		require.EqualValues(t, want, p.sender.ep.Stats().Rendezvous, "of %d bytes", size)

		for tag := range uint64(count) {
			require.NoError(t, p.receiver.ep.Recv(make([]byte, size), fabric.RecvOp{Context: tag}))
		}
		runAll(p.sender, p.receiver)
		done := p.receiver.take()
		require.Len(t, done, count)
		for _, c := range done {
			require.NoError(t, c.Err)
			require.Equal(t, size, c.Len)
		}
	}
}

func TestAwaitedRun(t *testing.T) {
	const run = 8
	p := newEagerPair(t, fabric.EndpointConfig{})
	require.Equal(t, run-1, p.announcedOf(run-1, awaitedLimit))
	require.True(t, p.pass(awaitedLimit, false))
	require.Equal(t, run, p.announcedOf(run, awaitedLimit), "a message that found no receive starts the count again")
	require.Zero(t, p.announcedOf(2*run, awaitedLimit))

	require.True(t, p.pass(awaitedLimit+1, false))
	require.False(t, p.pass(raisedLimit, false))
	require.False(t, p.pass(awaitedLimit, true), "messages of other sizes do not end the run")

	require.False(t, p.pass(awaitedLimit, false))
	require.Equal(t, run, p.announcedOf(2*run, awaitedLimit), "a message that found no receive ends the run")
}

func TestCallersEagerLimitOverridesTheTransports(t *testing.T) {
	p := newEagerPair(t, fabric.EndpointConfig{EagerLimit: usualLimit})
	require.Zero(t, p.announcedOf(1, usualLimit))
	for _, size := range []int{usualLimit + 1, awaitedLimit} {
		require.Equal(t, 2*awaitedRun, p.announcedOf(2*awaitedRun, size))
	}
}

func TestAnAnswerCarriesTheCreditOfALargeMessage(t *testing.T) {
	net := newSimNet(1)
	net.traits = Traits{Coalesce: true, EagerLimit: raisedLimit, AwaitedLimit: awaitedLimit}
	cfg := fabric.EndpointConfig{Window: 2 * awaitedLimit}
	a, b := newRig(t, net, fabric.DomainConfig{}, cfg), newRig(t, net, fabric.DomainConfig{}, cfg)
	there, back := &eagerPair{a, b, a.insert(b.ep.Name())}, &eagerPair{b, a, b.insert(a.ep.Name())}
	for range awaitedRun {
		there.pass(awaitedLimit, true)
		back.pass(awaitedLimit, true)
	}
	link := b.ep.linkOf(back.to)
	// ask has b take a message, in as few polls as it can, and returns the bytes that b has sent for it.
	ask := func() int {
		before, got := link.out.End(), make([]fabric.Completion, 1)
		require.NoError(t, b.ep.Recv(make([]byte, awaitedLimit), fabric.RecvOp{}))
		require.NoError(t, a.ep.Send(noise[:awaitedLimit], fabric.SendOp{To: there.to, Flags: fabric.Quiet}))
		for n := 0; n == 0; {
			runRound(a)
			var err error
			n, err = b.cq.Read(got)
			require.NoError(t, err)
		}
		return int(link.out.End() - before)
	}
	inHand := func() int { return a.ep.linkOf(there.to).flow(0).credit.InHand[credit.Bytes] }

	require.Zero(t, ask())
	before := link.out.End()
	require.False(t, back.pass(awaitedLimit, true))
	require.EqualValues(t, wire.HeaderSize+awaitedLimit, link.out.End()-before, "the answer and no more")
	require.Equal(t, cfg.Window, inHand())

	require.Zero(t, ask())
	runAll(a, b)
	require.Equal(t, cfg.Window, inHand(), "with no answer, the next poll pays")

	require.Equal(t, wire.HeaderSize, ask(), "a side that no longer answers pays at once")
}
