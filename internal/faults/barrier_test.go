package faults

import (
	"context"
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/auto"
)

func TestBarrierWithoutDescriptorsUsesMessages(t *testing.T) {
	for short := range 2 {
		t.Run(fmt.Sprint("rank ", short), func(t *testing.T) {
			play := func(rank int, other *testenv.Pipe) {
				n := testenv.Open(t, auto.Provider(), testenv.NodeConfig{})
				n.ServeEcho()
				other.Say(n.Name())
				members := make([]fabric.Peer, 2)
				members[rank], members[1-rank] = n.Insert(n.Name()), n.Insert(testenv.Hear[fabric.Name](other))
				other.Meet()
				n.Ping(members[1-rank], 8)
				if rank == short {
					var limit syscall.Rlimit
					require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
					require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: limit.Max}))
					defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
				}
				ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
				defer cancel()
				for channel := 1; channel <= 50; channel++ { // the board races with the news of it
					g, err := coll.NewGroup(n.Endpoint, coll.Config{Members: members, Rank: rank, Channel: 2*channel + 100})
					require.NoError(t, err)
					require.NoError(t, coll.Barrier(ctx, g))
					require.NoError(t, coll.Barrier(ctx, g))
					require.False(t, g.BarrierOffloaded())
				}
				require.Zero(t, n.Stats().LinksLost)
				other.Meet()
			}
			if !testenv.Role(t, "short", func(parent *testenv.Pipe) { play(short, parent) }) {
				play(1-short, testenv.Start(t, "short").Pipe)
			}
		})
	}
}
