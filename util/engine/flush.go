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
	ends progress.Count
	err  error
}

func (f *flush) ended(l *link, seq uint64, err error) {
	if seq <= f.seq && (f.peer == nil || f.peer == l.peer) {
		if f.err == nil {
			f.err = err
		}
		l.loop.Increment(&f.ends)
	}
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
	ep.loop.FlushDeferred()
	var p *peer
	pending := ep.pending
	if h != fabric.AnyPeer {
		var err error
		if p, err = ep.visit("flush", h); p == nil {
			return err
		}
		pending = p.orphans
		if p.link != nil {
			pending += p.link.pending
		}
	}
	if pending == 0 {
		ep.loop.Poll()
		return ep.takeReport(h, nil)
	}

	f := ep.spareFlushes.Get()
	if f == nil {
		f = new(flush)
	}
	f.peer, f.seq = p, ep.seq
	ep.seq++ // an inject in the output has the number of the post before it
	ep.flushes = append(ep.flushes, f)
	err := waitFailure(ctx, "flush", ep.loop.Wait(ctx, &f.ends.Signal, &f.ends, uint64(pending)))
	if err == nil {
		err = ep.takeReport(h, f.err)
	}
	*f = flush{}
	ep.flushes = without(ep.flushes, f)
	ep.spareFlushes.Put(f)
	return err
}
