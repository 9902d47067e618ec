package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// In these tests a message's data is its name.

const pausedSize = 96

// announceAndPause sends message 1 as far as its fetch, and returns the frame that ends it.
func (p *rawPeer) announceAndPause(flags wire.Flags, tag uint64) (rest []byte) {
	p.write(rawFrame(wire.KindAnnounce, flags, 0, tag, 1, 7, words(pausedSize)))
	return rawFrame(wire.KindData, 0, 0, 0, 0, wire.Parse(p.read()).ReplyID(), noise[:pausedSize])
}

func (p *rawPeer) sendSmall(flags wire.Flags, tag, name uint64) {
	p.write(rawFrame(wire.KindEager, flags, 0, tag, name, 0, noise[:8]))
}

// received lets senders count as paused, and returns the messages that have completed.
func (r *rig) received() (names []uint64) {
	r.pass(4 * pausedTicks * pauseTick)
	for _, c := range r.take() {
		require.NoError(r.t, c.Err)
		if c.Op == fabric.OpRecv {
			names = append(names, c.Data)
		}
	}
	return names
}

// If the first message were put back, a receive that matches both would have got the second.
func TestAMatchStaysOnceItsSendersNextHasPassedIt(t *testing.T) {
	for _, c := range []struct {
		second       fabric.RecvOp
		whilePausing []uint64
	}{
		{fabric.RecvOp{Ignore: 3}, nil},
		{fabric.RecvOp{Tag: 2}, []uint64{3}}, // which could not have taken the first
	} {
		for _, directed := range []bool{false, true} {
			r := plainRig(t, newSimNet(1))
			paused, h := r.admitAs(1, 2)
			other, _ := r.admitAs(2, 2)
			if directed {
				c.second.From = h
			}
			check(r.ep.Recv(make([]byte, pausedSize), fabric.RecvOp{Tag: 1}))
			check(r.ep.Recv(make([]byte, 8), c.second))
			rest := paused.announceAndPause(0, 1)
			paused.sendSmall(0, 2, 2)
			require.Equal(t, []uint64{2}, r.received())

			other.sendSmall(0, 1, 3)
			require.Equal(t, c.whilePausing, r.received())
			paused.write(rest)
			check(r.ep.Recv(make([]byte, pausedSize), fabric.RecvOp{Tag: 1}))
			require.Equal(t, []uint64{1, 3}[:2-len(c.whilePausing)], r.received())
		}
	}
}

func TestAPartWaitsForItsSendersEarlierOnes(t *testing.T) {
	for _, othersWait := range []bool{false, true} {
		r := plainRig(t, newSimNet(1))
		paused, _ := r.admitAs(1, 2)
		other, _ := r.admitAs(2, 2)
		post := func(size int) {
			check(r.ep.Recv(make([]byte, size), fabric.RecvOp{Flags: fabric.Untagged | fabric.Multi}))
		}
		post(pausedSize + 16)
		rest := paused.announceAndPause(wire.Untagged, 0)
		paused.sendSmall(wire.Untagged, 0, 2)
		other.sendSmall(wire.Untagged, 0, 3)
		require.Equal(t, []uint64{3}, r.received())
		if othersWait {
			other.sendSmall(wire.Untagged, 0, 4)
			r.pass(4 * pausedTicks * pauseTick)
			require.Equal(t, fabric.OpRelease, r.one().Op)
			post(1000)
			require.Equal(t, []uint64{4}, r.received())
		}
		paused.write(rest)
		require.Equal(t, []uint64{1, 2}, r.received())
	}
}
