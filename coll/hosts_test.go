package coll

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/element"
)

// traffic is what the plans of all members move.
type traffic struct {
	crossing, crossings int   // bytes and messages between hosts
	sent                []int // bytes, by rank
}

// dryRun runs one collective on a member for each of cfg.Hosts, without endpoints. A send ends
// only when its receive is posted, which is the least that a provider does.
func dryRun(t *testing.T, cfg Config, start func(*Group) error) traffic {
	t.Helper()
	size := len(cfg.Hosts)
	cfg.Members = slices.Grow(cfg.Members, size)[:size]
	h, members := newHosts(&cfg), make([]member, size)
	ops, posts := make([]*operation, size), make([][]*step, size)
	for rank := range ops {
		busy := new(operation) // so the collective is only planned
		g := &Group{rank: rank, members: members, hosts: h, crowding: max(cfg.Crowding, 1), ledger: new(ledger), head: busy, tail: busy}
		g.offload.planned, g.revocation.from, g.departure.ticket = true, math.MaxUint64, math.MaxUint64
		require.NoError(t, start(g))
		ops[rank] = g.tail
		g.tail.buffers[scratchBuffer] = make([]byte, g.tail.plan.scratch)
	}
	tr := traffic{sent: make([]int, size)}
	var local Group
	for moved := true; moved; {
		moved = false
		for rank, op := range ops {
			for begin := len(posts[rank]) == 0; op.pc < len(op.plan.steps) && (begin || len(posts[rank]) == 0 || !op.plan.steps[op.pc].newRound); op.pc++ {
				s := &op.plan.steps[op.pc]
				if begin, moved = false, true; s.action == doSend || s.action == doRecv {
					posts[rank] = append(posts[rank], s)
				} else if err := local.runStep(op, s); err != nil {
					t.Fatal(err)
				}
			}
			posts[rank] = slices.DeleteFunc(posts[rank], func(out *step) bool {
				i := slices.IndexFunc(posts[out.rank], func(in *step) bool { return in != nil && in.action == doRecv && in.rank == rank })
				if out.action != doSend || i < 0 {
					return false
				}
				in, peer := posts[out.rank][i], ops[out.rank]
				n := out.at.len + out.at.wrap
				if n != in.at.len+in.at.wrap || in.phase != out.phase {
					t.Fatalf("rank %d's %+v meets rank %d's %+v", rank, out, out.rank, in)
				}
				b := slices.Concat(op.bytes(&out.at), op.buffers[out.at.buffer][:out.at.wrap])
				copy(peer.buffers[in.at.buffer], b[copy(peer.bytes(&in.at), b):])
				posts[out.rank], moved = slices.Delete(posts[out.rank], i, i+1), true
				if tr.sent[rank] += n; cfg.Hosts[rank] != cfg.Hosts[out.rank] {
					tr.crossing, tr.crossings = tr.crossing+n, tr.crossings+1
				}
				return true
			})
		}
	}
	require.Empty(t, slices.Concat(posts...), "the plans hang")
	return tr
}

// dryTrial is dryRun for a trial, which it verifies. It also returns the bytes of rank 0's buffers.
func dryTrial(t *testing.T, cfg Config, v variant) (_ traffic, dst, src int) {
	t.Helper()
	var trials []*trial
	moved := dryRun(t, cfg, func(g *Group) error {
		trials = append(trials, v.trial(g.rank, g.Size()))
		return trials[g.rank].start(g, 0)
	})
	for rank, tr := range trials {
		require.NoError(t, tr.verify(), "%+v on %v, rank %d", v, cfg.Hosts, rank)
	}
	return moved, 8 * len(trials[0].dst), 8 * len(trials[0].src)
}

func inBlocks(size, hosts int) []int {
	return deal(size, func(rank int) int { return rank * hosts / size })
}

func inTurn(size, hosts int) []int { return deal(size, func(rank int) int { return rank % hosts }) }

func deal(size int, host func(rank int) int) (hosts []int) {
	for rank := range size {
		hosts = append(hosts, 70-7*host(rank)) // any numbers will do
	}
	return hosts
}

// layouts deals ranks to several hosts: in blocks, in turn, at random, and one apart from the rest.
func layouts() (all [][]int) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, size := range []int{2, 3, 4, 5, 6, 7, 8, 9, 16, 24} {
		all = append(all, deal(size, func(rank int) int { return min(rank^size/2, 1) }))
		for _, hosts := range slices.Compact([]int{2, min(3+size%3, size), max(size-size%2, 2)}) {
			all = append(all, inBlocks(size, hosts), inTurn(size, hosts), deal(size, func(int) int { return random.IntN(hosts) }))
		}
	}
	slices.SortFunc(all, slices.Compare)
	return slices.DeleteFunc(slices.CompactFunc(all, slices.Equal), func(hosts []int) bool { return countHosts(hosts) == 1 })
}

func countHosts(hosts []int) int { return len(slices.Compact(slices.Sorted(slices.Values(hosts)))) }

func TestTheLeastBytesCrossHosts(t *testing.T) {
	for i, hosts := range layouts() {
		cfg, size, others := Config{Hosts: hosts, Crowding: 1 + i%3/2}, len(hosts), countHosts(hosts)-1
		for k, large := range map[kind]int{
			broadcast: splitBroadcastSize / 8, reduce: splitReductionSize / 2, allreduce: splitReductionSize / 2,
			allgather: directBlock / 8, allgatherv: directBlock / 8, reduceScatter: splitReductionSize / 8 / size,
		} {
			for j, count := range []int{0, 5, large + 7} {
				v := variant{kind: k, count: count, sums: true, inPlace: (i+j)%2 == 0}
				if k.hasRoot() {
					v.root = (i + j) % size
				}
				moved, dst, src := dryTrial(t, cfg, v)
				least := others * max(dst, src)
				if k == allreduce || k == reduceScatter && src < splitReductionSize {
					least *= 2
				}
				require.Equal(t, least, moved.crossing, "%+v on %v", v, hosts)
			}
		}
		moved, _, _ := dryTrial(t, cfg, variant{kind: barrier})
		require.Equal(t, (others+1)*(log2(others)+1), moved.crossings, "a barrier on %v", hosts)
	}
}

func TestFuncsKeepTheirOrderOnAnyHosts(t *testing.T) {
	for i, hosts := range layouts() {
		for j, k := range []kind{reduce, allreduce, reduceScatter} {
			for _, count := range []int{3, largeCount(k) / (1 + j/2*len(hosts)/4)} {
				v := variant{kind: k, count: count, triples: (i+j)%4 == 0, inPlace: i%2 == 0}
				if k == reduce {
					v.root = i % len(hosts)
				}
				plain, _, _ := dryTrial(t, Config{Hosts: hosts}, v)
				free, dst, _ := dryTrial(t, Config{Hosts: hosts, HostOrder: true}, v)
				if k == allreduce {
					require.LessOrEqual(t, free.crossing, plain.crossing, hosts)
				}
				if others := countHosts(hosts) - 1; k == allreduce && len(slices.Compact(slices.Clone(hosts))) == others+1 {
					require.Equal(t, 2*others*dst, free.crossing, hosts)
				}
			}
		}
	}
}

// reduceInOrder is the expression of the first release, whose bits must be kept.
func reduceInOrder[T any](terms []T, op func(a, b T) T) T {
	terms = slices.Clone(terms)
	for i := range len(terms) - 1<<log2(len(terms)) {
		terms = slices.Replace(terms, i, i+2, op(terms[i], terms[i+1]))
	}
	for d := 1; d < len(terms); d *= 2 {
		for i := 0; i < len(terms); i += 2 * d {
			terms[i] = op(terms[i], terms[i+d])
		}
	}
	return terms[0]
}

// leastCrossings tries every host for every term of that expression.
func leastCrossings(hosts []int) int {
	type costs = []int // by the rank whose host is to have the term
	var inputs []costs
	for _, own := range hosts {
		input := make(costs, len(hosts))
		for rank, host := range hosts {
			if host != own {
				input[rank] = 1
			}
		}
		inputs = append(inputs, input)
	}
	return slices.Min(reduceInOrder(inputs, func(a, b costs) (sum costs) {
		for i := range a {
			sum = append(sum, min(a[i], slices.Min(a)+1)+min(b[i], slices.Min(b)+1))
		}
		return sum
	}))
}

func TestFloatsKeepTheirBitsOnAnyHosts(t *testing.T) {
	const large = 24 * splitReductionSize / 8 / 8
	random, inputs := rand.New(rand.NewPCG(1, 2)), make([][]float64, 24)
	for rank := range inputs {
		for range large {
			inputs[rank] = append(inputs[rank], math.Ldexp(random.NormFloat64(), random.IntN(40)))
		}
	}
	sums := map[int][]float64{}
	for i, hosts := range append(layouts(), inBlocks(7, 1), inBlocks(8, 1), inBlocks(24, 1)) {
		size, others := len(hosts), countHosts(hosts)-1
		for len(sums[size]) < large {
			var column []float64
			for _, input := range inputs[:size] {
				column = append(column, input[len(sums[size])])
			}
			sums[size] = append(sums[size], reduceInOrder(column, func(a, b float64) float64 { return a + b }))
		}
		for _, free := range []bool{false, true} {
			cfg, want := Config{Hosts: hosts, HostOrder: free}, sums[size]
			for _, count := range []int{large / size * size, size} {
				results := make([][]float64, size)
				run := func(dstLen int, start func(g *Group, dst, src []float64) error) traffic {
					return dryRun(t, cfg, func(g *Group) error {
						results[g.rank] = make([]float64, dstLen)
						return start(g, results[g.rank], inputs[g.rank][:count])
					})
				}
				check := func(got []float64, what string) {
					require.True(t, slices.Equal(element.Bytes(want[:count]), element.Bytes(got)), "%s of %d on %v, HostOrder %v", what, count, hosts, free)
				}
				moved := run(count, func(g *Group, dst, src []float64) error { return StartAllreduce(g, dst, src, Sum, 0) })
				least := others + leastCrossings(hosts)
				if free && others > 0 {
					if least = 2 * others; count > size {
						want = results[0] // another order, but one for all lengths and collectives
					}
				}
				require.Equal(t, 8*count*least, moved.crossing, "%d on %v, HostOrder %v", count, hosts, free)
				for _, got := range results {
					check(got, "allreduce")
				}
				run(count, func(g *Group, dst, src []float64) error { return StartReduce(g, dst, src, Sum, i%size, 0) })
				check(results[i%size], "reduce")
				run(count/size, func(g *Group, dst, src []float64) error { return StartReduceScatter(g, dst, src, nil, Sum, 0) })
				check(slices.Concat(results...), "reduce-scatter")
			}
		}
	}
	require.Equal(t, 1, leastCrossings(inBlocks(8, 2)))
	require.Equal(t, 2, leastCrossings([]int{0, 0, 0, 1, 1, 1, 1, 1}))
	require.Equal(t, 4, leastCrossings(inTurn(8, 2)))
}

func TestTheMembersOfAHostShareLargeTransfers(t *testing.T) {
	for _, hosts := range [][]int{inBlocks(8, 2), inTurn(8, 2), inBlocks(16, 4), inTurn(12, 3)} {
		for _, k := range []kind{broadcast, allreduce, allgather} {
			v := variant{kind: k, count: splitBroadcastSize / 8, sums: true}
			if k == allgather {
				v.count = directBlock / 8
			}
			moved, dst, _ := dryTrial(t, Config{Hosts: hosts}, v)
			require.LessOrEqual(t, slices.Max(moved.sent), dst*9/4, "%v on %v", k, hosts)
		}
	}
}

func TestHostsAgreeWithSerialReference(t *testing.T) {
	for _, s := range []setup{
		{provider: "sockets", hosts: inTurn(4, 2)},
		{provider: "released", ep: smallest, hosts: []int{1, 0, 1, 1, 0}},
		{provider: "shm", ep: smallest, hosts: inTurn(6, 3), hostOrder: true},
		{provider: "shm", cq: unlocked, hosts: inBlocks(8, 2), crowding: 2},
		{provider: "shm", hosts: inTurn(24, 5)},
	} {
		nodes := s.revised(s.crowding).open(t, len(s.hosts))
		nodes[0].config.NoOffload = true
		regroup(t, nodes)
		must(t, nodes, func(n *node) error {
			if err := errors.Join(n.everything(), Barrier(n.ctx, n.Group)); err != nil {
				return fmt.Errorf("on %v: %w", s.hosts, err)
			}
			return nil
		})
	}
}
