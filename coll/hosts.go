package coll

import (
	"cmp"
	"reflect"
	"slices"

	"github.com/weft-fabric/weft/coll/internal/kernel"
)

// hosts says where a group's members are. Hosts are numbered in the order of their first ranks.
// A member's seat is its place when all are sorted by host.
type hosts struct {
	count     int   // 1 if they are unknown
	of, seat  []int // by rank
	seated    []int // the rank in each seat
	starts    []int // each host's first seat, and then the number of members
	hostOrder bool

	// The expressions of reductions, each made at its first use.
	byRank, byHost, byRun *term
}

func newHosts(cfg *Config) *hosts {
	n := len(cfg.Members)
	h := &hosts{of: make([]int, n), seat: make([]int, n), seated: make([]int, n), hostOrder: cfg.HostOrder}
	numbers := map[int]int{}
	for rank, host := range cfg.Hosts {
		if _, ok := numbers[host]; !ok {
			numbers[host] = len(numbers)
		}
		h.of[rank] = numbers[host]
	}
	for rank := range n {
		h.seated[rank] = rank
	}
	slices.SortStableFunc(h.seated, func(a, b int) int { return cmp.Compare(h.of[a], h.of[b]) })
	for seat, rank := range h.seated {
		h.seat[rank] = seat
		if h.of[rank] == len(h.starts) {
			h.starts = append(h.starts, seat)
		}
	}
	h.count, h.starts = len(h.starts), append(h.starts, n)
	return h
}

// members returns the ranks on a host.
func (h *hosts) members(host int) []int { return h.seated[h.starts[host]:h.starts[host+1]] }

// index returns a rank's place among the members of its host.
func (h *hosts) index(rank int) int { return h.seat[rank] - h.starts[h.of[rank]] }

// A term is a part of the expression that a reduction computes: one member's input, or
// left op right.
type term struct {
	left, right *term
	height      int
	lo, hi      int  // it holds the inputs of this range of ranks
	seats       bool // or of seats
	rank        int  // whose input it is

	// On these hosts it can be computed with the fewest partial results crossing between hosts.
	// That is Fitch's algorithm: the hosts that its operands share or, if none, those of either.
	hosts     []int
	shared    bool
	crossings int
}

func (t *term) suits(host int) bool {
	_, found := slices.BinarySearch(t.hosts, host)
	return found
}

func (h *hosts) holds(t *term, rank int) bool {
	if t.seats {
		rank = h.seat[rank]
	}
	return t.lo <= rank && rank < t.hi
}

// expression returns what a call is to compute.
func (h *hosts) expression(c *call) *term {
	k := c.elem.Kind()
	rounds := k >= reflect.Float32 && k <= reflect.Complex128 && (c.op.code == kernel.Sum || c.op.code == kernel.Prod)
	custom, free := c.op.code == kernel.Custom, h.count > 1 && h.hostOrder
	if h.count > 1 && !custom && (!rounds || free) {
		if h.byHost == nil {
			h.byHost = joinRuns(h.inputs(true))
		}
		return h.byHost
	}
	if h.byRank == nil {
		// This is the expression of plan_reduce.go.
		terms := h.inputs(false)
		for i := range len(terms) - 1<<log2(len(terms)) {
			terms[2*i], terms[2*i+1] = join(terms[2*i:2*i+2]), nil
		}
		h.byRank = join(slices.DeleteFunc(terms, func(t *term) bool { return t == nil }))
	}
	if !free {
		return h.byRank
	}
	if h.byRun == nil {
		if h.byRun = joinRuns(h.inputs(false)); h.byRun.crossings >= h.byRank.crossings {
			h.byRun = h.byRank
		}
	}
	return h.byRun
}

func (h *hosts) inputs(seats bool) (terms []*term) {
	for i, rank := range h.seated {
		if !seats {
			rank = i
		}
		terms = append(terms, &term{lo: i, hi: i + 1, seats: seats, rank: rank, hosts: h.of[rank : rank+1]})
	}
	return terms
}

// joinRuns first joins the neighbours that are on one host.
func joinRuns(inputs []*term) *term {
	var runs []*term
	first := 0
	for i, t := range inputs {
		if i+1 == len(inputs) || inputs[i+1].hosts[0] != t.hosts[0] {
			runs, first = append(runs, join(inputs[first:i+1])), i+1
		}
	}
	return join(runs)
}

// join makes a balanced expression, in which the terms keep their order.
func join(terms []*term) *term {
	if len(terms) == 1 {
		return terms[0]
	}
	mid := (len(terms) + 1) / 2
	l, r := join(terms[:mid]), join(terms[mid:])
	t := &term{left: l, right: r, height: 1 + max(l.height, r.height), lo: l.lo, hi: r.hi, seats: l.seats, crossings: l.crossings + r.crossings}
	t.hosts = slices.DeleteFunc(slices.Clone(l.hosts), func(host int) bool { return !r.suits(host) })
	if t.shared = len(t.hosts) > 0; !t.shared {
		t.hosts = slices.Concat(l.hosts, r.hosts)
		slices.Sort(t.hosts)
		t.crossings++
	}
	return t
}
