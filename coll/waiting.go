package coll

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/fabric"
)

// Waiting describes the collective that a group is running.
type Waiting struct {
	Call   string // such as "allreduce of 5 float64 by sum"
	Number uint64 // in the group, from 1
	// Ranks, in rising order, are those whose messages to or from this member have not ended. They
	// may be waiting for others in turn. For an offloaded barrier they are those who have not
	// entered it, or none if the provider cannot tell.
	Ranks []int
}

// Waiting returns the oldest collective in flight, if there is one. It makes no progress.
//
// Any goroutine may call it while another is blocked in a collective, and so may a handler. With
// [Config.SingleGoroutine] no other goroutine may, but the Err and Done methods of the blocked
// call's context may. On a CQ that has locks those must not, since they run under its lock.
// Nor may a [Func], [Config.OnRevoke] or [Config.Name].
func (g *Group) Waiting() (w Waiting, ok bool) {
	g.mu.lock()
	defer g.mu.unlock()
	if g.head == nil {
		return Waiting{}, false
	}
	return Waiting{Call: g.head.shape.signature.describe(g.Size()), Number: g.head.ticket, Ranks: g.awaited()}, true
}

// Started returns the number of collectives that this member has started. The others wait
// for one that is behind. It may be called wherever [Group.Waiting] may.
func (g *Group) Started() uint64 {
	g.mu.lock()
	defer g.mu.unlock()
	return g.started
}

// awaited returns the ranks that the head waits for.
func (g *Group) awaited() (ranks []int) {
	op := g.head
	switch {
	case g.offload.running:
		ranks, _ = g.offload.barrier.Absent() // or it cannot tell
	case g.delegate.active:
		ranks = g.awaitedByDelegate()
	case g.posted && !g.revoked(op.ticket):
		ended := map[uint64]bool{}
		for _, c := range g.round.Ended(nil) {
			ended[c.Context] = true
		}
		for i := op.first; i < op.pc; i++ {
			s := &op.plan.steps[i]
			posted := s.action == doSend || s.action == doRecv || s.action == doGreet && g.members[s.rank].lost == nil
			if posted && !ended[uint64(i)] {
				ranks = append(ranks, s.rank)
			}
		}
	case op.pc == 0 && g.Size() > 1: // see mayBegin
		ranks = []int{g.previous()}
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// maxNamed keeps a list of ranks short enough for a notice.
const maxNamed = 6

// gaveUp adds the awaited ranks to the error that ended a wait for the head.
func (g *Group) gaveUp(err error) error {
	if g.head == nil || errors.Is(err, fabric.ErrClosed) {
		return err
	}
	ranks := g.awaited()
	var names []string
	for _, rank := range ranks[:min(len(ranks), maxNamed)] {
		names = append(names, g.name(rank))
	}
	switch {
	case len(ranks) > maxNamed:
		names = append(names, fmt.Sprintf("and %d more", len(ranks)-maxNamed))
	case len(ranks) == 0 && g.offload.running:
		names = []string{"the others to enter the barrier"}
	case len(ranks) == 0:
		return err
	}
	return fmt.Errorf("%w while waiting for %s", err, strings.Join(names, ", "))
}
