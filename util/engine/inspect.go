package engine

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

var _ fabric.Inspector = (*openChannel)(nil)

func (ch *openChannel) CountArrivals(c fabric.Counter) error {
	ch.loop.Lock()
	defer ch.loop.Unlock()
	if err := ch.check(&post{kind: fabric.OpRecv, counter: c}, 0); err != nil {
		return failure("count arrivals", err)
	}
	ch.arrivals, _ = c.(counter)
	return nil
}

func (ch *openChannel) Backlog(limit int) (b fabric.Backlog) {
	ch.loop.Lock()
	defer ch.loop.Unlock()
	ops := ch.operations(func(*operation) bool { return true })
	slices.SortStableFunc(ops, byAge)
	for _, o := range ops[:min(len(ops), max(limit, 0))] {
		p := fabric.Pending{Op: o.kind, Peer: o.peer, Tag: o.tag, Data: o.data, Size: o.room}
		if o.kind == fabric.OpRecv {
			if p.Data = 0; o.flags&fabric.Guarded != 0 {
				p.Data = o.guard
			}
			if o.state == opPosted {
				p.Ignore = o.ignore
			}
		}
		b.Posts = append(b.Posts, p)
	}
	messages := slices.AppendSeq(slices.Collect(ch.space.untagged.Messages.Backward()), ch.space.tagged.Messages.Backward())
	slices.Reverse(messages)
	for _, m := range messages[:min(len(messages), max(limit, 0))] {
		b.Unmatched = append(b.Unmatched, m.seen())
	}
	b.More = len(ops) - len(b.Posts) + len(messages) - len(b.Unmatched)
	return b
}
