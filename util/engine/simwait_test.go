package engine

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/sys"
)

// These are the calls of a simulated program that block, and the checks that
// nobody is left asleep.

const simWaiters = 5 // on one node at one time

// A simWait is a goroutine of the program's that is inside a call that blocks.
type simWait struct {
	what   string
	task   *simTask
	ctx    context.Context
	cancel context.CancelFunc
	over   func() bool // if true, the goroutine has no reason to sleep
	queue  *queue
	round  *simRound // that the end of ctx cancels, if any
}

// wait starts a goroutine, and runs it up to its first yield.
func (n *simNode) wait(what string, over func() bool, call func(*simWait)) {
	if len(n.waits) >= simWaiters {
		return
	}
	w := &simWait{what: what, over: over}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	n.waits = append(n.waits, w)
	n.logf("%s begins", what)
	blocked := false
	w.task = n.scheduler.spawn(func() {
		call(w)
		n.logf("%s returns", what)
		if blocked {
			n.seen[what]++
		}
		n.events++
		n.waits = without(n.waits, w)
		w.cancel()
	})
	n.scheduler.run(w.task)
	blocked = true
}

// stopped reports whether a wait has returned the error of its context.
func (n *simNode) stopped(w *simWait, err error) bool {
	if err != context.Canceled { //nolint:errorlint // it must be bare
		return false
	}
	must(w.ctx.Err() != nil, "node %d: %s returned the error of a context that has not ended", n.slot, w.what)
	n.seen["context ended"]++
	return true
}

func (n *simNode) endContext() {
	if len(n.waits) > 0 {
		n.endContextOf(pick(n.simNet, n.waits...))
	}
}

func (n *simNode) endContextOf(w *simWait) {
	n.logf("the context of %s ends", w.what)
	if w.round != nil {
		w.round.markCanceled()
	}
	w.cancel()
}

func (n *simNode) waitForCQ() {
	c := pick(n.simNet, n.cqs...)
	q := c.state.Load()
	n.wait("CQ.Wait", func() bool { return q.done.Len() > 0 || q.closed }, func(w *simWait) {
		w.queue = q
		for again := true; again; again = !n.calm && !n.single && n.oneIn(2) {
			into := make([]fabric.Completion, 1+n.rng.IntN(3))
			k, err := c.Wait(w.ctx, into)
			must((k > 0) == (err == nil), "node %d: CQ.Wait returned %d, %v", n.slot, k, err)
			if err != nil {
				must(n.stopped(w, err) || errors.Is(err, fabric.ErrClosed) && q.closed, "node %d: CQ.Wait: %v", n.slot, err)
				return
			}
			n.took(c, into[:k])
		}
	})
}

func (n *simNode) waitForCounter() {
	what, closed := "Counter.Wait", func() bool { return n.ep.ended }
	if c, ok := n.counter.(*domainCounter); ok {
		if len(c.loops) == 0 {
			return // with no loop to drive, it would sleep outside the scheduler
		}
		what, closed = "Counter.Wait of a domain", func() bool { return c.closed }
	}
	successes, failures := n.counter.Value()
	threshold := successes + failures + pick[uint64](n.simNet, 0, 1, 1, 2, 1000)
	over := func() bool {
		successes, failures := n.counter.Value()
		return successes+failures >= threshold || closed()
	}
	n.wait(what, over, func(w *simWait) {
		err := n.counter.Wait(w.ctx, threshold)
		if !n.stopped(w, err) {
			successes, _ := n.counter.Value()
			must(over() && (err == nil) == (successes >= threshold), "node %d: Counter.Wait for %d returned %v at %d", n.slot, threshold, err, successes)
		}
	})
}

func (n *simNode) addToCounter() {
	n.counted++
	n.counter.Add(1)
}

func (n *simNode) takeErrors() {
	successes, failures := n.counter.Value()
	taken, latest := n.counter.TakeErrors()
	after, left := n.counter.Value()
	must(taken == failures && (latest != nil) == (taken > 0) && after == successes && left == 0,
		"node %d: TakeErrors took %d of %d, with %v, and left %d", n.slot, taken, failures, latest, left)
	n.counted -= taken
	n.seen["errors taken"] += int(taken)
}

func (n *simNode) flush() {
	h, last := fabric.AnyPeer, uint64(len(n.ops))
	if n.oneIn(2) {
		h, _ = n.somePeer()
	}
	n.wait("Flush", func() bool { return n.ep.pending == 0 }, func(w *simWait) {
		err := n.ep.Flush(w.ctx, h)
		n.noteWarning(err)
		if n.logf("flush %v: %v", h, err); n.stopped(w, err) || err != nil {
			return // an error is that of an operation, and is judged with its completion
		}
		for _, o := range n.ep.liveOperations() {
			must(o.flow == nil || o.context > last || h != fabric.AnyPeer && o.peer != h, "node %d: Flush returned before the end of %d", n.slot, o.context)
		}
		n.ep.eachFlow(func(f *flow) {
			for _, i := range f.link.out.injects {
				must(i.context > last || h != fabric.AnyPeer && f.link.from != h, "node %d: Flush returned before inject %d had left", n.slot, i.context)
			}
		})
	})
}

// keepBusy polls, or waits and comes straight back, so often that the other waiters stand back.
func (n *simNode) keepBusy() {
	if len(n.waits) == 0 || !n.oneIn(3) {
		return
	}
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	waits := n.oneIn(2)
	n.logf("busy; waits: %v", waits)
	for range 45 {
		if waits {
			must(n.spare.Wait(ended, math.MaxUint64) == context.Canceled, "node %d: a wait outlasts its context", n.slot) //nolint:errorlint // it must be bare
		} else {
			check(n.ep.Progress())
		}
		if !waits || n.oneIn(32) {
			n.scheduler.turn()
		}
	}
}

// beginClose has a goroutine close the endpoint, and then all the rest.
func (n *simNode) beginClose() {
	n.logf("close")
	for slot := range n.nodes {
		n.disturb(slot, n.slot)
		n.forsaken[slot][n.slot] = true
	}
	n.closing = true
	if len(n.waits) > 1 {
		n.seen["closed under waiters"]++
	}
	n.scheduler.run(n.scheduler.spawn(func() {
		err := n.ep.Close()
		n.logf("closed: %v", err)
		n.noteWarning(err)
		for slot := range n.nodes {
			if n.now >= n.ep.closure.deadline { // its peers received too slowly; checkLossTold still applies
				n.disturb(n.slot, slot)
			}
		}
		n.events++
		n.closed = true
		for n.read(8) > 0 {
		}
		for slices.ContainsFunc(n.rounds, func(r *simRound) bool { return r.waited }) {
			n.scheduler.YieldGoroutine()
		}
		n.collectRounds()
		n.checkClosed()
		check(n.counter.Close())
		check(n.dom.Close())
		must(!slices.ContainsFunc(n.scheduler.tasks, func(t *simTask) bool { return t.background }), "node %d: the background goroutine outlives Close", n.slot)
		for len(n.waits) > 0 {
			n.scheduler.YieldGoroutine()
		}
		n.events++
		n.ended = true
	}))
}

// driven reports whether some goroutine is to make progress on the node.
func (n *simNode) driven() bool { return len(n.scheduler.tasks) > 0 }

// dormant reports whether such goroutines all sleep, with no timer of their own.
func (n *simNode) dormant() bool {
	return n.driven() && !n.ep.ended && n.scheduler.nextTimeout() == 0 && !n.scheduler.anyRunnable()
}

// auditSleep looks for a lost wake-up, and disturbs nobody.
func (n *simNode) auditSleep() {
	for _, w := range n.waits {
		taker := w.queue != nil && !w.queue.closed && slices.ContainsFunc(n.waits, func(o *simWait) bool { return o.queue == w.queue && o.task.runnable() })
		must(w.task.runnable() || taker || !w.over(), "node %d: a lost wake-up: %s is over, and sleeps on", n.slot, w.what)
	}
	if !n.dormant() {
		return
	}
	if len(n.waits) > 2 {
		n.seen["several asleep"]++
	}
	must(n.poller.parked, "node %d: all its goroutines sleep, and none on the poller", n.slot)
	must(!n.hasOwnWork() && !slices.ContainsFunc(n.port.wires, (*simWire).hasWork), "node %d: a lost wake-up: there is work, and all sleep", n.slot)
	must(n.poller.alarm == n.ep.loop.NextTimer(), "node %d: the alarm is at %v, and the next timer at %v", n.slot, n.poller.alarm, n.ep.loop.NextTimer())
}

// probe polls a node that sleeps, which must find nothing to do.
func (n *simNode) probe(sleeper string) {
	before, loop := n.events, n.ep.loop
	loop.Lock()
	loop.PollFullyNext()
	loop.Poll()
	loop.Unlock()
	must(n.events == before, "node %d: a lost wake-up: there was work, and %s slept on", n.slot, sleeper)
}

// undisturbed reports whether the program sleeps on its descriptors, and none is ready.
func (n *simNode) undisturbed() bool {
	if !n.asleep || n.poller.Pending() || n.scheduler.anyRunnable() ||
		slices.ContainsFunc(n.cqs, func(c *cq) bool { return sys.Readable(c.state.Load().descriptor.FD()) }) {
		return false
	}
	must(!n.hasCompletions(), "node %d: a lost wake-up: there is a completion, and no descriptor is ready", n.slot)
	return true
}

// rest runs the node's goroutines until they are dormant, or something happens.
func (n *simNode) rest() {
	before := n.events
	for turns := 0; n.events == before; turns++ {
		must(turns < 1000, "node %d: idle, yet its goroutines spin or keep a timer", n.slot)
		n.auditSleep()
		if n.scheduler.turn() {
			continue
		}
		next := n.scheduler.nextTimeout()
		if next == 0 {
			return
		}
		n.now = next
	}
}

// checkServed checks, at rest, that nodes which never made a call have served their peers.
func (s *sim) checkServed() {
	for _, n := range s.nodes {
		if !n.live() {
			continue
		}
		for _, o := range n.ep.liveOperations() {
			must(o.flow == nil || !s.passive[n.known[o.peer].slot], "node %d: %v %d waits for a target with automatic progress", n.slot, o.kind, o.context)
		}
	}
	for _, o := range s.ops {
		if o.region != nil && o.ended && o.err == nil && s.passive[o.region.node.slot] {
			s.seen["served with no call"]++
		}
	}
}
