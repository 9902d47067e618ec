package coll

// A reduction plans a reduce or an allreduce.
//
// The first members pair up, until a power of two is left; those are numbered
// again, by their places. Then places combine at distances 1, 2, 4 and so on.
// The lower rank's values are always on the left. So every algorithm and root
// computes the same expression, and an operation need not be commutative.
type reduction struct {
	*plan
	root   int
	all    bool // every member gets the result
	width  int
	places int
	pairs  int
	cur    span // holds this member's partial result: the input, and later acc
	acc    span
	inbox  span
}

func (p *plan) reduce(c *call, result span, inPlace bool) {
	if p.hosts.count > 1 {
		p.reduceByHost(c, result, inPlace)
		return
	}
	n := len(c.src)
	r := reduction{plan: p, root: c.root, all: c.kind != reduce, width: c.width, cur: srcSpan(n), acc: result}
	r.places = 1 << log2(p.size)
	r.pairs = p.size - r.places
	if p.size == 1 {
		p.copy(r.acc, r.cur)
		return
	}
	if p.size > 2 || !r.all {
		p.greet()
	}
	if inPlace {
		r.cur = r.acc
	}
	place := r.place(p.rank)
	if holder := r.holder(place); holder != p.rank {
		p.send(holder, r.cur)
		if r.all {
			p.wait()
			p.recv(holder, r.acc)
		}
		return
	}
	if !r.all && p.rank != r.root {
		r.acc = p.temp(n)
	}
	first, paired := p.phase, place < r.pairs
	if paired {
		r.absorb(p.rank^1, 0, n)
	}
	if n >= splitReductionSize {
		r.halve(place, 1, 0, n)
	} else {
		r.double(place)
	}
	if paired && r.all {
		p.phase = first
		p.wait()
		p.send(p.rank^1, r.acc)
	}
}

func (r *reduction) place(rank int) int {
	if rank < 2*r.pairs {
		return rank / 2
	}
	return rank - r.pairs
}

// holder returns the rank that acts for a place. The root acts for its own.
func (r *reduction) holder(place int) int {
	switch {
	case place >= r.pairs:
		return place + r.pairs
	case place == r.root/2:
		return r.root
	}
	return 2 * place
}

// yields reports whether a place hands its values over at distance d, and is done.
func (r *reduction) yields(place, d int) bool { return !r.all && (place^r.place(r.root))&d != 0 }

// absorb receives the bytes from lo to hi of a member's partial result, and
// combines them with ours. They land in acc while that is still unused.
func (r *reduction) absorb(from, lo, hi int) {
	out := r.acc.slice(lo, hi)
	ours, theirs := r.cur.slice(lo, hi), out
	if r.cur == r.acc {
		if r.inbox.len < hi-lo {
			r.inbox = r.temp(hi - lo)
		}
		theirs = r.inbox.slice(0, hi-lo)
	}
	r.recv(from, theirs)
	r.wait()
	if from < r.rank {
		r.combine(out, theirs, ours)
	} else {
		r.combine(out, ours, theirs)
	}
	r.cur = r.acc
}

// double is recursive doubling, or for one root its binomial tree.
func (r *reduction) double(place int) {
	if !r.all {
		r.team = 1
	}
	if !r.joinTeam(place) {
		return
	}
	defer r.serveTeam(place)
	for d := r.team; d < r.places; d *= 2 {
		partner := r.holder(place ^ d)
		if r.yields(place, d) {
			r.send(partner, r.cur)
			return
		}
		if r.all {
			r.send(partner, r.cur)
		}
		r.absorb(partner, 0, r.cur.len)
	}
}

// halve is a reduce-scatter by recursive halving of the bytes from lo to hi,
// and on the way back gathers the pieces. It reports whether this member then
// holds that range of the result.
func (r *reduction) halve(place, d, lo, hi int) bool {
	if d == r.places {
		r.phase++
		return true
	}
	mid := lo + (hi-lo)/r.width/2*r.width
	keepLo, keepHi, giveLo, giveHi := lo, mid, mid, hi
	if place&d != 0 {
		keepLo, keepHi, giveLo, giveHi = mid, hi, lo, mid
	}
	partner := r.holder(place ^ d)
	r.send(partner, r.cur.slice(giveLo, giveHi))
	r.absorb(partner, keepLo, keepHi)
	if !r.halve(place, 2*d, keepLo, keepHi) {
		return false
	}
	r.wait()
	yields := r.yields(place, d)
	if r.all || yields {
		r.send(partner, r.acc.slice(keepLo, keepHi))
	}
	if !yields {
		r.recv(partner, r.acc.slice(giveLo, giveHi))
	}
	return !yields
}

// scan doubles the run of ranks that each member has combined, which ends with its own. The
// shifts that wrap round are empty. They make each member hear from all, as in a barrier.
func (p *plan) scan(n int, exclusive bool) {
	dst, run := dstSpan(n), srcSpan(n)
	inbox, acc := p.temp(n), dst
	if exclusive {
		acc = p.temp(n)
	}
	for d := 1; d < p.size; d *= 2 {
		var out, in span
		if p.rank+d < p.size {
			out = run
		}
		if p.rank >= d {
			in = inbox
		}
		p.shift(d, out, in)
		p.wait()
		if p.rank < d {
			continue
		}
		if !exclusive || p.rank+2*d < p.size {
			p.combine(acc, inbox, run)
			run = acc
		}
		if exclusive && d == 1 {
			p.copy(dst, inbox)
		} else if exclusive {
			p.combine(dst, inbox, dst)
		}
	}
	if !exclusive {
		p.copy(dst, run)
	}
}
