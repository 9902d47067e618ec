package coll

import "math/bits"

// A fold plans a reduction by its expression (see hosts.go). For each piece, a term is computed by
// the member that has one of its operands, to which the other is sent. It takes the choices that
// send the least between hosts. Among those the pieces' keys decide, which on one host comes to
// recursive halving.
type fold struct {
	*plan
	root    *term
	keyBits int
	direct  bool // a piece's owner computes what it can, which spares a last message
	cur     span // holds this member's partial results: the input, and later acc
	acc     span
	inbox   span
}

func (p *plan) fold(c *call, acc span, inPlace bool) fold {
	p.greet()
	f := fold{plan: p, root: p.hosts.expression(c), cur: srcSpan(acc.len), acc: acc}
	f.keyBits = max(bits.Len(uint(len(p.pieces)-1)), 1)
	if inPlace {
		f.cur = acc
	}
	return f
}

func (p *plan) reduceByHost(c *call, result span, inPlace bool) {
	h, n, owner := p.hosts, len(c.src), nobody
	if c.kind == reduce {
		if owner = c.root; p.rank != owner {
			result = p.temp(n)
		}
	}
	p.slice(n, c.width, owner, n >= splitReductionSize)
	f := p.fold(c, result, inPlace)
	f.direct = len(p.pieces) == 1
	if c.kind == reduce {
		f.compute(f.root)
		f.deliver()
		return
	}
	pc := &p.pieces[0]
	if l, r := f.operands(pc, f.root); f.direct && h.of[l] != h.of[r] {
		// The last two swap, which takes no more bytes than to send the result back, and one step less.
		// Each then serves a range of hosts.
		f.compute(f.below(f.root))
		if p.rank == l || p.rank == r {
			pc.from, pc.to = l+r-p.rank, p.rank
			p.send(pc.from, f.cur)
			f.absorb(f.root)
		}
		if h.of[l] > h.of[r] {
			l, r = r, l
		}
		lo, hi := 0, min(max((h.count+1)/2, h.of[l]+1), h.of[r])
		pc.owner = l
		if h.of[p.rank] >= hi {
			lo, hi, pc.owner = hi, h.count, r
		}
		p.spread(result, lo, hi)
		return
	}
	f.compute(f.root)
	for i := range p.pieces {
		p.pieces[i].owner = f.finisher(&p.pieces[i])
	}
	p.spread(result, 0, h.count)
}

// minScatteredBlock is the mean block from which a large reduce-scatter is worth a message for each.
const minScatteredBlock = 1 << 10

func (p *plan) reduceScatter(c *call) {
	result, own := p.temp(len(c.src)), p.out[p.rank]
	if p.size == 1 || result.len < max(splitReductionSize, minScatteredBlock*p.size) {
		p.reduce(c, result, false)
	} else {
		for _, b := range p.out {
			p.bounds = append(p.bounds, b.off+b.len)
		}
		p.pieceForEach()
		f := p.fold(c, result, false)
		f.direct = true
		f.compute(f.root)
		f.deliver()
	}
	p.wait()
	p.copy(dstSpan(own.len), result.slice(own.off, own.off+own.len))
}

// below returns the operand that holds this member's input.
func (f *fold) below(t *term) *term {
	if f.hosts.holds(t.left, f.rank) {
		return t.left
	}
	return t.right
}

// compute plans this member's part in a term that holds its input.
func (f *fold) compute(t *term) {
	if t.left == nil {
		return
	}
	f.compute(f.below(t))
	for i := range f.pieces {
		pc := &f.pieces[i]
		pc.from, pc.to = f.operands(pc, t)
		if side, _ := f.choose(pc, t, f.wanted(pc, t)); side == t.left {
			pc.from, pc.to = pc.to, pc.from
		}
	}
	f.moves(func(pc *piece, lo, hi int) {
		if pc.from == f.rank {
			f.send(pc.to, f.cur.slice(lo, hi))
		}
	})
	f.absorb(t)
}

// absorb receives the other operand of a term, for the pieces that come to this member, and
// combines it with ours. It lands in acc while that is still unused.
func (f *fold) absorb(t *term) {
	in := f.acc
	f.moves(func(pc *piece, lo, hi int) {
		if pc.to != f.rank {
			return
		}
		if f.cur == f.acc {
			if f.inbox.len < f.acc.len {
				f.inbox = f.temp(f.acc.len)
			}
			in = f.inbox
		}
		f.recv(pc.from, in.slice(lo, hi))
	})
	f.wait()
	left, right := f.cur, in
	if f.below(t) == t.right {
		left, right = in, f.cur
	}
	f.moves(func(pc *piece, lo, hi int) {
		if pc.to == f.rank {
			f.combine(f.acc.slice(lo, hi), left.slice(lo, hi), right.slice(lo, hi))
		}
	})
	f.cur = f.acc
}

// deliver brings the finished pieces to their owners.
func (f *fold) deliver() {
	for i := range f.pieces {
		pc := &f.pieces[i]
		pc.from, pc.to = f.finisher(pc), pc.owner
	}
	f.move(f.acc, f.acc)
}

// choose returns the operand whose member computes a term, and on which host, for a result that
// is wanted on a host. Where any will do, that is nobody.
func (f *fold) choose(pc *piece, t *term, host int) (*term, int) {
	if !t.suits(host) {
		host = nobody
		if t.shared {
			host = t.hosts[pc.key%len(t.hosts)]
		}
	}
	right := pc.key>>((t.height-1)%f.keyBits)&1 == 1
	switch {
	case t.left.suits(host) != t.right.suits(host):
		right = t.right.suits(host)
	case f.direct && pc.owner != nobody && f.hosts.holds(t, pc.owner):
		right = f.hosts.holds(t.right, pc.owner)
	}
	if right {
		return t.right, host
	}
	return t.left, host
}

// wanted returns the host on which a term that holds this member's input is wanted.
func (f *fold) wanted(pc *piece, t *term) int {
	host := nobody
	if pc.owner != nobody {
		host = f.hosts.of[pc.owner]
	}
	for above := f.root; above != t; above = f.below(above) {
		_, host = f.choose(pc, above, host)
	}
	return host
}

// computer returns the rank that computes a term which is wanted on a host.
func (f *fold) computer(pc *piece, t *term, host int) int {
	for t.left != nil {
		t, host = f.choose(pc, t, host)
	}
	return t.rank
}

// operands returns the ranks that have those of a term which holds this member's input.
func (f *fold) operands(pc *piece, t *term) (left, right int) {
	_, host := f.choose(pc, t, f.wanted(pc, t))
	return f.computer(pc, t.left, host), f.computer(pc, t.right, host)
}

// finisher returns the rank that computes the result.
func (f *fold) finisher(pc *piece) int { return f.computer(pc, f.root, f.wanted(pc, f.root)) }
