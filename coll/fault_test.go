package coll

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// outcome runs a trial that some member spoils. It may succeed only with the
// right result, and then the next collective must fail.
func (n *node) outcome(tr *trial) error {
	err := tr.run(n)
	if err != nil {
		return err
	}
	if err := tr.verify(); err != nil {
		return fmt.Errorf("took a wrong result for a success: %w", err)
	}
	return n.try(allreduce, 1, 0)
}

func requireRevoked(t *testing.T, errs []error, cause error, about string) {
	t.Helper()
	for rank, err := range errs {
		require.ErrorIs(t, err, ErrRevoked, "%s, rank %d", about, rank)
		require.ErrorIs(t, err, cause, "%s, rank %d", about, rank)
	}
}

func TestMembersDisagreeOnACount(t *testing.T) {
	for name, s := range map[string]setup{
		"sockets": {provider: "sockets"}, "shm": overShm, "smallest": {provider: "shm", ep: smallest}, "released": {provider: "released", ep: smallest},
	} {
		for _, size := range []int{2, 3, 8} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				nodes := s.open(t, size)
				for k := broadcast; k <= exscan; k++ {
					// Where one count is large, they also choose different algorithms.
					for i, counts := range [][2]int{{4, 5}, {1, 0}, {0, 1}, {4, largeCount(k)}, {largeCount(k), 4}} {
						for j, odd := range []int{0, size / 2, size - 1} {
							if size > 3 && (i+j+int(k))%3 > 0 {
								continue // they take turns
							}
							errs := each(t, nodes, func(n *node) error {
								count := counts[0]
								if n.Rank() == odd {
									count = counts[1]
								}
								return n.outcome(newTrial(k, n.Rank(), size, count, 0))
							})
							requireRevoked(t, errs, ErrMismatch, fmt.Sprintf("%v, counts %v, odd rank %d", k, counts, odd))
							regroup(t, nodes)
						}
					}
				}
				must(t, nodes, (*node).everything) // none of the late messages matches
			})
		}
	}
}

func TestMembersDisagreeOnAnythingElse(t *testing.T) {
	one := func() []int64 { return make([]int64, 1) }
	sum := func(n *node) error { return Allreduce(n.ctx, n.Group, one(), one(), Sum) }
	for _, c := range []struct {
		odd, others func(*node) error
		says        string
	}{
		{func(n *node) error { return Allreduce(n.ctx, n.Group, one(), one(), Max) }, sum, "allreduce of 1 int64 by max"},
		{func(n *node) error { return Allreduce(n.ctx, n.Group, []float64{0}, []float64{0}, Sum) }, sum, "allreduce of 1 float64 by sum"},
		{func(n *node) error { return Barrier(n.ctx, n.Group) }, sum, "called barrier"},
		{ // each waits for the other
			func(n *node) error { return Broadcast(n.ctx, n.Group, one(), 0) },
			func(n *node) error { return Broadcast(n.ctx, n.Group, one(), 1) }, "broadcast of 1 int64 with root 1",
		},
	} {
		for _, size := range []int{2, 6} {
			errs := each(t, overShm.open(t, size), func(n *node) error {
				if n.Rank() == 1 {
					return c.odd(n)
				}
				return c.others(n)
			})
			requireRevoked(t, errs, ErrMismatch, c.says)
			require.ErrorContains(t, errs[0], c.says)
		}
	}
}

func TestOffloadedBarrierMeetsAnotherCollective(t *testing.T) {
	for _, s := range []setup{overShm, {provider: "shm", ep: smallest}, {provider: "shm", cq: fabric.CQConfig{Spin: -1}}, {provider: "released", ep: smallest}} {
		for _, size := range []int{2, 5} {
			nodes := s.open(t, size)
			for k := broadcast; k <= exscan; k++ {
				for i, count := range []int{1, largeCount(k)} {
					for range 3 { // the vote, and two rounds that must leave no receive behind
						must(t, nodes, func(n *node) error { return Barrier(n.ctx, n.Group) })
					}
					require.True(t, nodes[0].BarrierOffloaded())
					errs := each(t, nodes, func(n *node) error {
						if odd := n.Rank() == int(k)%size; odd == (i == int(k)%2) {
							return Barrier(n.ctx, n.Group)
						}
						return n.outcome(newTrial(k, n.Rank(), size, count, 0))
					})
					requireRevoked(t, errs, ErrMismatch, fmt.Sprintf("%s, %d members, %v of %d", s.provider, size, k, count))
					require.ErrorContains(t, errs[0], "called barrier")
					regroup(t, nodes)
				}
			}
		}
	}
}

func TestBadArguments(t *testing.T) {
	nodes := overShm.open(t, 3)
	ctx, a, b := nodes[0].ctx, make([]int32, 12), make([]int32, 12)
	for says, call := range map[string]func(*Group) error{
		"root 3; want 0 to 2":         func(g *Group) error { return Broadcast(ctx, g, a, 3) },
		"root -1":                     func(g *Group) error { return StartGather(g, a, b[:4], -1, 0) },
		"dst has 11 elements":         func(g *Group) error { return Allreduce(ctx, g, a[:11], b, Sum) },
		"dst has 0 elements":          func(g *Group) error { return Reduce(ctx, g, nil, b, Sum, 0) },
		"want 9, which is 3 from":     func(g *Group) error { return Allgather(ctx, g, a, b[:3]) },
		"want 15, which is 5 from":    func(g *Group) error { return Gather(ctx, g, a, b[:5], 0) },
		"want 15, which is 5 for":     func(g *Group) error { return Scatter(ctx, g, a[:5], b, 0) },
		"a multiple of the 3 members": func(g *Group) error { return Alltoall(ctx, g, a[:10], b[:10]) },
		"overlap, and are not":        func(g *Group) error { return Allreduce(ctx, g, a[:6], a[5:11], Sum) },
		"are not in place":            func(g *Group) error { return Allgather(ctx, g, a, a[4:8]) },
		"xor is not defined on float": func(g *Group) error { return Allreduce(ctx, g, []float32{0}, []float32{0}, Xor) },
		"min is not defined on compl": func(g *Group) error { return Allreduce[complex64](ctx, g, nil, nil, Min) },
		"the Op is zero":              func(g *Group) error { return Allreduce(ctx, g, a, b, Func[int32](nil)) },
		"function takes uint64":       func(g *Group) error { return Allreduce(ctx, g, a, b, composing) },
		"2 counts":                    func(g *Group) error { return Allgatherv(ctx, g, a, b[:6], []int{6, 6}, nil) },
		"want counts[0]":              func(g *Group) error { return Allgatherv(ctx, g, a, b[:3], []int{4, 4, 4}, nil) },
		"counts[1] is -1":             func(g *Group) error { return Allgatherv(ctx, g, a, b[:4], []int{4, -1, 9}, nil) },
		"counts[2] is 5":              func(g *Group) error { return Allgatherv(ctx, g, a, b[:4], []int{4, 4, 5}, nil) },
		"the sum of counts":           func(g *Group) error { return Allgatherv(ctx, g, a, b[:4], []int{4, 4, 3}, nil) },
		"are outside the 12":          func(g *Group) error { return Allgatherv(ctx, g, a, b[:2], []int{2, 2, 2}, []int{0, 2, 11}) },
		"has .Name of type string":    func(g *Group) error { return Broadcast(ctx, g, []struct{ Name string }{}, 0) },
		"*int is a ptr":               func(g *Group) error { _, err := AllreduceValue(ctx, g, new(int), Sum); return err },
		"takes a type with pointers":  func(g *Group) error { return Scan(ctx, g, a, b, Func(func(s, _ string) string { return s })) },
		"takes coll.triple, and the buffers hold [3]uint64": func(g *Group) error { return Scan[[3]uint64](ctx, g, nil, nil, composingTriples) },
		"sum is not defined on bool":                        func(g *Group) error { return Allreduce[bool](ctx, g, nil, nil, Sum) },
		"sum is not defined on coll.Located[int]":           func(g *Group) error { return Allreduce[Located[int]](ctx, g, nil, nil, Sum) },
		"min is not defined on struct":                      func(g *Group) error { return Allreduce[struct{ Located[int] }](ctx, g, nil, nil, Min) },
		"want 12, as in src":                                func(g *Group) error { return Scan(ctx, g, a[:3], b, Sum) },
		"0 counts and 0 offsets for dst":                    func(g *Group) error { return Gatherv(ctx, g, a, b, nil, nil, 0) },
		"outside the 12 of src":                             func(g *Group) error { return Scatterv(ctx, g, a[:1], b, []int{1, 1, 1}, []int{0, -1, 2}, 0) },
		"counts[1] is -1 for src":                           func(g *Group) error { return Scatterv(ctx, g, a[:1], b, []int{1, -1, 1}, []int{0, 1, 2}, 0) },
		"want the 4 of this member's":                       func(g *Group) error { return ReduceScatter(ctx, g, a, b, nil, Sum) },
		"3 members, or counts":                              func(g *Group) error { return ReduceScatter(ctx, g, a, b[:4], nil, Sum) },
		"which this member sends to itself":                 func(g *Group) error { return Alltoallv(ctx, g, a, b, []int{4, 4, 4}, nil, []int{2, 5, 5}, nil) },
		"rank 2 and rank 1 overlap":                         func(g *Group) error { return Allgatherv(ctx, g, a, b[:2], []int{2, 2, 2}, []int{0, 5, 4}) },
	} {
		errs := each(t, nodes, func(n *node) error {
			// The collective before the bad one is not harmed, however slow a member is.
			if err := n.try(broadcast, largeCount(broadcast), 0); err != nil {
				return errors.New("the good collective failed: " + err.Error())
			}
			if n.Rank() == 0 {
				return call(n.Group)
			}
			return Barrier(ctx, n.Group)
		})
		requireRevoked(t, errs, fabric.ErrInvalid, says)
		for _, err := range errs {
			require.ErrorContains(t, err, says)
		}
		regroup(t, nodes)
	}
}

func TestBadConfig(t *testing.T) {
	n := overShm.open(t, 2)[0]
	self, other := n.config.Members[0], n.config.Members[1]
	both := []fabric.Peer{self, other}
	for _, c := range []struct {
		cfg  Config
		want error
	}{
		{Config{Channel: 5}, fabric.ErrInvalid},
		{Config{Channel: 5, Members: both, Rank: 2}, fabric.ErrInvalid},
		{Config{Channel: 5, Members: both, Rank: -1}, fabric.ErrInvalid},
		{Config{Channel: 5, Members: both, Rank: 1}, fabric.ErrInvalid},
		{Config{Channel: 5, Members: []fabric.Peer{self, other, other}}, fabric.ErrInvalid},
		{Config{Channel: 5, Members: []fabric.Peer{self, 999}}, fabric.ErrBadPeer},
		{Config{Channel: 5, Members: both, Hosts: []int{0, 1}}, fabric.ErrInvalid},
		{Config{Channel: 5, Members: both, Hosts: []int{0}, Revision: 2}, fabric.ErrInvalid},
		{Config{Channel: 0, Members: both}, fabric.ErrInvalid},
		{Config{Channel: 1 << 20, Members: both}, fabric.ErrInvalid},
		{Config{Channel: 2, Members: both}, fabric.ErrBusy},
	} {
		_, err := NewGroup(n.ep, c.cfg)
		require.ErrorIs(t, err, c.want, "%+v", c.cfg)
	}
	_, err := NewGroup(n.ep, Config{Channel: 3, Members: both})
	require.NoError(t, err, "a refused group kept a channel")
}

func TestAMemberIsLost(t *testing.T) {
	const size = 6
	for _, provider := range []string{"sockets", "shm", "released"} {
		for k := barrier; k <= exscan; k++ {
			for i, count := range []int{1, largeCount(k)} {
				nodes, victim := setup{provider: provider}.open(t, size), (int(k)+i*3)%size
				if k == barrier || i == 0 { // with links, and the barrier offloaded; or with none yet
					must(t, nodes, func(n *node) error { return Barrier(n.ctx, n.Group) })
				}
				errs := each(t, nodes, func(n *node) error {
					if n.Rank() == victim {
						return n.ep.Close()
					}
					return n.outcome(newTrial(k, n.Rank(), size, count, 0))
				})
				errs[victim] = errs[(victim+1)%size]
				requireRevoked(t, errs, fabric.ErrPeerLost, fmt.Sprintf("%s, %v of %d without rank %d", provider, k, count, victim))
			}
		}
	}
}

func TestASlowMemberDoesNotHideALostOne(t *testing.T) {
	for _, provider := range providers {
		nodes := setup{provider: provider}.open(t, 3)
		must(t, nodes, func(n *node) error { return n.try(alltoall, 1, 0) })
		root, ended := nodes[0], make(chan error)
		go func() { ended <- root.try(gather, 1, 0) }() // which rank 1 never calls
		require.NoError(t, nodes[2].domain.Close())
		require.ErrorIs(t, <-ended, fabric.ErrPeerLost, provider)
		require.NoError(t, root.ctx.Err(), "%s: the root waited for the slow member", provider)
	}
}

func TestABrokenLinkIsNotMended(t *testing.T) {
	nodes := setup{provider: "sockets"}.open(t, 2)
	must(t, nodes, func(n *node) error { return n.try(allreduce, 1, 0) })
	require.NoError(t, nodes[0].ep.Disconnect(nodes[0].config.Members[1]))
	errs := each(t, nodes, func(n *node) error { return n.outcome(newTrial(allreduce, n.Rank(), 2, 1, 0)) })
	requireRevoked(t, errs, fabric.ErrPeerLost, "after Disconnect")
}

func TestAMemberMayLeaveOnceDone(t *testing.T) {
	for _, s := range []setup{{provider: "sockets"}, overShm, {provider: "auto", cq: unlocked}} {
		for k := barrier; k <= exscan; k++ {
			for _, count := range []int{1, largeCount(k)} {
				errs := each(t, s.open(t, 5), func(n *node) error {
					err := n.try(k, count, 1%(1+int(k)%2))
					if k == barrier { // the second may be offloaded
						err = errors.Join(err, Barrier(n.ctx, n.Group))
					}
					return errors.Join(err, n.Close(), n.ep.Close())
				})
				require.NoError(t, errors.Join(errs...), "%s, %v of %d", s.provider, k, count)
			}
		}
	}
}

// Under manual progress, a member that has got its error makes no more calls.
func TestRevocationReachesEveryoneByItself(t *testing.T) {
	nodes := setup{provider: "sockets", cq: unlocked}.open(t, 9)
	errs := each(t, nodes, func(n *node) error {
		if n.Rank() == 4 {
			return Broadcast[byte](n.ctx, n.Group, nil, 9)
		}
		return n.try(allreduce, 1, 0)
	})
	requireRevoked(t, errs, fabric.ErrInvalid, "")
}

func TestRevocationReachesAMemberThatComesAfterClose(t *testing.T) {
	nodes := setup{provider: "sockets", cq: fabric.CQConfig{ManualProgress: true}}.open(t, 2)
	first, late := nodes[0], nodes[1]
	require.ErrorIs(t, Broadcast[byte](first.ctx, first.Group, nil, 2), fabric.ErrInvalid)
	require.NoError(t, first.Close())
	errs := each(t, nodes, func(n *node) error {
		if n == first { // the endpoint lives on
			return n.ep.Flush(n.ctx, fabric.AnyPeer)
		}
		return Barrier(late.ctx, late.Group)
	})
	require.NoError(t, errs[0])
	require.ErrorContains(t, errs[1], "group revoked by rank 0")
}

func TestRevocationOutlivesItsAuthor(t *testing.T) {
	nodes := overShm.open(t, 9)
	errs := each(t, nodes[1:], func(n *node) error {
		if n.Rank() == 1 { // rank 0 tells only one member
			notice := encodeNotice(&revokedError{cause: ErrMismatch})
			if err := nodes[0].control.Send(notice, fabric.SendOp{To: nodes[0].config.Members[5], Flags: fabric.Inject}); err != nil {
				return err
			}
		}
		return Barrier(n.ctx, n.Group)
	})
	requireRevoked(t, errs, ErrMismatch, "")
}

func TestGivingUp(t *testing.T) {
	canceled, cancel := context.WithCancel(context.Background())
	cancel()
	mine := fmt.Errorf("%w: my reason", ErrMismatch)
	for _, c := range []struct {
		giveUp func(*node) error
		cause  error
	}{
		{func(n *node) error { return Barrier(canceled, n.Group) }, context.Canceled},
		{func(n *node) error { n.Revoke(mine); return Barrier(n.ctx, n.Group) }, ErrMismatch},
		{func(n *node) error {
			if err := errors.Join(StartBarrier(n.Group, 1), StartBarrier(n.Group, 2), n.Close()); err != nil {
				return err
			}
			events, err := n.await(2)
			if err != nil || events[0].Err == nil {
				return err
			}
			if !errors.Is(events[1].Err, fabric.ErrClosed) {
				return nil
			}
			return events[1].Err
		}, ErrRevoked}, // the others may first see that it has left an offloaded barrier
	} {
		for _, provider := range []string{"sockets", "shm", "released"} {
			nodes := setup{provider: provider}.open(t, 4)
			must(t, nodes, func(n *node) error { return Barrier(n.ctx, n.Group) })
			errs := each(t, nodes[:3], func(n *node) error { // rank 3 never comes
				if n.Rank() == 1 {
					return c.giveUp(n)
				}
				return Barrier(n.ctx, n.Group)
			})
			requireRevoked(t, errs, c.cause, provider)
		}
	}
}

func TestClosing(t *testing.T) {
	nodes := overShm.open(t, 2)
	require.NoError(t, nodes[1].Close())
	require.NoError(t, nodes[1].Close())
	require.ErrorIs(t, Barrier(nodes[1].ctx, nodes[1].Group), fabric.ErrClosed)

	n, result := nodes[0], make(chan error)
	go func() { result <- n.try(allreduce, 1, 0) }()
	require.NoError(t, n.ep.Close())
	require.ErrorIs(t, <-result, fabric.ErrClosed)
	require.NoError(t, n.Close())
}

// A deferred Close must let the panic go on up.
func TestCloseAfterAPanicInAFunc(t *testing.T) {
	nodes := setup{provider: "shm", cq: fabric.CQConfig{ManualProgress: true}, together: true}.open(t, 2)
	require.NoError(t, StartAllreduce(nodes[1].Group, []int{0}, []int{0}, Func(func(a, _ int) int { return a }), 0))
	require.PanicsWithValue(t, "mine", func() {
		defer func() { require.NoError(t, nodes[0].Close()) }()
		_ = Allreduce(nodes[0].ctx, nodes[0].Group, []int{0}, []int{0}, Func(func(int, int) int { panic("mine") }))
	})
}

func FuzzNotice(f *testing.F) {
	f.Add(encodeNotice(&revokedError{rank: 3, cause: fabric.ErrPeerLost}))
	f.Add([]byte{1, 0, 0})
	f.Add([]byte{255, 255, 255, 255, 255, 255})
	f.Fuzz(func(t *testing.T, b []byte) {
		got, ok := decodeNotice(b[:min(len(b), noticeSize)], 8)
		if !ok {
			return
		}
		require.True(t, got.rank >= 0 && got.rank < 8)
		again, ok := decodeNotice(encodeNotice(got), 8)
		require.True(t, ok)
		require.Equal(t, got, again)
	})
}

// Only one pair disagrees, and all else is right.
func TestTwoMembersDisagreeOnTheirBlock(t *testing.T) {
	for _, s := range []setup{overShm, overShm.revised(1)} {
		nodes := s.open(t, 3)
		for _, c := range [][2]int{{0, 1}, {1, 0}, {2, 3}, {5000, 0}} {
			errs := each(t, nodes, func(n *node) error {
				in, out := []int{1, 1, 1}, []int{1, 1, 1}
				switch n.Rank() {
				case 1:
					out[2] = c[0]
				case 2:
					in[1] = c[1]
				}
				if err := Alltoallv(n.ctx, n.Group, make([]int, 2+in[1]), make([]int, 2+out[2]), in, nil, out, nil); err != nil || n.Rank() == 2 {
					return err
				}
				return Barrier(n.ctx, n.Group)
			})
			requireRevoked(t, errs, ErrMismatch, fmt.Sprint(c))
			require.ErrorContains(t, errs[2], fmt.Sprintf("rank 1 sent %d int where rank 2 expected %d", c[0], c[1]))
			regroup(t, nodes)
		}
	}
}
