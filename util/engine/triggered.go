package engine

import (
	"cmp"

	"github.com/weft-fabric/weft/fabric"
)

// The posts that wait for a counter. Each is checked at once, and makes its link, whose
// loss ends it. It joins its flow only when it starts. trigger.go says when that is.

// untriggered are the flags that make no sense for a post that starts later.
const untriggered = fabric.Inject | fabric.More | fabric.NotifyReady | fabric.Detach

func (ch *channel) SendAfter(t fabric.Trigger, buf []byte, s fabric.SendOp) error {
	if err := checkUntagged(s.Flags, s.Tag); err != nil {
		return refusal(fabric.OpSend, s.To, err)
	}
	return ch.postAfter(t, sendPost(buf, &s), sendFlags, func(o *operation) { o.tag, o.data = s.Tag, s.Data })
}

func (ch *channel) ReadAfter(t fabric.Trigger, buf []byte, r fabric.RMAOp) error {
	return ch.accessAfter(t, fabric.OpRead, readFlags, buf, &r)
}

func (ch *channel) WriteAfter(t fabric.Trigger, buf []byte, r fabric.RMAOp) error {
	return ch.accessAfter(t, fabric.OpWrite, writeFlags, buf, &r)
}

func (ch *channel) accessAfter(t fabric.Trigger, kind fabric.Op, allowed fabric.Flags, buf []byte, r *fabric.RMAOp) error {
	return ch.postAfter(t, &post{kind, r.Peer, r.Context, r.Flags, r.Counter, r.Request, buf, r.Rest}, allowed, func(o *operation) {
		o.extra.handle, o.extra.offset, o.data, o.want = r.Region.Parts(), r.Offset, r.Data, o.size
	})
}

func (ch *channel) AtomicAfter(t fabric.Trigger, operand []byte, a fabric.AtomicOp) error {
	body, err := atomicBody(operand, &a)
	if err != nil {
		return err
	}
	return ch.postAfter(t, &post{fabric.OpAtomic, a.Peer, a.Context, a.Flags, a.Counter, a.Request, a.Result, nil}, atomicFlags, func(o *operation) {
		o.extra.handle, o.extra.offset, o.extra.trigger.atomic = a.Region.Parts(), a.Offset, body
		o.size, o.want = len(body.Operand), len(body.Operand)
	})
}

func (ch *channel) AddAfter(t fabric.Trigger, n uint64, a fabric.AddOp) error {
	if a.Counter == nil {
		return refusal(fabric.OpAdd, fabric.AnyPeer, invalid("the AddOp has no Counter"))
	}
	p := post{kind: fabric.OpAdd, context: a.Context, flags: a.Flags, counter: a.Counter}
	return ch.postAfter(t, &p, postFlags, func(o *operation) { o.extra.trigger.amount = n })
}

// postAfter takes the lock, and arms a post. Describe fills in what is particular to its kind.
func (ch *channel) postAfter(when fabric.Trigger, p *post, allowed fabric.Flags, describe func(*operation)) error {
	ep := ch.ep
	ch.loop.Lock()
	defer ch.loop.Unlock()
	if err := ch.checkTriggered(when, p, allowed&^untriggered); err != nil {
		return refusal(p.kind, p.peer, err)
	}
	list := &ep.triggers.unlinked
	var l *link
	if p.kind != fabric.OpAdd && ep.datagrams == nil {
		to := ep.peer(p.peer)
		if to == nil { // it was removed after the check
			return refusal(p.kind, p.peer, fabric.ErrBadPeer)
		}
		l = ep.linkTo(to)
		list = &l.armed
	}
	o := ch.newOperation(p.kind, p.peer, p.context, p.flags)
	o.setBuffer(p.buf)
	o.addBuffers(p.rest)
	o.useLink(l)
	o.size = o.room
	o.setCounter(p.counter)
	t := ep.triggers.newTrigger(o, when)
	if t.hasRoom = p.request == nil; t.hasRoom {
		ch.triggered++
	} else {
		p.request.(*request).add(o)
	}
	describe(o)
	o.enter(list, opArmed)
	t.counter.arm(t)
	return nil
}

func (ch *channel) checkTriggered(when fabric.Trigger, p *post, allowed fabric.Flags) error {
	if when.Counter == nil {
		return invalid("the Trigger has no Counter")
	}
	if err := cmp.Or(ch.check(p, allowed), ch.ep.checkCounter(when.Counter)); err != nil {
		return err
	}
	if err := ch.ep.checkDatagram(p); err != nil {
		return err
	}
	switch {
	case p.kind != fabric.OpAdd && !ch.ep.isPeer(p.peer):
		return fabric.ErrBadPeer
	case p.request == nil && (ch.triggered >= ch.ep.cfg.TriggerQueue || ch.crowded(ch.sendCQ, isQuiet(p.flags, p.counter))):
		return ch.again()
	}
	return nil
}

func (ep *endpoint) checkDatagram(p *post) error {
	switch {
	case ep.datagrams == nil || p.kind == fabric.OpAdd:
		return nil
	case p.kind != fabric.OpSend:
		return errNoLinks
	}
	_, err := ep.datagrams.addressee(p.peer, p.flags, totalSize(p.buf, p.rest))
	return err
}

func (s *triggers) newTrigger(o *operation, when fabric.Trigger) *trigger {
	if s.job == nil {
		s.job = s.startDue
	}
	t := s.spare.Get()
	if t == nil {
		t = new(trigger)
	}
	t.op, t.owner, t.counter, t.threshold, t.inDue.Owner = o, s, when.Counter.(counter), when.Threshold, t
	o.more().trigger = t
	return t
}

func (o *operation) isTriggered() bool { return o.hasExtra && o.extra.trigger != nil }

// start follows the end of a trigger's wait.
func (t *trigger) start() {
	o := t.op
	switch {
	case t.err != nil:
		o.endArmed(t.err)
	case o.kind == fabric.OpAdd:
		o.endArmed(o.counter.increase(t.amount))
	case o.link == nil:
		t.mail()
	case o.link.err != nil:
		o.endArmed(o.link.err)
	default:
		t.submit()
	}
}

// submit makes of an armed operation what an ordinary post would have made now.
func (t *trigger) submit() {
	o, l, ep := t.op, t.op.link, t.owner.ep
	o.leaveLists()
	ep.seq++
	o.state, o.seq, o.flow = opFree, ep.seq, l.flow(o.ch.number)
	o.flow.pending++
	l.pending++
	ep.pending++
	if o.kind == fabric.OpSend {
		l.peer.countSend(o.size)
	} else {
		l.peer.traffic.RemoteAccesses++
	}
	if o.kind == fabric.OpAtomic {
		o.extra.owned = l.loop.Buffers.Get(t.atomic.Len())
		t.atomic.Put(o.extra.owned)
	}
	o.flow.submit(o)
}

// mail is submit for a datagram, whose peer may have been removed meanwhile.
func (t *trigger) mail() {
	o, ep := t.op, t.owner.ep
	p, err := ep.datagrams.addressee(o.peer, o.flags, o.size)
	if err != nil {
		o.endArmed(err)
		return
	}
	ep.seq++
	o.seq = ep.seq
	ep.datagrams.enqueue(o, p)
}

// endArmed is complete for an operation that has not joined a flow. Only an addition succeeds here.
func (o *operation) endArmed(err error) {
	ch := o.ch
	o.extra.trigger.disarm()
	if err != nil {
		err = o.failure(err)
		if o.counter != nil {
			o.counter.count(err)
		}
	}
	if err != nil || o.flags&fabric.Quiet == 0 {
		*ch.completion(o.request, ch.sendCQ, err) = fabric.Completion{
			Context: o.context, Peer: o.peer, Tag: o.tag, Data: o.data, Size: o.size, Op: o.kind, Err: err,
		}
	}
	if o.request != nil {
		o.request.remove(o)
	}
	ch.ep.recycle(o)
}
