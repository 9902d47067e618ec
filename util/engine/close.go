package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// lingerTick is how often a closing link is asked whether it has drained: a
// medium raises no event for that.
const lingerTick = time.Millisecond

// A closure is the state of an endpoint's Close.
type closure struct {
	deadline time.Duration
	changed  gauge
	err      error // the first failure to deliver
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
	w := ep.w
	w.lock()
	if ep.closing {
		w.unlock()
		<-ep.closure.finished
		return false, nil
	}
	defer close(ep.beginClose())
	regions := ep.revokeAll()
	ep.linger(ep.delivered)
	ep.sayGoodbye()
	ep.linger(ep.delivered) // a link may have had no room left for it
	ep.endLinks()
	ep.linger(ep.conns.empty)
	ep.abandon()
	w.unlock()

	ep.registering.Lock()
	ep.portsClosed = true
	errs := []error{ep.closure.err}
	for _, r := range regions {
		errs = append(errs, deregister(r.device))
	}
	w.lock()
	errs = append(errs, ep.finishClose())
	ep.registering.Unlock()
	w.finishHandlers()
	w.unlock()

	ep.unbind()
	if err := errors.Join(errs...); err != nil {
		return true, failure("close endpoint", err)
	}
	return true, nil
}

// beginClose refuses new posts, and gives up receiving.
func (ep *endpoint) beginClose() chan struct{} {
	ep.closing, ep.shut = true, true
	ep.closure = closure{deadline: ep.w.now() + ep.dom.cfg.Linger, finished: make(chan struct{})}
	for _, s := range ep.spaces {
		if s != nil && s.owner != nil {
			s.owner.shut = true
		}
	}
	ep.stopBarriers(fabric.ErrClosed, func(*barrier) bool { return true })
	ep.w.flushHeld()
	ep.spillAll()
	for _, o := range ep.ops.matching(func(o *op) bool { return o.state == opPosted }) {
		ep.withdrawRecv(o, fabric.ErrClosed)
	}
	ep.dropMessages(func(*message) bool { return true }, nil)
	return ep.closure.finished
}

// delivered reports whether the links have been given all that is theirs.
func (ep *endpoint) delivered() bool {
	if ep.pending > 0 {
		return false
	}
	for n := ep.conns.head; n != nil; n = n.next {
		if l := n.owner.link; l != nil && l.up && l.out.sent != l.out.queued {
			return false
		}
	}
	return true
}

// linger makes progress until done, or until the time is up.
func (ep *endpoint) linger(done func() bool) {
	w, c := ep.w, &ep.closure
	tick := w.newTimer(func() { w.add(&c.changed, 1) })
	for w.settle(); !done() && w.now() < c.deadline; {
		tick.Reset(10 * lingerTick)
		if w.wait(context.Background(), &c.changed, c.changed.value+1) != nil {
			break
		}
	}
	tick.Stop()
}

// undelivered notes a failure for Close to return.
func (ep *endpoint) undelivered(err error) {
	if ep.closing && ep.closure.err == nil {
		ep.closure.err = fmt.Errorf("not all was delivered: %w", err)
	}
}

func (ep *endpoint) lingerOver() error {
	return fmt.Errorf("%w after the linger time of %v: the peer is slow, or posted no receive", fabric.ErrClosed, ep.dom.cfg.Linger)
}

func (ep *endpoint) sayGoodbye() {
	for _, p := range ep.peers {
		if p != nil && p.link != nil && p.link.up && p.link.err == nil {
			p.link.control(header{kind: frameGoodbye})
			p.link.flush()
		}
	}
}

func (ep *endpoint) endLinks() {
	if ep.pending > 0 {
		ep.undelivered(ep.lingerOver())
	}
	for _, p := range ep.peers {
		if p != nil && p.link != nil {
			p.link.end(fabric.ErrClosed)
		}
	}
	ep.dropIncoming()
}

// abandon closes the connections that did not drain in time, and any that come later.
func (ep *endpoint) abandon() {
	ep.dropIncoming()
	for !ep.conns.empty() {
		ep.conns.first().giveUp()
		ep.w.settle()
	}
	for _, h := range append(ep.hosts, ep.self) {
		if h != nil {
			ep.w.ports = without(ep.w.ports, h.port)
		}
	}
}

func (ep *endpoint) finishClose() error {
	w := ep.w
	ep.abandon() // a watcher may have accepted more while the lock was free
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
			ep.av.table.Release(p.handle)
		}
	}
	ep.peers = nil
	for _, s := range ep.spaces {
		if s != nil && s.owner != nil && s.owner.reportLoss {
			*s.owner.completion() = fabric.Completion{Op: fabric.OpPeerLost, Err: failure("endpoint", fabric.ErrClosed)}
		}
	}
	ep.closed = true
	w.endpoints = without(w.endpoints, ep)
	w.rouseAll()
	return err
}

func (ep *endpoint) unbind() {
	d := ep.dom
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints = without(d.endpoints, ep)
	ep.cq.users--
	ep.av.unbind(ep)
}
