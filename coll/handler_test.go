package coll

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

type handlerCounter struct {
	fabric.Endpoint
	calls int
}

func (h *handlerCounter) OpenChannel(cfg fabric.ChannelConfig) (fabric.Channel, error) {
	handler := cfg.Handler
	cfg.Handler = func(c fabric.Completion) {
		h.calls++
		handler(c)
	}
	return h.Endpoint.OpenChannel(cfg)
}

func TestABlockingCollectiveNeedsNoHandler(t *testing.T) {
	const size = 5
	nodes := setup{provider: "shm", cq: unlocked, ep: smallest, together: true}.open(t, size)
	first := nodes[0]
	first.Leave(true)
	require.NoError(t, first.Close())
	counter := &handlerCounter{Endpoint: first.ep}
	var err error
	first.Group, err = NewGroup(counter, first.config)
	require.NoError(t, err)
	for _, k := range []kind{allgather, alltoall} { // their opening messages carry data
		var trials []*trial
		for rank := range size {
			trials = append(trials, newTrial(k, rank, size, largeCount(k), 0))
		}
		require.NoError(t, inStep(nodes, trials, true))
		require.NoError(t, trials[0].verify())
	}
	require.Zero(t, counter.calls)
	require.Zero(t, first.ep.Stats().Refused)
}
