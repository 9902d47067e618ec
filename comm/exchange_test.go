package comm

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/pmiserver"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/pmi"
	"github.com/weft-fabric/weft/prov/sockets"
)

// A counting connection counts the lines that are read from it.
type counting struct {
	io.ReadWriter
	lines *atomic.Int64
}

func (c counting) Read(b []byte) (int, error) {
	n, err := c.ReadWriter.Read(b)
	c.lines.Add(int64(bytes.Count(b[:n], []byte("\n"))))
	return n, err
}

// joinAll returns the requests that the launcher got. The ranks in odd do that in place of joining.
func joinAll(t *testing.T, size int, odd map[int]func(context.Context, *pmi.Client) error) int {
	ctx, server := patient(t), pmiserver.New("test", size)
	var requests atomic.Int64
	var wg sync.WaitGroup
	worlds, errs := make([]*Comm, size), make([]error, size)
	for rank := range size {
		_, process := serveThrough(t, server, rank, func(c io.ReadWriter) io.ReadWriter { return counting{c, &requests} })
		place(t, process, rank, size)
		client, err := pmi.Connect(ctx)
		require.NoError(t, err)
		wg.Go(func() {
			if odd[rank] != nil {
				errs[rank] = errors.Join(odd[rank](ctx, client), client.Close())
			} else {
				worlds[rank], errs[rank] = Config{Provider: "sockets"}.join(ctx, client, runner{})
			}
		})
	}
	wg.Wait()
	require.NoError(t, errors.Join(errs...))
	joined := requests.Load()
	for _, world := range worlds {
		if world != nil {
			require.Equal(t, worlds[0].job.cards, world.job.cards)
			require.NoError(t, world.Close())
		}
	}
	return int(joined)
}

func TestJoinAsksTheLauncherLittle(t *testing.T) {
	for _, size := range []int{maxDirect + 1, 300} { // which makes three levels
		require.LessOrEqual(t, joinAll(t, size, nil), 10*size)
	}
}

func TestJoinPassesOverAParent(t *testing.T) {
	old := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	dead := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	require.NoError(t, dead.Domain.Close())
	put := func(name fabric.Name, withCard bool) func(context.Context, *pmi.Client) error {
		return func(ctx context.Context, c *pmi.Client) error {
			value, err := name.MarshalBinary()
			if err = errors.Join(err, c.Put(ctx, keyOf(nameKey, c.Rank()), value)); withCard {
				err = errors.Join(err, c.Put(ctx, keyOf(cardKey, c.Rank()), (&card{name: name, revision: 2}).appendTo(nil)))
			}
			return errors.Join(err, c.Barrier(ctx))
		}
	}
	joinAll(t, 3*fanOut, map[int]func(context.Context, *pmi.Client) error{1: put(old.Name(), false), 2: put(dead.Name(), true)})
}
