package engine

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// Frames that arrive in one piece end as they would one by one, whoever awaits each.
func TestBurstToEveryKindOfReceive(t *testing.T) {
	const toQueue, toHandler, toRequest = 0, 1, 2
	takers := []int{toQueue, toQueue, toQueue, toHandler, toQueue, toQueue, toRequest, toQueue}
	r := newRig(t, newSimNet(1), fabric.DomainConfig{}, fabric.EndpointConfig{RecvQueue: 6})
	p, _ := r.admit(1)
	var got [3][]fabric.Completion
	shared, err := r.ep.OpenChannel(fabric.ChannelConfig{Handler: func(c fabric.Completion) { got[toHandler] = append(got[toHandler], c) }})
	require.NoError(t, err)
	req, err := r.ep.NewRequest()
	require.NoError(t, err)

	for range 3 { // a later round has records to reuse, and needs the room that the last gave back
		got = [3][]fabric.Completion{}
		var frames, in [][]byte
		var want [3][]uint64
		before, total := r.ep.Stats(), 0
		for i, taker := range takers {
			op, recv := fabric.RecvOp{Tag: uint64(i), Context: uint64(i)}, r.ep.Recv
			switch taker {
			case toHandler:
				recv = shared.Recv
			case toRequest:
				op.Request = req
			}
			in, want[taker], total = append(in, make([]byte, 5*i)), append(want[taker], op.Context), total+5*i
			frames = append(frames, rawFrame(wire.KindEager, 0, 0, op.Tag, 0, 0, noise[i:6*i]))
			require.NoError(t, recv(in[i], op))
		}
		p.write(bytes.Join(frames, nil))

		got[toQueue] = r.take()
		require.True(t, req.Done())
		got[toRequest], err = req.Wait(t.Context())
		require.NoError(t, err)
		for taker, completions := range got {
			require.Len(t, completions, len(want[taker]))
			for n, c := range completions {
				i := want[taker][n]
				require.Equal(t, i, c.Context)
				require.Equal(t, noise[i:6*i], in[i][:c.Len])
			}
		}
		after := r.ep.Stats()
		require.EqualValues(t, len(takers), after.Recvs-before.Recvs)
		require.EqualValues(t, total, after.BytesReceived-before.BytesReceived)
	}
}
