package engine

import (
	"errors"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// These are a simulated program's pauses, and what must hold for the others meanwhile.

// beServer makes a run of nothing but clients that pause, and one node that receives from them all.
func (s *sim) beServer() {
	s.wild, s.server, s.passive, s.sleepy = true, true, [simSlots]bool{}, false
	s.nodes = make([]*simNode, simSlots)
	extra := pick(s.simNet, (*simNode).recv, (*simNode).recv, (*simNode).cancel, (*simNode).peek)
	s.actions[0] = []func(*simNode){(*simNode).recv, (*simNode).recv, (*simNode).recv, extra}
	if s.oneIn(3) {
		s.actions[0] = append(s.actions[0], (*simNode).pause)
	}
	extra = pick(s.simNet, (*simNode).send, (*simNode).send, (*simNode).cancel)
	for slot := 1; slot < simSlots; slot++ {
		s.actions[slot] = []func(*simNode){(*simNode).send, (*simNode).send, (*simNode).pause, extra}
	}
	for slot := range s.nodes {
		s.start(slot)
	}
	for _, n := range s.nodes[1:] {
		n.sendTo(n.insertName(s.nodes[0].who))
	}
	s.settle()
}

// pause stops the node for longer than the others wait for it, and for less than any timeout.
func (n *simNode) pause() {
	s := n.sim
	if s.paused != nil || s.now > 3*time.Second {
		return
	}
	for range 3 {
		n.send()
	}
	n.logf("pauses")
	s.paused, s.halted = n, s.oneIn(2)
	for range pick(s.simNet, 2, 5, 12, 12) {
		s.now += 10 * time.Millisecond
		for range s.rng.IntN(20) {
			s.step()
		}
		for _, other := range s.nodes {
			other.ep.loop.PollFullyNext()
		}
		s.round(true)
		for _, other := range s.nodes {
			if other != n && other.mayCall() {
				other.checkCancelsEnd()
			}
		}
	}
	s.paused, s.halted = nil, false
	n.logf("goes on")
}

// checkCancelsEnd checks that no cancel waits for a peer, but where the manual says that it may.
func (n *simNode) checkCancelsEnd() {
	for _, o := range n.ep.liveOperations() {
		if o.canceled && o.link.cancels.looked > o.extra.due && o.link.version > handshake.Version1 && o.link.err == nil && o.extra.transfer.Kind == 0 {
			must(o.deservesToFinish(true), "node %d: %v %d was cancelled, and waits in state %d", n.slot, o.kind, o.context, o.state)
		}
	}
}

func (n *simNode) discard() {
	o := n.someMatch()
	o.flags |= fabric.Discard
	n.posted(o, n.postRecv(o, 0))
}

// discardable reports whether the receiver ever asked for such a message to be dropped.
func (s *sim) discardable(send *simOp) bool {
	return slices.ContainsFunc(s.ops, func(o *simOp) bool {
		return o.flags&fabric.Discard != 0 && o.node.who == send.node.known[send.peer] && o.accepts(send, o.peer)
	})
}

// noteWarning takes any error that the program gets.
func (n *simNode) noteWarning(err error) {
	if errors.Is(err, fabric.ErrUndelivered) {
		n.seen["undelivered"]++
		n.warned = n.clock
		must(n.troubled(&simOp{}) || totals(n.ep).Errors > 0 || n.everCanceled(), "node %d: a false alarm: %v", n.slot, err)
	}
}

func (n *simNode) everCanceled() bool {
	return slices.ContainsFunc(n.ops, func(o *simOp) bool { return o.node == n && o.canceled })
}

// checkLossTold checks a send that succeeded and was never received. Its sender must know
// of that, unless the message reached a receiver that then gave it up.
func (s *sim) checkLossTold(o *simOp) {
	from, to := o.node, o.node.known[o.peer].slot
	leftOnHost := slices.ContainsFunc(s.drained, func(w *simWire) bool {
		return w.port == from.port && w.peer != nil && w.peer.read < w.peer.given
	})
	must(from.warned >= o.order || from.killed || s.forsaken[from.slot][to] || s.dropped[from.slot][to][o.number] || leftOnHost,
		"%v was lost in silence", o)
}

// reorderable reports whether a cancel excuses the passing of the first message by the second.
func (s *sim) reorderable(first, second simMatch) bool {
	n := second.recv.node
	return n.ep.stats.Unmatched > 0 && slices.ContainsFunc(s.ops, func(o *simOp) bool {
		if o.kind == fabric.OpSend {
			return o.canceled && !o.received && second.recv.accepts(o, second.recv.peer)
		}
		return o.canceled && o.node == n && o.kind == fabric.OpRecv && (o.accepts(first.send, first.from) || o.claimed == first.send)
	})
}
