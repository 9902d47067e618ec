package comm

import (
	"context"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// Go prints a panic only after the deferred calls have run. If a deferred Close told the other ranks at
// once, they would fail, and the launcher would end this process before it had printed anything. So
// that Close leaves the telling to the process's exit or, if the panic is recovered, to a goroutine.

const (
	panicLookInterval = 50 * time.Millisecond
	maxPanicWait      = 10 * time.Second // for the other deferred calls
	panicFlushWait    = time.Second
)

// closeInPanic gives the caller its buffers back, and reports whether the rest of Close is seen to.
func (c *Comm) closeInPanic(place string) bool {
	j, why := c.job, c.job.notePanic(place)
	if j.oneGoroutine && (c != j.world || j.domain == nil) { // the only goroutine may go on to use the endpoint
		return false
	}
	comms := []*Comm{c}
	if c == j.world {
		comms = j.slots.comms()
	}
	for _, c := range comms {
		c.closed.Store(true)
		c.endRequests(why)
	}
	if c == j.world && j.runner.catches {
		return true // the runner closes the world
	} else if c == j.world {
		j.prepareExit()
	}
	go func() {
		for start := time.Now(); somePanic(); time.Sleep(panicLookInterval) {
			if time.Since(start) > maxPanicWait {
				c.Revoke(why)
				break
			}
		}
		_ = c.finishClosing() // nobody is left to tell
	}()
	return true
}

// notePanic prints the place, unless a runner will print more.
func (j *job) notePanic(place string) error {
	why := fmt.Errorf("it panicked at %s", place)
	if !j.runner.catches && j.size > 1 {
		j.failing.Do(func() { j.announceFailure(why.Error()) })
	}
	return why
}

// endRequests ends those in flight. The other ranks hear of that only if there is a collective among them.
func (c *Comm) endRequests(why error) {
	c.stop(fabric.ErrClosed)
	_ = c.endMessages() // the panic is the greater trouble
	c.mu.Lock()
	started := c.collectives.oldest != nil
	c.mu.Unlock()
	if started {
		c.Revoke(why)
		c.endAll(&c.collectives.shelf, func(*transfer) {})
	}
}

// prepareExit is for a process that recovers, and exits with 0 before the goroutine has run.
func (j *job) prepareExit() {
	ctx, cancel := context.WithTimeout(context.Background(), panicFlushWait)
	defer cancel()
	if j.domain != nil {
		_ = j.ep.Flush(ctx, fabric.AnyPeer) // the panic is the greater trouble
	}
	if j.launcher != nil {
		_ = j.launcher.Finalize(ctx)
	}
}
