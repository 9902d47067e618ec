package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/cause"
	"github.com/weft-fabric/weft/pmi"
)

const (
	// forever is the linger time unless the user gives one. The loss of a rank ends the wait for it.
	forever = 100 * 365 * 24 * time.Hour
	// The world's Close gives up on started sends after so many looks, that far apart, at
	// receivers that make progress and take none. They may be waiting for that very Close.
	idleLooks    = 20
	lookInterval = 100 * time.Millisecond
)

// Close frees the communicator, without waiting for the other ranks. What was sent
// can still be received. Any other call of theirs that needs this rank fails, with
// [fabric.ErrPeerLost]. Requests in flight are cancelled, and their buffers are
// free when Close returns. If a send that was started and not waited for did not
// succeed, the error matches [fabric.ErrUndelivered], unless a call has already
// returned [ErrRevoked].
//
// Closing the world closes all the job's communicators, delivers what was sent,
// and tells the launcher that the process is done. For that it waits for a rank
// that lives, however slow, unless [Config.Domain] or WEFT_LINGER sets a linger time.
// It gives up on started sends when their receivers make progress and take none for
// 2 seconds. It also reports what [coll.Group.Close] finds too late for the Close
// of another communicator.
//
// In a panic, the other ranks learn nothing until the panic has been printed or
// recovered, so that their failures do not hide it.
//
// A launcher may take an exit without Close for a failure. A second Close does
// nothing, nor does that of the nil that [Comm.Split] may return.
func (c *Comm) Close() error {
	if c == nil || c.closed.Swap(true) {
		return nil
	}
	if place, ok := panicPlace(); ok && c.closeInPanic(place) {
		return nil
	}
	return c.finishClosing()
}

func (c *Comm) finishClosing() error {
	if c.slot == worldSlot {
		return c.job.leave()
	} else if c.leaving.Swap(true) {
		return nil
	}
	_ = c.ep.Progress() // for sends that only wait for that; it fails if the world is closed
	err := c.leave(false)
	c.job.slots.uncount()
	c.job.freeSettled()
	if c.group.Settled() {
		return errors.Join(err, c.free())
	}
	c.job.unsettled.add(c)
	return err
}

// leave is the part of Close that waits for no other rank.
func (c *Comm) leave(silently bool) error {
	c.stop(fabric.ErrClosed)
	err := c.endMessages()
	// Only now has all that was sent gone ahead of the news.
	if c.group.Err() == nil {
		c.ep.noteClosed(c.slot, c.id)
	}
	c.ep.part(c.slot, c.id, absent)
	c.group.Leave(silently)
	c.endAll(&c.collectives.shelf, func(*transfer) {})
	return errors.Join(err, c.watch.Close(), c.channel.Close())
}

// endMessages waits for those of a communicator that has stopped, and reports the
// sends that failed.
func (c *Comm) endMessages() error {
	var first error
	dropped := 0
	for i := range c.partners {
		c.endAll(&c.partners[i].shelf, func(t *transfer) {
			if t.op == fabric.OpRecv || t.op == fabric.OpRead || t.err == nil {
				return
			}
			dropped++
			if first == nil {
				first = cause.Of(t.err)
			}
		})
	}
	if first == nil || c.revocationKnown.Load() {
		return nil
	}
	return &fabric.OpError{Op: "close", Err: fmt.Errorf("%w: dropped %d of the started sends (wait for them before Close), the first %w",
		fabric.ErrUndelivered, dropped, first)}
}

// free is the rest of Close.
func (c *Comm) free() error {
	defer c.job.slots.release(c.seat)
	return c.group.Close()
}

// unsettled has the closed communicators whose groups still expect something of another rank.
type unsettled struct {
	mu    sync.Mutex
	comms []*Comm
	err   error // the first that one of them ended in
}

func (p *unsettled) add(c *Comm) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.comms = append(p.comms, c)
}

// free frees those that accepts picks, and returns the first error so far.
func (p *unsettled) free(accepts func(*Comm) bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.comms = slices.DeleteFunc(p.comms, func(c *Comm) bool {
		if !accepts(c) {
			return false
		}
		if err := c.free(); p.err == nil {
			p.err = err
		}
		return true
	})
	return p.err
}

func (c *Comm) settled() bool { return c.group.Settled() }

func (j *job) freeSettled() { _ = j.unsettled.free((*Comm).settled) } // the world's Close returns the error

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
