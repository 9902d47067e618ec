package coll

import "math/bits"

// The plans for several hosts bring each byte to a host once, and hand it on there.
//
// They cut a large buffer into pieces, which take different ways, so that the members of a
// host share its traffic and its work. Piece i is the bytes from p.bounds[i] to p.bounds[i+1].

const (
	minPiece  = splitReductionSize / 2
	maxPieces = 256
	nobody    = -1
)

type piece struct {
	key      int // picks among ways that are equally good
	owner    int // the rank that it spreads from, or that a reduction is for, or nobody
	station  int // see fan
	from, to int // the ranks between which it moves in this round, if they differ
}

// slice cuts n bytes, between elements. Neighbours differ in the high bits of their keys, so they
// stay together where the low bits decide.
func (p *plan) slice(n, width, owner int, split bool) {
	count := 1
	if split {
		count = 1 << log2(min(n/max(width, minPiece), 2*p.size-1, maxPieces))
	}
	for i := range count {
		end := n
		if i < count-1 {
			end = n / width * (i + 1) / count * width
		}
		p.bounds = append(p.bounds, end)
		p.pieces = append(p.pieces, piece{key: int(bits.Reverse32(uint32(i)) >> (32 - log2(count))), owner: owner})
	}
}

// pieceForEach makes a piece of each member's block.
func (p *plan) pieceForEach() {
	for rank := range p.size {
		p.pieces = append(p.pieces, piece{key: p.hosts.seat[rank], owner: rank})
	}
}

// moves calls f for each run of pieces that go the same way, with the first and their bytes.
func (p *plan) moves(f func(pc *piece, lo, hi int)) {
	first := 0
	for i := range p.pieces {
		pc := &p.pieces[first]
		if next := i + 1; next == len(p.pieces) || p.pieces[next].from != pc.from || p.pieces[next].to != pc.to {
			if pc.from != pc.to {
				f(pc, p.bounds[first], p.bounds[next])
			}
			first = next
		}
	}
}

// move is a round in which the pieces go from one buffer to the same place in another.
func (p *plan) move(out, in span) {
	p.moves(func(pc *piece, lo, hi int) {
		if pc.from == p.rank {
			p.send(pc.to, out.slice(lo, hi))
		}
	})
	p.moves(func(pc *piece, lo, hi int) {
		if pc.to == p.rank {
			p.recv(pc.from, in.slice(lo, hi))
		}
	})
	p.wait()
}

// A crew gives the rank that handles a piece at a station. The stations are either the hosts,
// or the members of this one.
type crew func(pc *piece, station int) (rank int)

// fan brings each piece from its station to all from lo to hi, of which here is this member's.
// It halves that range again and again, and the half that has a piece sends it to the other.
func (p *plan) fan(buf span, lo, hi, here int, at crew) {
	for hi-lo > 1 {
		mid := (lo + hi + 1) / 2
		for i := range p.pieces {
			pc := &p.pieces[i]
			next := mid + (pc.station-lo)%(hi-mid)
			if pc.station >= mid {
				next = lo + pc.station - mid
			}
			pc.from, pc.to = at(pc, pc.station), at(pc, next)
			if (next < mid) == (here < mid) {
				pc.station = next
			}
		}
		p.move(buf, buf)
		if here < mid {
			hi = mid
		} else {
			lo = mid
		}
	}
}

// deal is fan for pieces that are all at the source, one of n stations. That sends each only
// once, and the others fan it among themselves.
func (p *plan) deal(buf span, n, source, here int, at crew) {
	if n == 1 {
		return
	}
	others := func(pc *piece, i int) int { return at(pc, (source+1+i)%n) }
	for i := range p.pieces {
		pc := &p.pieces[i]
		pc.station = pc.key % (n - 1)
		pc.from, pc.to = at(pc, source), others(pc, pc.station)
	}
	p.move(buf, buf)
	if here != source {
		p.fan(buf, 0, n-1, (here-source-1+n)%n, others)
	}
}

// agent returns the member through which a piece comes to a host, and leaves it.
func (p *plan) agent(pc *piece, host int) int {
	if p.hosts.of[pc.owner] == host {
		return pc.owner
	}
	members := p.hosts.members(host)
	return members[pc.key%len(members)]
}

// neighbour is the crew within this member's host.
func (p *plan) neighbour(_ *piece, i int) int { return p.hosts.members(p.hosts.of[p.rank])[i] }

// spread brings each piece from its owner to all members of the hosts from lo to hi.
func (p *plan) spread(buf span, lo, hi int) {
	for i := range p.pieces {
		p.pieces[i].station = p.hosts.of[p.pieces[i].owner]
	}
	p.fan(buf, lo, hi, p.hosts.of[p.rank], p.agent)
	p.spreadInHost(buf)
}

func (p *plan) spreadInHost(buf span) {
	h, here := p.hosts, p.hosts.of[p.rank]
	for i := range p.pieces {
		p.pieces[i].station = h.index(p.agent(&p.pieces[i], here))
	}
	p.fan(buf, 0, len(h.members(here)), h.index(p.rank), p.neighbour)
}

func (p *plan) broadcastByHost(n, width, root int) {
	h, here, buf := p.hosts, p.hosts.of[p.rank], dstSpan(n)
	p.slice(n, width, root, n >= splitBroadcastSize && p.team == 1)
	if len(p.pieces) == 1 {
		p.spread(buf, 0, h.count)
		return
	}
	p.deal(buf, h.count, h.of[root], here, p.agent)
	if here == h.of[root] {
		p.deal(buf, len(h.members(here)), h.index(root), h.index(p.rank), p.neighbour)
	} else {
		p.spreadInHost(buf)
	}
}

// allgatherByHost is for large blocks.
func (p *plan) allgatherByHost(buffer uint8) {
	own := p.blocks(buffer, p.rank, 1)
	p.copy(own, srcSpan(own.len))
	p.pieceForEach()
	p.spread(p.blocks(buffer, 0, p.size), 0, p.hosts.count)
}

// throughLeaders is inTeams with a team for each host, and a tree inside it. The blocks lie
// in the order of the seats.
func (p *plan) throughLeaders(buffer uint8) {
	h, here := p.hosts, p.hosts.of[p.rank]
	members, first := h.members(here), h.starts[here]
	t := tree{size: len(members), node: h.index(p.rank)}
	own, all := p.blocks(buffer, first+t.node, 1), p.blocks(buffer, 0, p.size)
	for child, extent := range t.children() {
		p.recv(members[child], p.blocks(buffer, first+child, extent))
	}
	p.copy(own, srcSpan(own.len))
	if t.node == 0 {
		p.amongLeaders(buffer, h.count, here, func(host int) (int, int) { return h.members(host)[0], h.starts[host] })
	} else {
		p.wait()
		p.send(members[t.parent()], p.blocks(buffer, first+t.node, t.extent(t.node)))
		p.wait()
		p.recv(members[t.parent()], all)
	}
	p.wait()
	for child := range t.children() {
		p.send(members[child], all)
	}
}
