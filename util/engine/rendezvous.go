package engine

import (
	"errors"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A large message is announced, and moves once a receive has matched it. The
// receiver pulls it if the transport can, and otherwise asks for it in frames.

// offerLimit is the size below which setting up a pull never pays.
const offerLimit = 4096

// awaitedRun is the number of announced messages in a row that must find their
// receives posted, before their flow sends such messages unannounced.
const awaitedRun = 8

// mayGoEager reports whether a message can go with its payload, if there is credit.
func (f *flow) mayGoEager(size int) bool {
	l := f.link
	return l.up && l.err == nil && (size <= l.via.raisedLimit || f.awaited >= awaitedRun && size <= l.via.awaitedLimit)
}

// tellIfUnawaited follows an eager message that had to be stored. If it is large, its
// sender was counting on a posted receive, and should go back to announcing.
func (f *flow) tellIfUnawaited(size int) {
	if f.toldAwaited && size > f.link.via.raisedLimit {
		f.toldAwaited = false
		f.link.reply(wire.Credit(wire.Unawaited|fullFlag(f.account.ToldFull()), f.number, 0, 0))
	}
}

// statusErrors are the errors that a done frame stands for.
var statusErrors = [...]error{
	wire.Canceled:   fabric.ErrCanceled,
	wire.Dropped:    lost(errors.New("it closed the endpoint or the channel without receiving the message")),
	wire.BadKey:     fabric.ErrBadKey,
	wire.OutOfRange: fabric.ErrOutOfRange,
	wire.NoRight:    fabric.ErrNoRight,
	wire.Misaligned: fabric.ErrMisaligned,
}

// announce queues a message without its payload, if that is how it has to go and
// there is credit.
func (f *flow) announce(o *operation) bool {
	l := f.link
	if !f.credit.Has(credit.Slots, 1) || o.size <= l.eagerLimit && !f.credit.PeerFull {
		return false
	}
	f.credit.Spend(credit.Slots, 1)
	key := l.offer(o)
	h := wire.Announce(messageFlags(o.flags), f.number, key, o.tag, o.data, o.wireID())
	wire.PutAnnouncement(l.queueControl(h), o.size, key)
	o.enter(&l.active, opAnnounced)
	if o.flags&fabric.Inject != 0 {
		o.more().announcedInject = true
		f.injects++
	}
	l.ep.stats.Rendezvous++
	return true
}

// offer lets the peer pull a message, and returns the key for that, or nil.
func (l *link) offer(o *operation) []byte {
	if l.via.offerer == nil || o.size <= offerLimit {
		return nil
	}
	key := l.via.offerer.Offer(o.pieces, o.more().keyBuf[:0])
	if len(key) > MaxKey {
		l.via.offerer.Retract(key)
		return nil
	}
	o.extra.offer = key
	return key
}

func (o *operation) offered() bool { return o.hasExtra && len(o.extra.offer) > 0 }

func (l *link) retract(o *operation) {
	if o.offered() {
		if l.err == nil { // or else Close has made it void
			l.via.offerer.Retract(o.extra.offer)
		}
		o.extra.offer = nil
	}
}

func (l *link) onAnnounce(h wire.Header, body []byte) {
	f := l.flow(h.Channel())
	size, key, ok := wire.ParseAnnouncement(body)
	if !ok {
		l.violate("a malformed announcement")
		return
	}
	if !f.account.Affords(credit.Slots, 1) {
		l.violate("an announcement beyond its credit")
		return
	}
	if o := f.takeReceive(h, size); o != nil {
		o.bind(f.envelope(h, size), false)
		o.awaited = size > l.via.raisedLimit && size <= l.via.awaitedLimit
		f.toldAwaited = f.toldAwaited || o.awaited
		l.retrieve(o, h.ID(), key)
	} else if l.ep.closing {
		l.reply(wire.Done(h.ID(), wire.Dropped))
	} else {
		var kept []byte
		if len(key) > 0 {
			kept = append(l.loop.Buffers.Get(len(key))[:0], key...)
		}
		f.store(h, size, kept)
		return
	}
	f.account.RefundSlot()
}

// retrieve gets the payload of an announced message that o has matched.
func (l *link) retrieve(o *operation, remote uint64, key []byte) {
	o.remote, o.want = remote, min(o.size, o.room)
	switch {
	case o.want == 0 && l.version == handshake.Version1: // in later ones its send may have been abandoned
		l.retrieved(o)
	case o.want > 0 && len(key) > 0 && l.via.mover != nil:
		x := o.more()
		x.local = o.first(x.local[:0], o.want)
		l.move(o, Transfer{Kind: Pull, Key: append(x.keyBuf[:0], key...), Local: x.local, Len: o.want})
	default:
		l.fetch(o)
	}
}

// retrieved ends a receive whose sender cannot know that by itself.
func (l *link) retrieved(o *operation) {
	l.reply(wire.Done(o.remote, wire.OK))
	o.moved = o.want
	o.complete(nil)
}

func (l *link) fetch(o *operation) {
	if o.match.aborted {
		l.undoAborted(o)
		return
	}
	var flags wire.Flags
	if o.awaited {
		flags = wire.Awaited
	}
	// No credit bounds the copies of messages that were put back, so this does.
	mayCopy := o.canCopyOut() && l.ep.putBackBytes < l.ep.dom.cfg.UnexpectedBytes
	o.kept = !mayCopy && l.version > handshake.Version1
	if o.kept {
		flags |= wire.Ack
	}
	l.reply(wire.Fetch(flags, o.remote, o.wireID(), o.want))
	o.enter(&l.active, opFetching)
}

// named returns the operation of this link that a frame names, or nil.
func (l *link) named(h wire.Header) *operation {
	if o := l.ep.ids.Find(h.ID()); o != nil && o.link == l {
		return o
	}
	return nil
}

func (l *link) onFetch(h wire.Header) {
	o := l.named(h)
	if o != nil && o.state == opStandIn {
		if o.kind == fabric.OpSend {
			o.cannotRepeat()
		}
		return
	}
	if o == nil || o.state != opAnnounced || h.Wanted() == 0 && l.version == handshake.Version1 || h.Wanted() > uint64(o.size) {
		l.violate("a request for a message that was not announced")
		return
	}
	if h.Has(wire.Awaited) {
		o.flow.awaited++
	} else if o.size > l.via.raisedLimit && o.size <= l.via.awaitedLimit {
		o.flow.awaited = 0
	}
	l.retract(o)
	o.remote, o.want, o.kept = h.ReplyID(), int(h.Wanted()), h.Has(wire.Ack)
	l.stream(o)
}

func (l *link) onData(h wire.Header) {
	o := l.named(h)
	if o == nil || o.state != opFetching && o.state != opStandIn || h.Length() == 0 && o.want > 0 || h.Length() > o.want-o.moved {
		l.violate("data that was not asked for")
		return
	}
	keep := h.Length()
	if o.room == 0 { // a stand-in that only counts
		o.moved, keep = o.moved+keep, 0
	}
	l.expect(h, o, keep)
}

func (l *link) onDataEnd(h wire.Header, o *operation) {
	if o.moved < o.want || o.state == opStandIn && o.kept {
		return
	}
	if h.Has(wire.Ack) && o.kind == fabric.OpRecv {
		l.reply(wire.Done(o.remote, wire.OK))
	}
	o.complete(nil)
}

func (l *link) onDone(h wire.Header) {
	o := l.named(h)
	status, known := h.Status()
	if o != nil && o.state == opStandIn && known {
		if status == wire.Canceled && o.mayBePutBack() {
			l.noteLost(errBothCanceled, nil)
		}
		o.endStandIn(fabric.ErrCanceled)
		return
	}
	if o == nil || o.flow == nil || !known ||
		o.state != opAnnounced && o.state != opAwaiting && (o.state != opFetching || status == wire.OK) {
		l.violate("an answer to nothing")
		return
	}
	o.complete(statusErrors[status])
}

// onWithdraw takes back an announcement, unless it has been matched or claimed.
func (l *link) onWithdraw(h wire.Header) {
	if m := l.announcedAs(h.ID()); m != nil && m.queue != nil && !m.comingWhole() {
		l.reply(wire.Done(h.ID(), wire.Canceled))
		l.ep.discard(m)
	}
}

// announcedAs returns the stored announcement that has the sender's id, or nil. Only now
// are the link's messages put under their ids, from where the last search left off.
func (l *link) announcedAs(id uint64) *message {
	for m := range l.peer.messages.Backward() {
		if m.flow.link != l || m.indexed {
			break
		}
		l.ep.searchSteps++
		m.indexed = true
		if m.announced() {
			l.in.announced.Add(m.header.ID(), &m.inAnnounced)
		}
	}
	return l.in.announced.First(id)
}
