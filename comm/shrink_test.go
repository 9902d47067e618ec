package comm

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/pmiserver"
	"github.com/weft-fabric/weft/pmi"
)

// A mortal is a channel on which the rank dies at one of its posts.
type mortal struct {
	fabric.Channel
	posts *atomic.Int64 // that are left
	die   func()
}

func (m mortal) step() {
	if m.posts.Add(-1) == -1 {
		m.die()
	}
}

func (m mortal) Send(buf []byte, op fabric.SendOp) error {
	m.step()
	return m.Channel.Send(buf, op)
}

func (m mortal) Recv(buf []byte, op fabric.RecvOp) error {
	m.step()
	return m.Channel.Recv(buf, op)
}

func worldRanks(c *Comm) (ranks []int) {
	for rank := range c.Size() {
		ranks = append(ranks, c.WorldRank(rank))
	}
	return ranks
}

// shrinkUntilItWorks returns the ranks of each communicator that Shrink gave.
func shrinkUntilItWorks(ctx context.Context, c *Comm, wrap func(fabric.Channel) fabric.Channel) (history [][]int, err error) {
	for {
		if c, err = c.shrink(ctx, wrap(c.channel)); err != nil {
			return history, err
		}
		history = append(history, worldRanks(c))
		sum, err := AllreduceValue(ctx, c, c.WorldRank(c.Rank()), Sum)
		if err == nil {
			for _, rank := range worldRanks(c) {
				sum -= rank
			}
			return history, expect("the difference", sum, 0)
		} else if !errors.Is(err, ErrRevoked) {
			return history, err
		}
	}
}

// Ranks die at random steps of the agreement, leaders most of all.
func TestShrinkAgreesWhoeverDies(t *testing.T) {
	const size = 5
	names := []string{"default", "sockets", "smallest", "released", "unlocked"}
	for seed := range uint64(150) {
		random := rand.New(rand.NewPCG(seed, 0))
		var posts [size]atomic.Int64
		for rank := range posts {
			posts[rank].Store(1 << 40)
			if rank < size-1 && random.IntN(2+rank) < 2 {
				posts[rank].Store(random.Int64N(3 * size))
			}
		}
		var histories [size][][]int
		var died [size]bool
		cfg := configs[names[seed%uint64(len(names))]]
		cfg.Domain.Linger = 1 // as sudden as a death
		var shrinking sync.WaitGroup
		shrinking.Add(size)
		launch(t, cfg, size, func(ctx context.Context, world *Comm) (err error) {
			rank := world.Rank()
			histories[rank], err = shrinkUntilItWorks(ctx, world, func(ch fabric.Channel) fabric.Channel {
				return mortal{ch, &posts[rank], func() {
					died[rank] = true
					_ = world.job.domain.Close()
				}}
			})
			if shrinking.Done(); !died[rank] && err != nil {
				t.Errorf("seed %d, rank %d: %v", seed, rank, err)
			}
			if !died[rank] && cfg.CQ.ManualProgress {
				return nil
			}
			shrinking.Wait()
			return nil
		})
		// A rank that dies may have seen a verdict, but never another than the rest did.
		survivor := histories[size-1]
		for rank, history := range histories {
			for i, ranks := range history {
				if !died[rank] || i < len(history)-1 {
					require.Equal(t, survivor[i], ranks, "seed %d, rank %d: %v", seed, rank, histories)
				}
			}
			require.Equal(t, !died[rank], slices.Contains(survivor[len(survivor)-1], rank), "seed %d, rank %d: %v", seed, rank, histories)
		}
	}
}

func TestShrinkWithoutRanksThatCloseOrGiveUp(t *testing.T) {
	for _, name := range []string{"default", "unlocked", "released and smallest"} {
		require.NoError(t, errors.Join(launch(t, configs[name], 5, checking(func(ctx context.Context, world *Comm, k *checker) {
			c, err := world.Dup(ctx)
			k.ok(err, Barrier(ctx, world))
			c.Revoke(errors.New("trouble"))
			switch world.Rank() {
			case 0:
				k.ok(c.Close())
			case 3: // its ballot may count, but the verdict waits for rank 4
				_, err = c.Shrink(brief(ctx))
				k.fails(err, context.DeadlineExceeded, "waiting for world rank")
				_, err = c.Shrink(ctx)
				k.fails(err, fabric.ErrInvalid)
				k.ok(Send[byte](ctx, world, nil, 4, 0))
			case 4:
				_, err = Recv[byte](ctx, world, nil, 3, 0)
				k.ok(err)
				fallthrough
			default:
				history, err := shrinkUntilItWorks(ctx, c, func(ch fabric.Channel) fabric.Channel { return ch })
				k.ok(err, expect("the ranks", history[len(history)-1], []int{1, 2, 4}))
			}
			k.ok(Barrier(ctx, world))
		}))...), name)
	}
}

func TestShrinkAfterABrokenLink(t *testing.T) {
	require.NoError(t, errors.Join(launch(t, Config{}, 3, checking(func(ctx context.Context, world *Comm, k *checker) {
		if world.Rank() != 1 {
			_, err := Sendrecv[byte, byte](ctx, world, nil, 2-world.Rank(), 0, nil, 2-world.Rank(), 0)
			if ep, peers := world.Endpoint(); world.Rank() == 0 {
				k.ok(err, ep.Disconnect(peers[2]))
			}
		}
		_, err := Recv[byte](ctx, world, nil, (world.Rank()+2)%3, 1)
		k.fails(err, ErrRevoked)
		c, err := world.Shrink(ctx)
		if world.Rank() == 2 {
			if err == nil { // the others have closed their endpoints already
				k.equal("the ranks", worldRanks(c), []int{2})
			} else {
				k.fails(err, fabric.ErrPeerLost, "took this rank for lost")
			}
			return
		}
		k.ok(err, expect("the ranks", worldRanks(c), []int{0, 1}), Barrier(ctx, c))
	}))...))
}

// A send succeeds, and its receiver turns out to have gone. The world itself is never revoked.
func TestCloseReportsALossUnlessShrinkHas(t *testing.T) {
	for _, shrinks := range []bool{false, true} {
		idle, gone := make(chan struct{}), make(chan struct{})
		errs := launch(t, Config{Provider: "sockets", CQ: unlocked, Domain: fabric.DomainConfig{Linger: 100 * time.Millisecond}}, 2,
			checking(func(ctx context.Context, world *Comm, k *checker) {
				c, err := world.Dup(ctx)
				k.ok(err)
				_, err = Sendrecv[byte, byte](ctx, c, nil, 1-c.Rank(), 0, nil, 1-c.Rank(), 0)
				if k.ok(err, Barrier(ctx, c)); c.Rank() == 1 {
					<-idle
					_ = world.job.domain.Close()
					close(gone)
					return
				}
				close(idle)
				<-gone
				k.ok(Send(ctx, c, []int{1}, 1, 0))
				for c.partner(1).gone.Load() == nil && ctx.Err() == nil { // a call that waited would take the news
					k.ok(c.ep.Progress())
				}
				if shrinks {
					_, err = c.Shrink(ctx)
					k.ok(err, world.Close())
				} else {
					k.fails(world.Close(), fabric.ErrUndelivered, "rank 1")
				}
			}))
		require.NoError(t, errs[0])
	}
}

// Under a rendezvous, rank 0 is the launcher too.
func TestTheLauncherMayBeAmongTheLost(t *testing.T) {
	ctx, server := patient(t), pmiserver.New("test", 2)
	var worlds [2]*Comm
	var sockets [2]*os.File
	var wg sync.WaitGroup
	for rank := range worlds {
		launcher, process := serve(t, server, rank)
		place(t, process, rank, 2)
		client, err := pmi.Connect(ctx)
		require.NoError(t, err)
		sockets[rank] = launcher
		wg.Go(func() { worlds[rank], _ = Config{}.join(ctx, client, runner{}) })
	}
	wg.Wait()
	require.NoError(t, errors.Join(worlds[0].Close(), sockets[1].Close()))
	_, err := worlds[1].Shrink(ctx)
	require.NoError(t, errors.Join(err, worlds[1].Close()))
}
