package bench

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// maxSteps keeps a round's count of operations within an int64.
const maxSteps = 1 << 50

// Measure runs one case against the node of that name, which is in [Node.Serve].
// [MRHit] and [MRMiss] run on this node alone, and ignore the name.
//
// Two short rounds warm up, a third finds how many steps fill c.Time, and the
// fourth is measured.
func (n *Node) Measure(ctx context.Context, server fabric.Name, c Case) (Result, error) {
	if err := cmp.Or(c.Validate(), n.cfg.carries(c.Test)); err != nil {
		return Result{}, fmt.Errorf("bench: %w", err)
	}
	l := n.newLink(ctx, 0, fabric.AnyPeer, 0)
	r := l.measure(server, c)
	if err := l.close(); err != nil {
		what := fmt.Sprintf("%s of %d bytes", c.Test, c.Size)
		if address := server.Parts().WellKnown; address != "" {
			what += " against " + address
		}
		return Result{}, fmt.Errorf("bench: %s: %w", what, err)
	}
	return r, nil
}

func (l *link) measure(server fabric.Name, c Case) (r Result) {
	k := &kinds[c.number()]
	l.fail(l.ctx.Err())
	if !k.alone && l.err == nil {
		l.request(server, c)
	}
	if l.err != nil {
		return r
	}
	w, err := l.prepare(k, c.Size)
	l.fail(err)
	l.release = w.close

	runtime.GC() // so that none is under way in the rounds
	round := func(steps int64) outcome {
		return l.round(w, steps, func() {
			if !k.alone {
				l.tell(uint64(steps), nil)
				l.hear()
			}
		})
	}
	seconds := cmp.Or(c.Time, DefaultTime).Seconds()
	round(k.warmUp[0])
	last := round(k.warmUp[1])
	last = round(last.stepsIn(seconds / 4))
	last = round(last.stepsIn(seconds))

	if !k.alone {
		info, _ := l.ep.PeerInfo(l.peer) // a lost link shows below
		r.Path = info.Path
		l.tell(0, nil)
		theirs, _ := l.hear()
		last.allocations += theirs
	}
	if l.err == nil && w.check != nil {
		l.fail(w.check())
	}
	r.Ops = last.steps * k.ops
	r.Value, r.Unit = k.unit.of(last.seconds/float64(r.Ops), c.Size), string(k.unit)
	r.AllocsPerOp = float64(last.allocations) / float64(r.Ops)
	return r
}

// request asks the server for a turn, and waits for it.
func (l *link) request(server fabric.Name, c Case) {
	// The name stays inserted, so that later cases find the link made.
	if l.peer, l.err = l.addresses.Insert(server); l.err != nil {
		return
	}
	// What is in the queue now, such as the loss of an earlier link, is not ours.
	for n := len(l.done); n == len(l.done); {
		n, l.err = l.cq.Read(l.done[:])
	}
	if l.err == nil {
		l.peer, l.err = l.reach(l.peer)
	}
	l.tellAs(tagRequest, encodeRequest(c)|l.cfg.medium(), nil)
	l.tags, _ = l.hearAs(tagAccept)
}

// An outcome is what one round took on one node.
type outcome struct {
	steps       int64
	seconds     float64
	allocations uint64
}

func (o outcome) stepsIn(seconds float64) int64 {
	return int64(min(1+seconds*float64(o.steps)/max(o.seconds, 1e-9), maxSteps))
}

// round runs the steps, once meet has brought both nodes to the start.
func (l *link) round(w work, steps int64, meet func()) outcome {
	if l.err != nil {
		return outcome{}
	}
	clear(w.result)
	meet()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start := time.Now()
	for i := int64(0); i < steps && l.err == nil; i++ {
		w.step()
	}
	elapsed := time.Since(start)
	runtime.ReadMemStats(&after)
	return outcome{steps, elapsed.Seconds(), after.Mallocs - before.Mallocs}
}
