package shm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// The header's last word returns credit. With a window this small, the messages
// would soon stop if it were lost, and too much would end the link.
func TestSmallFramesOfEverySize(t *testing.T) {
	cfg := manual
	cfg.Endpoint.Window = 4 << 10
	spies := [2]*spy{new(spy), new(spy)}
	nodes := [2]*testenv.Node{spies[0].open(t, cfg), spies[1].open(t, cfg)}
	toSecond, toFirst := connect(nodes[0], nodes[1])
	peers := [2]fabric.Peer{toSecond, toFirst}
	var (
		channels [2]fabric.Channel
		got      []fabric.Completion
	)
	for i, n := range nodes {
		var err error
		channels[i], err = n.OpenChannel(fabric.ChannelConfig{Number: 0xf82, Handler: func(c fabric.Completion) { got = append(got, c) }})
		require.NoError(t, err)
	}

	for size := range inlineSize + 1 {
		for from := range nodes {
			to, ring := 1-from, &spies[from].port.links[0].value.out
			out, in, slot := testenv.Pattern(uint64(size), size), make([]byte, inlineSize), ring.slot()
			tag, data := 0xf1f2f3f4f5f6f700|uint64(size), 0xe1e2e3e4e5e6e700|uint64(size)
			require.NoError(t, channels[to].Recv(in, fabric.RecvOp{Tag: tag}))
			require.NoError(t, channels[from].Send(out, fabric.SendOp{To: peers[from], Tag: tag, Data: data, Flags: fabric.WithData | fabric.Quiet}))
			require.Equal(t, size <= inlineSize-packedHeader, slot.head.Load()&packed != 0, "whether %d bytes are packed", size)

			nodes[to].Until("it arrives", func() bool { return len(got) > 0 })
			require.Equal(t, []fabric.Completion{{Op: fabric.OpRecv, Peer: peers[to], Tag: tag, Data: data, HasData: true, Len: size, Size: size}}, got)
			testenv.Same(t, out, in[:size])
			got = nil
		}
	}
	require.False(t, spies[0].port.links[0].value.SendFrame(1, 0, 0, 1<<32, nil), "a last word that does not fit")
}
