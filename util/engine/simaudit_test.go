package engine

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
)

// Audits look inside the engine, for leaks that a caller would see only much later.

func (ep *endpoint) eachFlow(visit func(*flow)) {
	for _, p := range ep.peers {
		if p != nil && p.link != nil {
			for _, f := range p.link.flows {
				visit(f)
			}
		}
	}
}

func (ep *endpoint) liveOperations() []*operation {
	ops := slices.AppendSeq(slices.Collect(ep.served.All()), ep.standIns.All())
	for _, s := range ep.spaces {
		for _, list := range s.lists() {
			ops = slices.AppendSeq(ops, list)
		}
	}
	return ops
}

// auditMemory checks that each stored message is paid for, by the budget or by its
// sender's window, and returns whether any credit is withheld.
func (ep *endpoint) auditMemory() bool {
	var stored, withheld credit.Amounts
	count := func(m *message) {
		if kind, cost := m.cost(); !m.unpaid {
			stored[kind] += cost
		}
	}
	for _, s := range ep.spaces {
		for _, q := range []*matchQueue{&s.tagged, &s.untagged} {
			for m := range q.Messages.Backward() {
				count(m)
			}
		}
	}
	for _, m := range ep.claimed {
		count(m)
	}
	ep.eachFlow(func(f *flow) {
		for m := range f.returned.hidden.All() {
			count(m)
		}
		for kind, window := range [...]int{ep.cfg.Window, ep.cfg.Depth} {
			owed, held := f.account.Owed()[kind], f.account.Withheld()[kind]
			withheld[kind] += held
			must(owed >= 0 && held >= 0 && owed+held <= window, "an account owes %d and withholds %d, with a window of %d", owed, held, window)
		}
		must(f.link.accesses.serving <= ep.cfg.Depth && f.used <= ep.cfg.SendQueue, "a queue is beyond its size")
	})
	used, limit := ep.budget.Used(), credit.Amounts{ep.dom.cfg.UnexpectedBytes, ep.cfg.Announcements}
	must(stored == ep.budget.Stored(), "stored %v, but the budget counts %v", stored, ep.budget.Stored())
	for kind := range used {
		must(used[kind]+withheld[kind] == stored[kind], "stored %v and withheld %v, but the budget pays for %v", stored, withheld, used)
		must(used[kind] <= limit[kind] || totals(ep).LinksLost > 0, "a budget of %v is overdrawn: %v", limit, used)
	}
	must(withheld[credit.Slots] == 0 || used[credit.Slots] >= limit[credit.Slots], "announcements are withheld below the cap")
	return withheld != credit.Amounts{}
}

func (n *simNode) audit() {
	if !n.live() {
		return
	}
	if n.ep.auditMemory() {
		n.seen["withheld credit"]++
	}
	must(n.ep.loop.Settled(), "node %d: a call left work behind", n.slot)
	for ch := range n.ep.channels() {
		o := ch.parked.First()
		must(o == nil || o.needsRoom() && ch.recvs >= n.ep.cfg.RecvQueue, "node %d: a receive is parked, and has room", n.slot)
	}
	n.ep.eachFlow(func(f *flow) {
		must(f.returned.hidden.Empty() || f.returned.standIns > 0, "node %d: a message is hidden, and waits for nothing", n.slot)
		if o := f.parts.Last(); o != nil && o.state == opHeld {
			n.seen["held part"]++
			must(f.parts.First().state != opHeld, "node %d: a part is held behind nothing", n.slot)
		}
		if o := f.parked.First(); o != nil {
			n.seen["detached post parked"]++
			must(o.needsRoom() && f.used >= n.ep.cfg.SendQueue, "node %d: %v %d is parked, and has room", n.slot, o.kind, o.context)
		}
	})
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
	states := map[uint64]opState{}
	for _, n := range s.nodes {
		if !n.live() {
			continue
		}
		n.audit()
		for _, o := range n.ep.liveOperations() {
			states[o.context] = o.state
		}
		for _, w := range n.port.wires {
			must(w.conn.state == connAdmitted, "node %d: a connection rests in state %d", n.slot, w.conn.state)
			far := w.peer.conn
			must(far != nil && far.state == connAdmitted, "node %d: a link is up at one end only", n.slot)
			auditCredit(w.conn.link, far.link)
		}
		strangers, _ := n.av.table.Audit()
		for _, h := range strangers {
			p := n.ep.knownPeer(h)
			must(p != nil && (p.link != nil || !p.messages.Empty()), "node %d: a stranger's handle was not reclaimed", n.slot)
		}
	}
	for _, o := range s.ops {
		state, pending := states[o.id]
		if o.kind != fabric.OpRecv || o.ended || !o.node.live() || o.round != nil && !pending {
			continue
		}
		must(!o.canceled && o.claimed == nil, "%v is cancelled or claimed, and does not end", o)
		if state == opParked || state == opDiscarding {
			continue
		}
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
	must(from.out.Len() == 0 && from.out.bulk.Empty() && from.out.Idle(), "a link at rest holds output")
	for _, f := range from.flows {
		var owed, withheld credit.Amounts
		for _, far := range to.flows {
			if far.number == f.number {
				owed, withheld = far.account.Owed(), far.account.Withheld()
			}
		}
		for kind, has := range f.credit.InHand {
			must(has+owed[kind]+withheld[kind] == from.granted[kind],
				"credit has leaked: the sender has %v, and the receiver owes %v and withholds %v", f.credit.InHand, owed, withheld)
		}
		must(f.queue.Empty() || withheld[credit.Slots] == from.granted[credit.Slots] && to.ep.budget.Stored()[credit.Slots] >= to.ep.cfg.Announcements,
			"a sender waits before the second cap: it has %v, and the receiver owes %v and withholds %v", f.credit.InHand, owed, withheld)
	}
}

// auditIdle checks an endpoint whose operations have all ended.
func (n *simNode) auditIdle() {
	ep := n.ep
	for _, o := range ep.liveOperations() {
		must(false, "node %d: an operation has leaked: %v %d in state %d", n.slot, o.kind, o.context, o.state)
	}
	must(ep.pending == 0 && ep.recvs == 0 && ep.ids.Len() == 0 && ep.budget.Used() == credit.Amounts{},
		"node %d: an idle endpoint has %d pending, %d receives, %d ids and a budget of %v", n.slot, ep.pending, ep.recvs, ep.ids.Len(), ep.budget.Used())
	ep.eachFlow(func(f *flow) {
		l := f.link
		must(f.pending|f.used|f.accesses|f.deviceAtomics|l.pending|l.accesses.started|l.accesses.serving|f.returned.standIns == 0 &&
			l.peer.messages.Empty() && l.cancels.ops.Empty() && f.parts.Empty() && f.settled(&f.space.tagged) && f.settled(&f.space.untagged), "node %d: an idle link has counts", n.slot)
	})
	for r := range ep.regions.All() {
		must(!r.mem.Pinned(), "node %d: an idle region is pinned", n.slot)
	}
	for _, w := range n.port.wires {
		must(len(w.offers) == 0, "node %d: an offer has leaked", n.slot)
	}
	must(ep.loop.NextTimer() == 0, "node %d: an idle endpoint has a timer", n.slot)
}

func (n *simNode) auditClosed() {
	must(n.ports[n.port.addr] == nil && len(n.port.regions) == 0 && n.ep.loop.Sources() == 0, "node %d: Close left a port or a registration", n.slot)
	must(len(n.ep.setup.byInstance) == 0 && n.ep.setup.numIncoming == 0 && n.ep.stats.Links == 0, "node %d: Close left a link", n.slot)
	strangers, holds := n.av.table.Audit()
	must(holds == 0 && len(strangers) == 0, "node %d: Close left a handle", n.slot)
}

// totals takes no lock.
func totals(ep *endpoint) (s fabric.Stats) {
	ep.sumTraffic(&s)
	return s
}
