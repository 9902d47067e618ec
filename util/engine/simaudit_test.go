package engine

import "github.com/weft-fabric/weft/fabric"

// Audits look inside the engine, for leaks that a caller would see only much later.

func (ep *endpoint) eachLane(f func(*lane)) {
	for _, p := range ep.peers {
		if p != nil && p.link != nil {
			for _, ln := range p.link.lanes {
				f(ln)
			}
		}
	}
}

// auditMemory checks that each stored message is paid for, by the budget or by its
// sender's window, and returns whether any credit is withheld.
func (ep *endpoint) auditMemory() bool {
	var stored, withheld [2]int
	count := func(msg *message) {
		kind, cost := msg.cost()
		stored[kind] += cost
	}
	ep.eachMatcher(func(m *matcher) {
		for n := m.all.head; n != nil; n = n.next {
			count(n.owner)
		}
	})
	for _, msg := range ep.claimed {
		count(msg)
	}
	ep.eachLane(func(ln *lane) {
		for kind, window := range [...]int{ep.cfg.Window, ep.cfg.Depth} {
			a := ln.accounts[kind]
			withheld[kind] += a.withheld
			must(a.owed >= 0 && a.withheld >= 0 && a.owed+a.withheld <= window, "an account is %+v, with a window of %d", a, window)
		}
		must(ln.link.serving <= ep.cfg.Depth && ln.pending <= ep.cfg.SendQueue, "a queue is beyond its size")
	})
	must(stored == [2]int{ep.stats.QueuedBytes, ep.stats.Announcements}, "stored %v, but %+v", stored, ep.stats)
	for kind, b := range ep.budgets {
		must(b.used+withheld[kind] == stored[kind], "stored %v and withheld %v, but the budgets are %+v", stored, withheld, ep.budgets)
		must(b.used <= b.limit || ep.stats.LinksLost > 0, "a budget is overdrawn: %+v", b)
	}
	must(withheld[forSlots] == 0 || ep.budgets[forSlots].used >= ep.budgets[forSlots].limit, "announcements are withheld below the cap")
	return withheld != [2]int{}
}

func (n *simNode) audit() {
	if !n.live() {
		return
	}
	if n.ep.auditMemory() {
		n.seen["withheld credit"]++
	}
	w := &n.cq.worker
	must(len(w.jobs) == 0 && len(w.dirty) == 0, "node %d: a call left work behind", n.slot)
	for _, wire := range n.port.wires {
		if c := wire.conn; c != nil && c.link != nil && c.state == connHandshake && wire.peer.port != n.port {
			for _, back := range wire.peer.port.wires {
				if back != wire.peer && back.peer != nil && back.peer.port == n.port && back.conn != nil && back.conn.link != nil && back.conn.state == connHandshake {
					n.seen["crossed dials"]++
				}
			}
		}
	}
}

// checkRest checks the endpoints when nothing more can happen by itself.
func (s *sim) checkRest() {
	for _, n := range s.nodes {
		if !n.live() {
			continue
		}
		n.audit()
		for _, w := range n.port.wires {
			must(w.conn.state == connAdmitted, "node %d: a connection rests in state %d", n.slot, w.conn.state)
			far := w.peer.conn
			must(far != nil && far.state == connAdmitted, "node %d: a link is up at one end only", n.slot)
			auditCredit(w.conn.link, far.link)
		}
		strangers, _ := n.av.table.Audit()
		for _, h := range strangers {
			p := n.ep.knownPeer(h)
			must(p != nil && (p.link != nil || p.queued > 0), "node %d: a stranger's handle was not reclaimed", n.slot)
		}
	}
	for _, o := range s.ops {
		if o.kind != fabric.OpRecv || o.ended || !o.node.live() {
			continue
		}
		must(!o.canceled && o.claimed == nil, "%v is cancelled or claimed, and does not end", o)
		if o.peer != fabric.AnyPeer {
			info, err := o.node.ep.PeerInfo(o.peer)
			must(err == nil && info.State == fabric.LinkUp, "%v waits for a peer that has no link: %+v, %v", o, info, err)
		}
		o.node.asleep = false
		m, found, _ := o.ch.Peek(o.asked())
		must(!found, "%v waits, and so does %+v", o, m)
	}
}

// auditCredit checks one direction of a link on which nothing is in flight.
func auditCredit(from, to *link) {
	must(from.out.sent == from.out.queued && from.bulk.empty() && len(from.out.buffers) == 0, "a link at rest holds output")
	for _, ln := range from.lanes {
		var a [2]account
		for _, far := range to.lanes {
			if far.number == ln.number {
				a = far.accounts
			}
		}
		must(ln.bytes+a[forBytes].owed+a[forBytes].withheld == from.window && ln.slots+a[forSlots].owed+a[forSlots].withheld == from.depth,
			"credit has leaked: the sender has %d and %d, and the receiver %+v", ln.bytes, ln.slots, a)
		must(ln.queue.empty() || a[forSlots].withheld == from.depth && to.ep.stats.Announcements >= to.ep.cfg.Announcements,
			"a sender waits before the second cap: it has %d and %d, and the receiver %+v", ln.bytes, ln.slots, a)
	}
}

// auditIdle checks an endpoint whose operations have all ended.
func (n *simNode) auditIdle() {
	ep := n.ep
	for _, o := range ep.ops.all {
		must(o.state == opFree, "node %d: an op has leaked: %v %d in state %d", n.slot, o.kind, o.context, o.state)
	}
	must(ep.pending == 0 && ep.recvs == 0 && ep.budgets[forBytes].used == 0 && ep.budgets[forSlots].used == 0,
		"node %d: an idle endpoint has %d pending, %d receives and budgets %+v", n.slot, ep.pending, ep.recvs, ep.budgets)
	ep.eachLane(func(ln *lane) {
		l := ln.link
		must(ln.pending|ln.accesses|l.pending|l.accesses|l.serving|l.canceled|l.peer.directed|l.peer.queued == 0, "node %d: an idle link has counts", n.slot)
	})
	for _, r := range ep.regions {
		must(r.users == 0, "node %d: an idle region has users", n.slot)
	}
	for _, w := range n.port.wires {
		must(len(w.offers) == 0, "node %d: an offer has leaked", n.slot)
	}
	must(len(n.cq.timers) == 0, "node %d: an idle endpoint has a timer", n.slot)
}

func (n *simNode) auditClosed() {
	must(n.ports[n.port.addr] == nil && len(n.port.regions) == 0 && len(n.cq.ports) == 0, "node %d: Close left a port or a registration", n.slot)
	must(len(n.ep.setup.byInstance) == 0 && n.ep.setup.numIncoming == 0 && n.ep.stats.Links == 0, "node %d: Close left a link", n.slot)
	strangers, holds := n.av.table.Audit()
	must(holds == 0 && len(strangers) == 0, "node %d: Close left a handle", n.slot)
}
