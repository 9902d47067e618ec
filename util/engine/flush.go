package engine

import (
	"context"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A flush counts the ends of the operations that were pending when it began.
type flush struct {
	peer *peer // nil for all
	seq  uint64
	left int
	done progress.Count // 1 when none is left
	err  error
}

func (f *flush) ended(l *link, seq uint64, err error) {
	if seq <= f.seq && (f.peer == nil || f.peer == l.peer) {
		if f.err == nil {
			f.err = err
		}
		if f.left--; f.left == 0 {
			l.loop.Increment(&f.done)
		}
	}
}

// pending counts what a Flush of the peer waits for.
func (p *peer) pending() int {
	if p.link == nil {
		return p.orphans
	}
	return p.orphans + p.link.pending
}

// recountFlushes has those of a peer begin anew, since a stranger's operations have become its own.
func (ep *endpoint) recountFlushes(p *peer) {
	for _, f := range ep.flushes {
		if f.peer != nil && f.peer.current() == p && f.left > 0 {
			f.peer, f.seq, f.left = p, ep.seq, p.pending()
		}
	}
	ep.seq++
}

func (ep *endpoint) Flush(ctx context.Context, h fabric.Peer) error {
	ep.loop.Lock()
	err := ep.flush(ctx, h)
	ep.loop.Unlock()
	return err
}

func (ep *endpoint) flush(ctx context.Context, h fabric.Peer) error {
	if ep.closing {
		return failure("flush", fabric.ErrClosed)
	}
	ep.triggers.catchUp()
	ep.loop.FlushDeferred()
	var p *peer
	pending := ep.pending
	if h != fabric.AnyPeer {
		var err error
		if p, err = ep.visit("flush", h); p == nil {
			return err
		}
		h, pending = p.handle, p.pending()
	}
	if pending == 0 {
		ep.loop.Poll()
		return ep.takeReport(h, nil)
	}

	f := ep.spareFlushes.Get()
	if f == nil {
		f = new(flush)
	}
	f.peer, f.seq, f.left = p, ep.seq, pending
	ep.seq++ // an inject in the output has the number of the post before it
	ep.flushes = append(ep.flushes, f)
	err := waitFailure(ctx, "flush", ep.loop.Wait(ctx, &f.done.Signal, &f.done, 1))
	if err == nil {
		err = ep.takeReport(ep.current(h), f.err)
	}
	*f = flush{}
	ep.flushes = without(ep.flushes, f)
	ep.spareFlushes.Put(f)
	return err
}
