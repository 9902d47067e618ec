package engine

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A closure is the state of an endpoint's Close.
type closure struct {
	deadline time.Duration
	changes  progress.Count // of all that a lingering Close waits for
	err      error          // the first failure to deliver
	finished chan struct{}
}

func (ep *endpoint) Close() error {
	first, err := ep.close()
	if !first {
		return failure("close endpoint", fabric.ErrClosed)
	}
	return err
}

// close returns when the endpoint is closed, and reports whether this call did it.
func (ep *endpoint) close() (first bool, err error) {
	loop := ep.loop
	loop.Lock()
	if ep.closing {
		loop.Unlock()
		<-ep.closure.finished
		return false, nil
	}
	defer close(ep.beginClose())
	regions := ep.revokeAll()
	ep.endNotices()
	ep.stopReceiving()
	ep.linger(ep.delivered)
	ep.sayGoodbye()
	ep.linger(ep.delivered) // a link may have had no room left for it
	ep.endLinks()
	ep.linger(ep.conns.Empty)
	ep.abandon()
	loop.Unlock()

	ep.registering.Lock()
	ep.portsClosed = true
	var errs []error
	for _, r := range regions {
		errs = append(errs, deregister(r.device))
	}
	loop.Lock()
	errs = append(errs, ep.finishClose())
	if ep.closure.err != nil {
		errs = append(errs, fmt.Errorf("not all was delivered: %w", ep.closure.err))
	}
	ep.registering.Unlock()
	loop.FinishHandlers()
	loop.Unlock()

	ep.securing.join()
	ep.unbind()
	if err := errors.Join(errs...); err != nil {
		return true, failure("close endpoint", err)
	}
	return true, nil
}

// beginClose refuses new posts, and gives up receiving.
func (ep *endpoint) beginClose() chan struct{} {
	ep.triggers.close()
	ep.closing = true
	ep.closure = closure{deadline: ep.lingerDeadline(), finished: make(chan struct{})}
	ep.noteUnreadFailures()
	ep.stopBarriers(fabric.ErrClosed, func(*barrier) bool { return true })
	var unstarted []*operation
	for ch := range ep.channels() {
		ch.closed = true
		unstarted = append(unstarted, ch.operations(func(o *operation) bool {
			return o.state == opPosted || o.state == opDiscarding || o.state == opArmed || o.state == opParked && (o.kind == fabric.OpRecv || o.needsRoom())
		})...)
	}
	slices.SortStableFunc(unstarted, byAge)
	for _, o := range unstarted {
		if o.state != opParked && o.state != opArmed {
			o.withdraw(fabric.ErrClosed)
		} else {
			o.complete(fabric.ErrClosed)
		}
	}
	ep.loop.FlushDeferred()
	for _, p := range ep.peers {
		if p != nil {
			ep.dropFrom(p)
		}
	}
	return ep.closure.finished
}

// stopReceiving settles how much of each peer's stream has arrived. What has come by
// now is dropped as a message that nobody received would be. What comes later is lost,
// and its sender learns that from the goodbye.
func (ep *endpoint) stopReceiving() {
	ep.takeIn(ep.receivedBytes)
	for l := range ep.links() {
		l.delivery.takenIn = l.in.received
	}
}

func (ep *endpoint) receivedBytes() (n uint64) {
	for l := range ep.links() {
		n += l.in.received
	}
	return n
}

func (ep *endpoint) lingerDeadline() time.Duration {
	now := ep.loop.Now()
	return now + min(ep.dom.cfg.Linger, math.MaxInt64-now)
}

// delivered reports whether the links have been given all that is theirs.
func (ep *endpoint) delivered() bool {
	if ep.pending > 0 {
		return false
	}
	for c := range ep.conns.All() {
		if l := c.link; l != nil && l.up && l.out.Len() > 0 {
			return false
		}
	}
	for g := range ep.standIns.All() {
		if g.mayBePutBack() {
			return false
		}
	}
	return true
}

// linger makes progress until done, or until the time is up.
func (ep *endpoint) linger(done func() bool) {
	loop, changes := ep.loop, &ep.closure.changes
	tick := loop.NewTimer(func() { loop.Increment(changes) })
	var pause time.Duration
	for loop.Settle(); !done() && loop.Now() < ep.closure.deadline; {
		pause = nextLook(pause)
		tick.Reset(min(pause, ep.closure.deadline-loop.Now()))
		if loop.Wait(context.Background(), &changes.Signal, changes, changes.Value+1) != nil {
			break
		}
	}
	tick.Stop()
}

// undelivered notes a failure for Close to return.
func (ep *endpoint) undelivered(err error) {
	if ep.closing && ep.closure.err == nil {
		ep.closure.err = err
	}
}

func (ep *endpoint) lingerOver() error {
	return fmt.Errorf("%w after the linger time of %v: the peer is slow, or posted no receive", fabric.ErrClosed, ep.dom.cfg.Linger)
}

func (ep *endpoint) sayGoodbye() {
	for l := range ep.links() {
		l.sayGoodbye()
		l.Flush()
	}
}

func (ep *endpoint) endLinks() {
	if ep.datagrams != nil {
		ep.datagrams.abandon()
	}
	for l := range ep.links() {
		if l.pending > 0 {
			l.end(ep.lingerOver())
		} else {
			l.end(fabric.ErrClosed)
		}
	}
	ep.dropIncoming()
}

// abandon closes the connections that did not drain in time, and any that come later.
func (ep *endpoint) abandon() {
	ep.dropIncoming()
	for !ep.conns.Empty() {
		ep.conns.First().giveUp()
		ep.loop.Settle()
	}
	for _, h := range append(ep.hosts, ep.self) {
		if h != nil {
			ep.loop.Remove(h.port)
		}
	}
	ep.securing.leaveLoop()
}

func (ep *endpoint) finishClose() error {
	loop := ep.loop
	ep.abandon() // a watcher may have accepted more while the lock was free
	ep.noteLosses()
	ep.logs.close()
	ep.stats.Transport = map[string]uint64{}
	ep.report(ep.stats.Transport)
	var errs []error
	for _, h := range ep.local.holds {
		if h.region != nil {
			errs = append(errs, h.end())
		}
	}
	err := errors.Join(append(errs, ep.closePorts())...)
	for _, p := range ep.peers {
		if p != nil {
			p.handOver(&ep.departed)
			ep.av.table.Release(p.handle)
		}
	}
	ep.peers = nil
	for ch := range ep.channels() {
		if ch.handler != nil && ch.reportLoss {
			ch.raise(nil, fabric.Completion{Op: fabric.OpPeerLost, Err: failure("endpoint", fabric.ErrClosed)})
		}
	}
	ep.ended = true
	ep.recvCQ.spaces = without(ep.recvCQ.spaces, ep.space)
	loop.WakeAll()
	return err
}

func (ep *endpoint) unbind() {
	d := ep.dom
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints = without(d.endpoints, ep)
	for _, c := range ep.cqs {
		c.users--
	}
	ep.av.unbind(ep)
}
