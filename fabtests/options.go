package fabtests

import (
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func optionCases() []*spec {
	return needing(fabric.SendOptions, []*spec{
		{name: "options/has-data", guarantee: order, variants: mixed, needs: fabric.Messages | fabric.MultiRecv, body: hasData,
			checks: "HasData says whether a message was sent WithData, whatever its Data, its size and the way it is received"},
		{name: "options/report", guarantee: once, variants: mixed, needs: fabric.Counters | fabric.RMA | fabric.Atomics, body: reports,
			checks: "Report gives one completion to an inject or a counted operation, which is still counted, and excludes Quiet"},
	})
}

func hasData(r *rank) {
	r.supported("WithData on a send", r.ep.Send(nil, fabric.SendOp{To: r.peers[r.id], Flags: fabric.WithData}))
	r.recv(nil, fabric.RecvOp{From: r.peers[r.id]})
	require.True(r, r.ok(fabric.OpRecv, 0).HasData, "of a message to itself")
	r.ok(fabric.OpSend, 0)
	r.meet()

	ways := []struct {
		size       int
		send, recv fabric.Flags
	}{
		{0, 0, 0}, {8, 0, 0}, {large, 0, 0}, {8, fabric.Inject | fabric.Report, 0}, {8, fabric.Delivered, 0},
		{8, fabric.Untagged, fabric.Untagged | fabric.Multi}, {large, fabric.Untagged, fabric.Untagged | fabric.Multi},
	}
	for _, way := range ways {
		for _, early := range []bool{false, true} { // whether the message comes before its receive
			for _, op := range []fabric.SendOp{{Flags: fabric.WithData}, {Data: 7}} {
				with, buf := op.Flags != 0, make([]byte, way.size)
				op.To, op.Flags = r.other, op.Flags|way.send
				recv := fabric.RecvOp{Flags: way.recv}
				if way.recv != 0 {
					recv.MinFree = way.size
				}
				if !early {
					r.on(1, func() { r.recv(buf, recv) })
				}
				r.both(func() {
					r.send(pattern(1, way.size), op)
					r.ok(fabric.OpSend, 0)
				}, func() {
					if early {
						m := r.arrival(fabric.RecvOp{Flags: way.recv & fabric.Untagged})
						require.Equal(r, fabric.Message{From: r.other, Data: op.Data, Size: way.size, HasData: with}, m)
						r.recv(buf, recv)
					}
					want := fabric.Completion{Op: fabric.OpRecv, Peer: r.other, Data: op.Data, Len: way.size, Size: way.size, HasData: with}
					require.Equal(r, want, r.ok(fabric.OpRecv, 0), "%+v", way)
					if r.holds(buf, 1); way.recv != 0 {
						r.ok(fabric.OpRelease, 0)
					}
				})
			}
		}
	}
}

func reports(r *rank) {
	c, buf := r.counter(), make([]byte, 8)
	r.supported("Report", r.ep.Recv(buf, fabric.RecvOp{From: r.other, Counter: c, Flags: fabric.Report, Context: 1}))
	t := r.expose(8, fabric.RegionConfig{Access: allRights})
	r.send(pattern(1, 8), fabric.SendOp{To: r.other, Counter: c, Flags: fabric.Report, Context: 1})
	r.ok(fabric.OpSend, 1)
	r.ok(fabric.OpRecv, 1)
	r.holds(buf, 1)
	r.counts(c, 2, 0)

	const burst = 8
	r.both(func() {
		for i := range uint64(burst) {
			r.send(fill(buf, i), fabric.SendOp{To: r.other, Tag: i, Flags: fabric.Inject | fabric.Report, Context: i})
			clear(buf)
		}
		for i := range uint64(burst) {
			require.Equal(r, len(buf), r.ok(fabric.OpSend, i).Len)
		}
		r.write(fill(buf, 2), t.flagged(0, fabric.Inject|fabric.Report))
		clear(buf)
		r.ok(fabric.OpWrite, 0)

		op, add := t.flagged(0, fabric.Report), t.atomic(fabric.AtomicAdd, fabric.Uint64)
		op.Counter, add.Counter, add.Flags = c, c, fabric.Report
		r.get(buf, op)
		r.holds(buf, 2)
		r.put(buf, op)
		r.atomic(buf, add)
		r.ok(fabric.OpAtomic, 0)
		op.Offset = 8
		r.write(buf, op)
		r.fails(fabric.OpWrite, 0, fabric.ErrOutOfRange)
		r.counts(c, 5, 1)

		r.allFail(fabric.ErrInvalid, map[string]error{
			"a quiet send":    r.ep.Send(buf, fabric.SendOp{To: r.other, Flags: fabric.Report | fabric.Quiet}),
			"a quiet receive": r.ep.Recv(buf, fabric.RecvOp{Flags: fabric.Report | fabric.Quiet}),
			"a quiet write":   r.ep.Write(buf, t.flagged(0, fabric.Report|fabric.Quiet)),
		})
	}, func() {
		for i := range uint64(burst) {
			r.expect(r.other, i, len(buf))
		}
	})
}
