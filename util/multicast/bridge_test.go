package multicast_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/comm"
	"github.com/weft-fabric/weft/internal/testenv"
)

const (
	hosts   = 8
	payload = 1 << 20
)

// sentBytes counts all that has left by the host's interface, with its headers.
func sentBytes(t *testing.T) int {
	table, err := os.ReadFile("/proc/self/net/dev")
	require.NoError(t, err)
	_, counts, _ := strings.Cut(string(table), "wire:")
	n, err := strconv.Atoi(strings.Fields(counts)[8])
	require.NoError(t, err)
	return n
}

// playRank makes a broadcast, and then an allgather, each time that it is told to, and says what each sent.
func playRank(t *testing.T, parent *testenv.Pipe) {
	t.Setenv("WEFT_MULTICAST", "on")
	rank := testenv.Hear[int](parent)
	ctx, cancel := context.WithTimeout(t.Context(), 3*testenv.Patience)
	defer cancel()
	world, err := comm.Config{Startup: &comm.Startup{Rank: rank, Size: hosts, Exchange: func(_ context.Context, own []byte) ([][]byte, error) {
		parent.Say(own)
		return testenv.Hear[[][]byte](parent), nil
	}}}.Join(ctx)
	require.NoError(t, err)
	for seed := testenv.Hear[uint64](parent); seed != 0; seed = testenv.Hear[uint64](parent) {
		want, buf := testenv.Pattern(seed, payload), make([]byte, payload)
		if rank == 0 {
			copy(buf, want)
		}
		before := sentBytes(t)
		require.NoError(t, comm.Broadcast(ctx, world, buf, 0))
		require.NoError(t, comm.Barrier(ctx, world))
		testenv.Same(t, want, buf)
		between := sentBytes(t)
		clear(buf)
		require.NoError(t, comm.Allgather(ctx, world, buf, bytes.Clone(want[rank*payload/hosts:][:payload/hosts])))
		require.NoError(t, comm.Barrier(ctx, world))
		testenv.Same(t, want, buf)
		parent.Say([2]int{between - before, sentBytes(t) - between})
	}
	require.NoError(t, world.Close())
}

func TestHostsOnABridge(t *testing.T) {
	for _, deaf := range []bool{false, true} {
		t.Run(fmt.Sprint("deaf=", deaf), func(t *testing.T) {
			if testenv.Role(t, "rank", func(parent *testenv.Pipe) { playRank(t, parent) }) || !testenv.Isolate(t) {
				return
			}
			here := testenv.Here(t)
			here.IP("link add name hub type bridge", "link set dev hub up")
			ranks, there, cards := make([]*testenv.Process, hosts), make([]testenv.Host, hosts), make([][]byte, hosts)
			for i := range ranks {
				ranks[i], there[i] = testenv.StartHost(t, "rank")
				here.Plug(there[i], "hub", "wire", fmt.Sprintf("10.5.0.%d/24", i+1))
				there[i].IP("link set dev wire gso_max_segs 1") // so that each packet's headers are counted
				ranks[i].Say(i)
				cards[i] = testenv.Hear[[]byte](ranks[i].Pipe)
			}
			drop := func(h testenv.Host, which string) {
				h.NFT("add table ip t", "add chain ip t in { type filter hook input priority 0; }", "add rule ip t in ip daddr 239.0.0.0/8 "+which+" drop")
			}
			round := func(seed uint64) (byRoot [2]int) {
				for _, r := range ranks {
					r.Say(seed)
				}
				for _, r := range ranks[1:] {
					testenv.Hear[[2]int](r.Pipe)
				}
				byRoot = testenv.Hear[[2]int](ranks[0].Pipe)
				t.Logf("rank 0 sent %d bytes for the broadcast, and %d for the allgather", byRoot[0], byRoot[1])
				return byRoot
			}
			for _, r := range ranks {
				r.Say(cards)
			}
			if deaf {
				drop(there[5], "")
				require.Greater(t, round(1)[1], payload*(hosts-1)/hosts, "the allgather did not fall back")
			} else {
				sent := round(1)
				require.LessOrEqual(t, sent[0], payload*12/10)
				require.Less(t, sent[1], 2*payload/hosts)
				for _, h := range there {
					drop(h, "numgen random mod 10 == 0")
				}
				require.Greater(t, round(2)[0], payload*12/10, "nothing was lost")
			}
			for _, r := range ranks {
				r.Say(uint64(0))
			}
		})
	}
}
