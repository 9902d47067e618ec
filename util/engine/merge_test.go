package engine

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// A merge may come at any byte of the traffic, and leaves each direction whole and in order.
func TestMergeAtAnyMoment(t *testing.T) {
	const count, largest = 12, 40_000
	for seed := range uint64(200) {
		net := newSimNet(seed)
		net.direct, net.pipe = net.oneIn(2), pick(net, 300, 1<<16)
		cfg := fabric.EndpointConfig{Listen: "192.0.2.1:7", Window: pick(net, 1, 0), Depth: pick(net, 1, 0)}
		a := newRig(t, net, fabric.DomainConfig{}, cfg)
		b, name := translatedRig(t, net, 2, "")
		toA := b.insert(a.ep.Name())
		handles := []fabric.Peer{senderOf(b, toA, a, 0)}

		var sent, got [2][][]byte // by a, and by b
		post := func(side int, r *rig, send, recv fabric.Peer) {
			if len(sent[side]) < count && net.oneIn(2) {
				message := make([]byte, pick(net, 1, 200, 5000, largest))
				net.random(message)
				sent[side] = append(sent[side], message)
				check(r.ep.Send(message, fabric.SendOp{To: send, Flags: fabric.Quiet}))
			} else if len(got[side]) < count && net.oneIn(2) {
				got[side] = append(got[side], make([]byte, largest))
				check(r.ep.Recv(got[side][len(got[side])-1], fabric.RecvOp{From: recv, Context: uint64(len(got[side]))}))
			}
		}
		insertAt := net.rng.IntN(2 * count)
		for step := 0; len(a.done)+len(b.done) < 2*count || len(handles) == 1; step++ {
			require.Less(t, step, 100_000, "seed %d hangs", seed)
			if step == insertAt {
				handles = append(handles, a.insert(name))
				_, _, err := a.ep.Peek(fabric.RecvOp{From: handles[1]}) // which dials
				check(err)
			}
			// Until the merge the two handles are two peers, and there is no order between those.
			post(0, a, handles[len(handles)-1], pick(net, a.ep.current(handles[0]), handles[0], fabric.AnyPeer))
			post(1, b, toA, toA)
			for _, w := range slices.Clone(net.wires) {
				w.step(net.oneIn(2))
			}
			net.now += 100 * time.Microsecond
			a.run()
			b.run()
		}
		for side, r := range []*rig{a, b} {
			for context, c := range r.succeeded() {
				require.True(t, bytes.Equal(sent[1-side][context-1], got[side][context-1][:c.Len]), "seed %d, message %d", seed, context)
			}
		}
		settle(2*partingTime, a, b)
		require.Equal(t, handles[1], a.ep.current(handles[0]))
		require.EqualValues(t, 1, a.ep.Stats().LinksMade)
		require.Zero(t, a.ep.pending+a.ep.hidden)
		auditCredit(a.ep.linkOf(handles[1]), b.ep.linkOf(toA))
	}
}
