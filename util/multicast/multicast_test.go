package multicast_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/multicast"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A weather is what happens to a member's datagrams, each with that chance.
type weather struct {
	drop, duplicate, reorder float64
	deaf                     bool // it joins another group
	noDomain                 bool
}

type faultyDomain struct {
	fabric.Domain
	weather
	sent *atomic.Int64
}

type faultyEndpoint struct {
	fabric.Endpoint
	faultyDomain faultyDomain
	addresses    fabric.AddressVector
	held         []func() error
}

func (d faultyDomain) OpenEndpoint(cfg fabric.EndpointConfig) (fabric.Endpoint, error) {
	ep, err := d.Domain.OpenEndpoint(cfg)
	return &faultyEndpoint{Endpoint: ep, faultyDomain: d, addresses: cfg.Addresses}, err
}

func (ep *faultyEndpoint) Join(name fabric.Name) (fabric.Peer, error) {
	if ep.faultyDomain.deaf {
		return ep.addresses.Insert(name)
	}
	return ep.Endpoint.Join(name)
}

// Send holds a reordered datagram back for ten others, which may be of the next chunk or collective.
func (ep *faultyEndpoint) Send(buf []byte, op fabric.SendOp) (err error) {
	w, own := ep.faultyDomain, bytes.Clone(buf)
	w.sent.Add(int64(len(buf)))
	send, later := func() error { return ep.Endpoint.Send(own, op) }, func() error { return nil }
	switch {
	case rand.Float64() < w.drop:
	case rand.Float64() < w.reorder:
		later = send
	case rand.Float64() < w.duplicate:
		later, err = send, send()
		err = errors.Join(err, send())
	default:
		err = send()
	}
	if ep.held = append(ep.held, later); len(ep.held) > 10 {
		err, ep.held = errors.Join(err, ep.held[0]()), ep.held[1:]
	}
	return err
}

type member struct {
	*coll.Group
	node      *testenv.Node
	multicast atomic.Int64 // bytes
}

func open(t *testing.T, size int, weatherOf func(rank int) weather) []*member {
	members, names := make([]*member, size), make([]fabric.Name, size)
	for rank := range size {
		members[rank] = &member{node: testenv.Open(t, sockets.Provider(), testenv.NodeConfig{Domain: fabric.DomainConfig{Interface: "lo", Linger: time.Second}})}
		names[rank] = members[rank].node.Name()
	}
	for rank, m := range members {
		peers, err := m.node.Addresses.InsertAll(names)
		require.NoError(t, err)
		offloader := multicast.Offloader{Domain: faultyDomain{m.node.Domain, weatherOf(rank), &m.multicast}, Limits: fabric.Limits{DatagramSize: 1400}}
		if weatherOf(rank).noDomain {
			offloader.Domain = nil
		}
		m.Group, err = coll.NewGroup(m.node.Endpoint, coll.Config{Members: peers, Rank: rank, Channel: 1, Revision: 2, Offloader: offloader})
		require.NoError(t, err)
	}
	return members
}

func fair(int) weather { return weather{} }

func each(t *testing.T, members []*member, f func(context.Context, *member) error) []error {
	ctx, cancel := context.WithTimeout(t.Context(), 3*testenv.Patience)
	defer cancel()
	errs := make([]error, len(members))
	var wg sync.WaitGroup
	for rank, m := range members {
		wg.Go(func() { errs[rank] = f(ctx, m) })
	}
	wg.Wait()
	require.NoError(t, ctx.Err(), "somebody hung: %v", errs)
	return errs
}

func broadcast(ctx context.Context, g *coll.Group, size, root int) error {
	want, buf := testenv.Pattern(uint64(size+root), size), make([]byte, size)
	if g.Rank() == root {
		copy(buf, want)
	}
	if err := coll.Broadcast(ctx, g, buf, root); err != nil || bytes.Equal(buf, want) {
		return err
	}
	return fmt.Errorf("a broadcast of %d bytes from %d is wrong on %d", size, root, g.Rank())
}

// work has blocking and other collectives, above and below the threshold.
func work(ctx context.Context, m *member) error {
	for i, size := range []int{1 << 20, 100, 32 << 10, 96 << 10, 96<<10 + 1, 300_001, 300_001} {
		if err := broadcast(ctx, m.Group, size, i*2%m.Size()); err != nil {
			return err
		}
	}
	const block = 100_003
	want := testenv.Pattern(7, block*m.Size())
	for _, inPlace := range []bool{false, true} {
		dst, src := make([]byte, len(want)), want[m.Rank()*block:][:block]
		if inPlace {
			src = append(dst[m.Rank()*block:][:0], src...)
		}
		var done [1]fabric.Completion
		err := coll.StartAllgather(m.Group, dst, src, 1)
		if err == nil {
			_, err = m.node.CQ.Wait(ctx, done[:])
		}
		if err = errors.Join(err, done[0].Err); err != nil || !bytes.Equal(dst, want) {
			return errors.Join(err, errors.New("the allgather is wrong"))
		}
	}
	return errors.Join(coll.Barrier(ctx, m.Group), m.Close())
}

func TestResultsAreRightInAnyWeather(t *testing.T) {
	for name, w := range map[string]weather{
		"fair": {}, "drop": {drop: 0.1}, "duplicate": {duplicate: 0.1}, "reorder": {reorder: 0.1}, "all": {drop: 0.1, duplicate: 0.1, reorder: 0.1},
	} {
		for _, size := range []int{3, 11} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				members := open(t, size, func(int) weather { return w })
				require.NoError(t, errors.Join(each(t, members, work)...))
				for _, m := range members {
					require.True(t, m.Offloaded())
					require.GreaterOrEqual(t, m.multicast.Load(), int64(2*100_003))
				}
				if linked := members[0].node.Stats().BytesSent; w.drop > 0 {
					require.Greater(t, linked, uint64(50<<10), "nothing was repaired")
				} else if w.reorder == 0 && size == 3 {
					require.Less(t, linked, uint64(50<<10), "there was nothing to repair")
				}
			})
		}
	}
}

func TestARootThatNobodyHearsIsRepaired(t *testing.T) {
	members := open(t, 4, func(rank int) weather { return weather{drop: float64(rank / 2)} })
	require.NoError(t, errors.Join(each(t, members, work)...))
	require.True(t, members[0].Offloaded())
}

func TestOneMemberMakesAllFallBack(t *testing.T) {
	for _, w := range []weather{{deaf: true}, {noDomain: true}} {
		members := open(t, 5, func(rank int) weather { return map[int]weather{3: w}[rank] })
		require.NoError(t, errors.Join(each(t, members, work)...))
		for _, m := range members {
			require.False(t, m.Offloaded())
			require.Less(t, m.multicast.Load(), int64(32<<10))
		}
	}
}

func TestMembersThatDisagreeAreTold(t *testing.T) {
	for _, odd := range []struct{ size, root int }{{64<<10 + 1, 0}, {64 << 10, 1}, {8, 0}} {
		for _, first := range []bool{true, false} {
			members := open(t, 4, fair)
			for _, err := range each(t, members, func(ctx context.Context, m *member) (err error) {
				if !first {
					err = broadcast(ctx, m.Group, 64<<10, 0)
				}
				if m.Rank() == 2 {
					err = errors.Join(err, broadcast(ctx, m.Group, odd.size, odd.root))
				} else {
					err = errors.Join(err, broadcast(ctx, m.Group, 64<<10, 0))
				}
				return errors.Join(err, m.Close())
			}) {
				require.ErrorIs(t, err, coll.ErrMismatch)
			}
		}
	}
}

func TestALostMemberEndsTheBroadcast(t *testing.T) {
	members := open(t, 4, fair)
	errs := each(t, members, func(ctx context.Context, m *member) (err error) {
		if m.Rank() == 2 {
			defer time.AfterFunc(0, func() {
				for members[0].multicast.Load() < 1<<20 && ctx.Err() == nil {
					time.Sleep(100 * time.Microsecond)
				}
				_ = m.node.Close() // it may have messages under way
			}).Stop()
		}
		for buf := make([]byte, 16<<20); err == nil; {
			err = coll.Broadcast(ctx, m.Group, buf, 0)
		}
		_ = m.Close() // which may say the same again
		return err
	})
	for _, rank := range []int{0, 1, 3} {
		require.ErrorContains(t, errs[rank], "rank 2")
	}
}
