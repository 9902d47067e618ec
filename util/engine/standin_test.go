package engine

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A kept message that has left succeeds when it is cancelled, and its receiver can still drop it.
func TestACancelledSendThatSucceededIsNotLostInSilence(t *testing.T) {
	for answer, want := range map[string]error{doneOK: nil, putItBack: fabric.ErrUndelivered, "": fabric.ErrUndelivered} {
		r, p, h := versionRig(t, 2)
		id := p.announced(h)
		p.say(fetchAndKeep + id)
		r.giveUp(0)
		require.NoError(t, r.one().Err)
		require.NoError(t, r.ep.Flush(context.Background(), h))
		late := r.net.now + 10*lastLook
		r.port.pause = func() {
			p.w.step(true)
			if r.net.now += lastLook; answer != "" && r.net.now > late && !p.dropped() {
				p.w.peer.arrived, answer = unhex(answer+id), ""
			}
		}
		require.ErrorIs(t, r.ep.Close(), want)
	}
}

func TestCopiesOfMessagesThatArePutBackAreBounded(t *testing.T) {
	const size, limit = 1 << 16, 1 << 18
	r := newRig(t, newSimNet(1), fabric.DomainConfig{UnexpectedBytes: limit}, fabric.EndpointConfig{})
	p, _ := r.admitAs(1, 2)
	buf := make([]byte, size)
	allocated := heapAllocated()
	for tag := range uint64(100) {
		check(r.ep.Recv(buf, fabric.RecvOp{Tag: tag}))
		p.write(rawFrame(wire.KindAnnounce, 0, 0, tag, 0, tag, words(size)))
		r.giveUp(0)
		require.ErrorIs(t, r.one().Err, fabric.ErrCanceled)
	}
	require.Equal(t, limit, r.ep.Stats().QueuedBytes)
	require.Less(t, heapAllocated()-allocated, uint64(8*limit))
	p.w.cut()
	runAll(r)
	require.Zero(t, r.ep.Stats().QueuedBytes)
}

func TestAPeerThatAnswersNoAbortIsBounded(t *testing.T) {
	r, p, h := versionRig(t, 2)
	const atOnce = 8 // the credit of a rawPeer
	var done []fabric.Completion
	for i := 0; i <= maxStandIns && !p.dropped(); i += atOnce {
		for range atOnce {
			check(r.ep.Send([]byte("weft"), fabric.SendOp{To: h}))
		}
		r.giveUp(0)
		p.read()
		p.write(rawFrame(wire.KindCredit, 0, 0, 0, atOnce, 0))
		done = r.take()
	}
	require.Empty(t, done)
	r.pass(2 * shortTimeout)
	requireEnded(t, r, atOnce, fabric.ErrPeerLost)
	require.Empty(t, r.ep.liveOperations())
}
