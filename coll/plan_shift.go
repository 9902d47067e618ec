package coll

import "github.com/weft-fabric/weft/internal/element"

// The collectives in which all members send to all, by shifts round the ring.

// allgather fills the blocks of p.in. If they do not lie end to end in the order in which
// they travel, it gathers in scratch.
func (p *plan) allgather() {
	total := 0
	for _, b := range p.in {
		total += b.len
	}
	leaders := p.hosts.count > 1 && total < directBlock*p.size
	nth := func(i int) span {
		if leaders {
			i = p.hosts.seated[i]
		}
		return p.in[i].span
	}
	buffer := uint8(dstBuffer)
	for i := range p.size {
		if nth(i).off != p.bounds[i] {
			buffer = scratchBuffer
		}
		p.bounds = append(p.bounds, p.bounds[i]+nth(i).len)
	}
	switch {
	case leaders:
		p.throughLeaders(buffer)
	case p.hosts.count > 1:
		p.allgatherByHost(buffer)
	default:
		p.allgatherByShifts(buffer)
	}
	if buffer == scratchBuffer {
		p.temp(total)
		p.wait()
		for i := range p.size {
			p.copy(nth(i), p.blocks(buffer, i, 1))
		}
	}
}

// allgatherByShifts fills a buffer with the blocks that p.bounds describes.
func (p *plan) allgatherByShifts(buffer uint8) {
	small := p.bounds[p.size] < ringAllgatherBlock*p.size
	if small && p.team > 1 {
		p.inTeams(buffer)
		return
	}
	own := p.blocks(buffer, p.rank, 1)
	if p.size > 1 {
		p.shift(1, srcSpan(own.len), p.blocks(buffer, p.ahead(-1), 1))
	}
	p.copy(own, srcSpan(own.len)) // while the first messages travel

	if !small {
		for i := 1; i < p.size-1; i++ {
			p.phase++
			p.wait()
			p.shift(1, p.blocks(buffer, p.ahead(-i), 1), p.blocks(buffer, p.ahead(-i-1), 1))
		}
		return
	}
	// Bruck's algorithm: each member holds the d blocks that end with its own.
	for d := 2; d < p.size; d *= 2 {
		n := min(d, p.size-d)
		p.wait()
		p.shift(d, p.blocks(buffer, p.ahead(1-n), n), p.blocks(buffer, p.ahead(1-n-d), n))
	}
}

// pairwise sends each block straight to its member. An empty one goes too, so that the receiver
// can check its count. in and out are the caller's own blocks.
func (p *plan) pairwise(c *call, in, out block) {
	p.greet()
	post := func(a action, rank int, b block) { p.add(step{action: a, rank: rank, at: b.span, count: b.count}) }
	peers := p.size
	switch {
	case c.kind == alltoallv:
		peers = alltoallPeers
	case p.rank == c.root:
	case c.kind == gatherv:
		post(doSend, c.root, out)
		return
	default:
		post(doRecv, c.root, in)
		return
	}
	if c.kind == alltoallv && element.Overlap(c.dst, c.src) {
		p.copy(p.temp(len(c.src)), srcSpan(len(c.src))) // the first in scratch, so the offsets hold
		for rank := range p.out {
			p.out[rank].buffer = scratchBuffer
		}
		out = p.out[p.rank]
	}
	for first := 1; first < p.size; first += peers {
		if first > 1 {
			p.wait()
		}
		end := min(first+peers, p.size)
		for d := first; d < end && c.kind != gatherv; d++ {
			post(doSend, p.ahead(d), p.out[p.ahead(d)])
		}
		for d := first; d < end && c.kind != scatterv; d++ {
			post(doRecv, p.ahead(-d), p.in[p.ahead(-d)])
		}
	}
	p.copy(in.span, out.span)
}

func (p *plan) alltoall(block int, inPlace bool) {
	dst, src := dstSpan(block*p.size), srcSpan(block*p.size)
	if block <= forwardedAlltoallBlock && p.size >= forwardedAlltoallMembers {
		p.forwardedAlltoall(dst, src, block)
		return
	}
	if inPlace {
		src = p.temp(src.len)
		p.copy(src, dst)
	}
	if p.size > 1 {
		p.shift(1, src.block(p.ahead(1), block), dst.block(p.ahead(-1), block))
	}
	for first := 2; first < p.size; first += alltoallPeers {
		if first > 2 {
			p.wait()
		}
		end := min(first+alltoallPeers, p.size)
		for d := first; d < end; d++ {
			p.send(p.ahead(d), src.block(p.ahead(d), block))
		}
		for d := first; d < end; d++ {
			p.recv(p.ahead(-d), dst.block(p.ahead(-d), block))
		}
	}
	p.copy(dst.block(p.rank, block), src.block(p.rank, block))
}

// forwardedAlltoall is Bruck's algorithm: a block that has i ranks to go makes
// one hop for each bit of i.
func (p *plan) forwardedAlltoall(dst, src span, block int) {
	held, out, in := p.temp(src.len), p.temp(p.size/2*block), p.temp(p.size/2*block)
	for i := range p.size {
		p.copy(held.block(i, block), src.block(p.ahead(i), block))
	}
	for d := 1; d < p.size; d *= 2 {
		p.order = p.order[:0]
		for i := d; i < p.size; i = (i + 1) | d {
			p.copy(out.block(len(p.order), block), held.block(i, block))
			p.order = append(p.order, i)
		}
		p.shift(d, out.slice(0, len(p.order)*block), in.slice(0, len(p.order)*block))
		p.wait()
		for j, i := range p.order {
			p.copy(held.block(i, block), in.block(j, block))
		}
	}
	for i := range p.size {
		p.copy(dst.block(p.ahead(-i), block), held.block(i, block))
	}
}
