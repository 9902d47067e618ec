package engine

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A receive with Discard stands behind all others, whenever they were posted. So it has
// a match queue of its own, which a message meets only when it would be stored.

func checkDiscard(buf []byte, r *fabric.RecvOp) error {
	if r.Flags&fabric.Discard != 0 && (len(buf) > 0 || len(r.Rest) > 0 || r.Flags&fabric.Multi != 0 || r.Counter != nil || r.Claimed != 0 ||
		r.Request != nil && r.Flags&fabric.Detach == 0) {
		return invalid("a receive with Discard has no buffer, and is neither Multi, counted, claimed nor awaited by a Request")
	}
	return nil
}

func (q *matchQueue) startDiscarding(o *operation) {
	o.place = q.discards.Post(o.pattern(), o)
	o.enter(&q.discarding, opDiscarding)
	for m := q.Messages.Find(o.pattern()); m != nil; m = q.Messages.Find(o.pattern()) {
		m.discardAsReceived()
	}
}

func (m *message) discardAsReceived() {
	l := m.flow.link
	if m.announced() {
		l.reply(wire.Done(m.header.ID(), wire.OK))
	}
	l.ep.stats.Discarded++
	l.ep.discard(m)
}
