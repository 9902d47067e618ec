package comm

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/cause"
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
