package comm

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/pmi"
)

// This file is the world's Close, by which a rank leaves the job.

const (
	// forever is the linger time unless the user gives one. The loss of a rank ends the wait for it.
	forever = 100 * 365 * 24 * time.Hour
	// The world's Close gives up on started sends after so many looks, that far apart, at
	// receivers that make progress and take none. They may be waiting for that very Close.
	idleLooks    = 20
	lookInterval = 100 * time.Millisecond
)

// outlastsWorld reports whether the links may stay for long after the world is closed.
func (j *job) outlastsWorld() bool { return j.domain == nil || j.profiled }

// leave is the world's Close. A second call waits for the first, and has its result.
func (j *job) leave() error {
	j.leaving.Do(func() {
		ctx, cancel := context.WithTimeout(context.Background(), j.linger)
		defer cancel()
		j.reporter.closeAwaits(AnyRank)
		v := j.world.begin("Close")
		err := j.closeComms(ctx)
		v.end(0)
		defer j.world.begin("Close").end(0) // too late for the profile, but a wait may still be reported
		j.leaveErr = errors.Join(err, j.writeProfile(ctx), j.release(ctx))
	})
	return j.leaveErr
}

func (j *job) closeComms(ctx context.Context) error {
	all := j.slots.comms()
	var open []*Comm
	for _, c := range all {
		c.closed.Store(true)
		if !c.leaving.Swap(true) {
			open = append(open, c)
		}
	}
	deliverStarted(ctx, open)

	// The end of the links tells the others, unless this rank must first wait for one.
	silently := !j.outlastsWorld() && !slices.ContainsFunc(all, func(c *Comm) bool { return !c.settled() })
	var errs []error
	for _, c := range open {
		errs = append(errs, c.leave(silently))
	}
	for _, c := range open {
		errs = append(errs, c.free())
	}
	j.endings.endAll()
	return errors.Join(append(errs, j.unsettled.free(func(*Comm) bool { return true }))...)
}

// release frees what the communicators shared. On an endpoint of the caller's the desk stays, to
// tell others that this rank has left.
func (j *job) release(ctx context.Context) error {
	j.leaveWord(ctx)
	var errs []error
	if j.domain != nil {
		j.fates.forgetLosses(ctx)
		for _, ep := range j.slots.allEndpoints() {
			errs = append(errs, ep.desk.Close())
		}
		if err := j.domain.Close(); !j.world.revocationKnown.Load() || !errors.Is(err, fabric.ErrUndelivered) {
			errs = append(errs, j.renamed(err))
		}
	}
	j.reporter.stop()
	if j.launcher != nil {
		ctx, cancel := context.WithTimeout(context.Background(), launcherWait)
		defer cancel()
		// Under a rendezvous the launcher dies with rank 0, which Shrink may have left out.
		if err := j.launcher.Finalize(ctx); !errors.Is(err, pmi.ErrLauncherLost) || len(j.fates.lost()) == 0 {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// deliverStarted waits for the started sends, for as long as their receivers are
// either paused or taking them.
func deliverStarted(ctx context.Context, comms []*Comm) {
	var sends []Request
	for _, c := range comms {
		sends = c.appendStartedSends(sends)
	}
	for idle := 0; len(sends) > 0 && idle < idleLooks && ctx.Err() == nil; idle++ {
		awaitReceivers(ctx, sends) // so a pause of any length counts as one look
		before := len(sends)
		brief, cancel := context.WithTimeout(ctx, lookInterval)
		sends = slices.DeleteFunc(sends, func(r Request) bool { return r.awaitSend(brief) })
		cancel()
		if len(sends) < before {
			idle = 0
		}
	}
}

// appendStartedSends adds those to other ranks that have not ended, and that no
// goroutine is waiting for.
func (c *Comm) appendStartedSends(sends []Request) []Request {
	for rank := range c.Size() {
		p := c.partner(rank)
		for _, t := range c.pool.handedOut(&p.shelf) {
			if !t.mu.TryLock() {
				continue
			}
			if t.handedOut() && t.op == fabric.OpSend && rank != c.Rank() && !t.request.Done() {
				sends = append(sends, Request{t: t, use: t.use.Load(), partner: p})
			}
			t.mu.Unlock()
		}
	}
	return sends
}

// awaitReceivers returns when each receiver of the sends has made progress, or is lost.
func awaitReceivers(ctx context.Context, sends []Request) {
	asked := map[*partner]bool{}
	var pings []fabric.Request
	for _, r := range sends {
		if !asked[r.partner] {
			asked[r.partner] = true
			if sent, err := r.t.comm.ep.tellAll([]fabric.Peer{r.partner.peer}, ping, fabric.Delivered); err == nil {
				pings = append(pings, sent)
			}
		}
	}
	for _, sent := range pings {
		_ = sent.Await(ctx) // closing the desk ends it otherwise
	}
}

// awaitSend reports whether a send has ended by the time that ctx does.
func (r Request) awaitSend(ctx context.Context) bool {
	r.t.mu.Lock()
	defer r.t.mu.Unlock()
	return r.t.use.Load() != r.use || r.t.request.Await(ctx) == nil
}
