package engine

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/seeded"
)

// Two senders share one receiver's budgets. Whatever the sizes, memory stays under
// the caps, no credit is lost, no sender waits before the second cap, and all arrives.
func TestCredits(outer *testing.T) {
	seeded.Check(outer, func(t *rapid.T) {
		net := newSimNet(rapid.Uint64().Draw(t, "seed"))
		dc := fabric.DomainConfig{UnexpectedBytes: rapid.IntRange(1, 20000).Draw(t, "cap")}
		ec := fabric.EndpointConfig{
			Window:        rapid.IntRange(minWindow, 10000).Draw(t, "window"),
			Depth:         rapid.IntRange(1, 6).Draw(t, "depth"),
			Announcements: rapid.IntRange(1, 6).Draw(t, "announcements"),
		}
		rigs := []*rig{newRig(outer, net, dc, ec), plainRig(outer, net), plainRig(outer, net)}
		for _, r := range rigs {
			defer r.kill()
		}
		to, senders := rigs[0], rigs[1:]
		var sent, asked int
		receive := func(op fabric.RecvOp) {
			require.NoError(t, to.ep.Recv(make([]byte, 3000), op))
			asked++
		}
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				from := senders[rapid.IntRange(0, 1).Draw(t, "sender")]
				op := fabric.SendOp{To: from.insert(to.ep.Name()), Tag: rapid.Uint64Range(0, 2).Draw(t, "tag")}
				size := rapid.IntRange(0, 3000).Draw(t, "size")
				for range rapid.IntRange(1, 8).Draw(t, "count") {
					require.NoError(t, from.ep.Send(noise[:size], op))
					sent++
				}
			},
			"receive": func(t *rapid.T) {
				op := fabric.RecvOp{Tag: rapid.Uint64Range(0, 2).Draw(t, "tag")}
				for range rapid.IntRange(1, 8).Draw(t, "count") {
					if _, found, _ := to.ep.Peek(op); found {
						receive(op)
					}
				}
			},
			"rest": func(*rapid.T) {
				runAll(rigs...)
				for _, w := range net.wires {
					auditCredit(w.conn.link, w.peer.conn.link)
				}
			},
			"": func(t *rapid.T) {
				to.ep.auditMemory()
				stats := to.ep.Stats()
				require.LessOrEqual(t, stats.QueuedBytes, dc.UnexpectedBytes+len(senders)*ec.Window)
				require.LessOrEqual(t, stats.Announcements, ec.Announcements+len(senders)*ec.Depth)
			},
		})
		for asked < sent {
			receive(fabric.RecvOp{Ignore: math.MaxUint64})
		}
		runAll(rigs...)
		require.Len(t, to.take(), sent)
		require.Len(t, append(senders[0].take(), senders[1].take()...), sent)
		require.Zero(t, to.ep.budget.Used())
	})
}
