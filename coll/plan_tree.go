package coll

import "iter"

// A tree is a member's view of the collectives that have a root. Nodes are
// ranks counted from the root, and a subtree is a run of nodes from its top on.
type tree struct {
	root, size int
	node       int
	flat       bool // all are children of the root; otherwise it is binomial
}

func (p *plan) tree(root int, flat bool) tree {
	return tree{root: root, size: p.size, node: p.ahead(-root), flat: flat}
}

func (t tree) rank(node int) int { return (node + t.root) % t.size }

// parent returns a rank.
func (t tree) parent() int {
	if t.flat {
		return t.root
	}
	return t.rank(t.node & (t.node - 1))
}

// extent returns the number of nodes in a subtree.
func (t tree) extent(node int) int {
	switch {
	case node == 0:
		return t.size
	case t.flat:
		return 1
	}
	return min(node&-node, t.size-node)
}

// children yields each child's node and extent, the farthest first.
func (t tree) children() iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for end := t.node + t.extent(t.node); end > t.node+1; {
			child := end - 1
			if !t.flat {
				child = t.node + 1<<log2(child-t.node)
			}
			if !yield(child, end-child) {
				return
			}
			end = child
		}
	}
}

func (p *plan) broadcast(n, width, root int) {
	p.greet()
	if p.hosts.count > 1 {
		p.broadcastByHost(n, width, root)
		return
	}
	t := p.tree(root, false)
	split := n >= splitBroadcastSize && p.size > 2 && p.team == 1
	part := func(node, extent int) span {
		if !split {
			return dstSpan(n)
		}
		return dstSpan(n).slice(n*node/p.size, n*(node+extent)/p.size)
	}
	if t.node != 0 {
		p.recv(t.parent(), part(t.node, t.extent(t.node)))
		p.wait()
	}
	for child, extent := range t.children() {
		p.send(t.rank(child), part(child, extent))
	}
	if !split {
		return
	}
	// The parts go round the ring, skipping nodes that had them from the tree.
	lacks := func(node, part int) bool { return part < node || part >= node+t.extent(node) }
	for i := range p.size - 1 {
		p.phase++
		p.wait()
		if out := (t.node - i + p.size) % p.size; lacks((t.node+1)%p.size, out) {
			p.send(p.ahead(1), part(out, 1))
		}
		if in := (t.node - i - 1 + p.size) % p.size; lacks(t.node, in) {
			p.recv(p.ahead(-1), part(in, 1))
		}
	}
}

func (p *plan) gather(block, root int) {
	p.greet()
	t := p.tree(root, block >= directBlock)
	held := srcSpan(block)
	if t.node == 0 {
		p.equalBlocks(block)
		for child, extent := range t.children() {
			p.recv(t.rank(child), p.blocks(dstBuffer, t.rank(child), extent))
		}
		p.copy(p.blocks(dstBuffer, root, 1), held)
		return
	}
	if n := t.extent(t.node); n > 1 {
		held = p.temp(n * block)
		for child, extent := range t.children() {
			p.recv(t.rank(child), held.slice((child-t.node)*block, (child-t.node+extent)*block))
		}
		p.copy(held.block(0, block), srcSpan(block))
		p.wait()
	}
	p.send(t.parent(), held)
}

func (p *plan) scatter(block, root int) {
	p.greet()
	t := p.tree(root, block >= directBlock)
	switch n := t.extent(t.node); {
	case t.node == 0:
		p.equalBlocks(block)
		for child, extent := range t.children() {
			p.send(t.rank(child), p.blocks(srcBuffer, t.rank(child), extent))
		}
		p.copy(dstSpan(block), p.blocks(srcBuffer, root, 1))
	case n == 1:
		p.recv(t.parent(), dstSpan(block))
	default:
		held := p.temp(n * block)
		p.recv(t.parent(), held)
		p.wait()
		for child, extent := range t.children() {
			p.send(t.rank(child), held.slice((child-t.node)*block, (child-t.node+extent)*block))
		}
		p.copy(dstSpan(block), held.block(0, block))
	}
}
