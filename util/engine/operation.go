package engine

import (
	"cmp"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/short"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/match"
	"github.com/weft-fabric/weft/util/engine/internal/sendbuf"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// An operation goes down one of these columns, and may skip steps. From any state
// it ends by complete: at the bottom, by a cancel, or with its link.
//
//	  send               remote access           receive           a peer's access
//
//	 parked                 parked               parked -> discarding
//	   |                      |                    |
//	 queued                 queued               posted -> retired     arriving
//	   |  \               /   |    \               |      (Multi)         |
//	   |  announced   moving  |  streaming      matched                noticing
//	   |     |           |    |     |           /  |   \                  |
//	   |  streaming      |    |  leaving  arriving | moving           streaming
//	   |  /              | fetching |              |   /                  |
//	 leaving              \        /            fetching               leaving
//	   |    \              awaiting                |
//	awaiting confirming                          held (Multi)
//
// Only a message that is put back goes up again, from any state after its match: its
// receive to posted, and its send to announced. See putback.go.
type opState uint8

const (
	opFree       opState = iota
	opParked             // waits for room, or behind one that does: see fabric.Detach
	opQueued             // waits for a link, a fence or credit; the peer knows nothing of it
	opPosted             // a receive in a match queue
	opRetired            // a Multi buffer that is out of matching, and still being filled
	opMatched            // a receive that has just been given its message
	opAnnounced          // a send that awaits the peer's match
	opStreaming          // has payload left to put in the output
	opLeaving            // all in the output, and waits for the transport to take it
	opAwaiting           // sent, and waits for the peer's done frame
	opFetching           // waits for data frames
	opArriving           // an eager payload or a peer's write is on its way in
	opMoving             // the transport has it, as a Transfer
	opNoticing           // a peer's write whose completion has no room yet
	opConfirming         // a Transmitted send that has not reached the peer's host
	opHeld               // a whole part of a Multi buffer, behind one that is not
	opDiscarding         // a receive with Discard
	opStandIn            // see standin.go
	opMailing            // a datagram that has not left: see datagramsend.go
	opArmed              // waits for a counter, before the top of its column: see trigger.go
)

// An operation is one post from its start to its end or, if ch is nil, a stand-in
// or a peer's remote access that is being served.
type operation struct {
	state   opState
	kind    fabric.Op
	hasRoom bool         // it counts against its send or receive queue
	plain   bool         // it is a receive that has needed nothing after these first fields
	flags   fabric.Flags // with Quiet if success has no completion

	ch        *channel
	request   *request
	nextSpare *operation
	context   uint64
	peer      fabric.Peer // whom it names and, once a receive has matched, who sent
	tag       uint64
	place     match.Place
	ignore    uint64
	guard     uint64 // the Data that a Guarded receive wants
	buffers

	inRequest container.Node[operation]
	seq, data uint64
	size      int // the length of the message
	hasData   bool

	counter counter
	link    *link                      // set for all but a posted receive
	flow    *flow                      // set for a send or a remote access of the caller's
	list    *container.List[operation] // that its state keeps it in, if any
	index   *indexEntry
	want    int              // how much of the message moves
	end     sendbuf.Position // of its bytes in the output
	id      uint64           // by which the peer names it, or 0
	remote  uint64           // the peer's id for its own side

	canceled bool // too late to end at once: see abandon.go
	awaited  bool // it was posted when its message was announced
	kept     bool // the sender keeps the message until the receiver says done
	sought   bool // workingOn has seen it in its present state
	hasExtra bool
	extra    *extra // kept for the next use of the record

	inList, inOwner container.Node[operation]
	inWorking       *container.Node[operation]

	match matched // from bind on
}

// extra holds what a message in frames never needs.
type extra struct {
	owned []byte // from the pool: the copy of an inject, or the payload of an atomic

	transfer Transfer
	local    [][]byte // of a pull; kept for the next use
	keyBuf   [MaxKey]byte
	offer    []byte // the key of an offer that stands
	handle   fabric.HandleParts
	offset   uint64 // in the region, or in the Multi buffer
	opened   bool   // a write's first frame has been queued

	announcedInject bool // it counts among its flow's injects

	trigger *trigger

	served
	cancellation
	standIn

	parent  *operation // the Multi buffer that this receive is part of
	parts   int        // that have not ended
	minFree int
	err     error // why the buffer was retired
}

func (o *operation) more() *extra {
	if o.extra == nil {
		o.extra = new(extra)
	}
	o.hasExtra, o.plain = true, false
	return o.extra
}

func (o *operation) useLink(l *link) { o.link, o.plain = l, false }

// byAge compares operations by when they were posted, where that matters: among
// sends and remote accesses, and among the receives of a match queue. Those are
// older than a parked one.
func byAge(a, b *operation) int {
	rank := func(o *operation) (posted int, n uint64) {
		if o.state == opPosted {
			return 0, uint64(o.place)
		}
		return 1, o.seq
	}
	aPosted, aN := rank(a)
	bPosted, bN := rank(b)
	return cmp.Or(aPosted-bPosted, cmp.Compare(aN, bN))
}

// newOperation starts an operation of the caller's.
func (ch *channel) newOperation(kind fabric.Op, peer fabric.Peer, context uint64, flags fabric.Flags) *operation {
	if ch.ep.spareOps.first == nil {
		ch.ep.spareOps.put(makeOperation())
	}
	o := ch.ep.spareOps.take()
	ch.ep.seq++
	o.ch, o.kind, o.peer, o.context, o.seq = ch, kind, peer, context, ch.ep.seq
	o.flags, o.tag, o.data, o.size, o.room, o.moved, o.hasData, o.hasRoom, o.plain = flags, 0, 0, 0, 0, 0, false, false, false
	return o
}

func makeOperation() *operation {
	o := new(operation)
	o.inList.Owner, o.inOwner.Owner, o.inRequest.Owner = o, o, o
	o.match.inUnfilled.Owner, o.match.inParts.Owner = o, o
	o.pieces = o.only[:]
	return o
}

// spareOps are records for reuse. They are chained, which is quicker than a container.Pool.
type spareOps struct {
	first *operation
	n     int
}

func (s *spareOps) take() *operation {
	o := s.first
	s.first = o.nextSpare
	s.n--
	return o
}

func (s *spareOps) put(o *operation) {
	o.state = opFree
	if s.n < container.Kept {
		o.nextSpare, s.first = s.first, o
		s.n++
	}
}

// enter moves the operation to a state, and to the list of those in it.
func (o *operation) enter(list *container.List[operation], s opState) {
	if o.sought {
		o.forgetSearch()
	}
	if o.list != nil {
		o.list.Remove(&o.inList)
	} else {
		o.owner().Push(&o.inOwner)
	}
	o.list, o.state, o.plain = list, s, false
	list.Push(&o.inList)
}

// leaveLists undoes enter.
func (o *operation) leaveLists() {
	if o.sought {
		o.forgetSearch()
	}
	o.unindex()
	o.list.Remove(&o.inList)
	o.owner().Remove(&o.inOwner)
	o.list = nil
}

// owner is the list that has the operation in all states but opPosted.
func (o *operation) owner() *container.List[operation] {
	switch {
	case o.state == opStandIn:
		return &o.link.ep.standIns
	case o.ch == nil:
		return &o.link.ep.served
	}
	return &o.ch.space.underway
}

// wireID returns the id by which the peer is to name the operation.
func (o *operation) wireID() uint64 {
	if o.id == 0 {
		o.id = o.link.ep.ids.Add(o)
	}
	return o.id
}

// complete ends an operation of the caller's. The completion goes to its request, or
// else to its counter and to the CQ or the handler.
func (o *operation) complete(err error) {
	switch o.state {
	case opStandIn:
		o.endStandIn(err)
		return
	case opArmed:
		o.endArmed(err)
		return
	}
	if o.match.unsettled() && !o.settle(err) {
		return
	}
	ch, q := o.ch, o.ch.recvCQ
	ch.loop.AssertLocked()
	switch {
	case o.flow != nil:
		q, o.moved = ch.sendCQ, o.size
		o.link.retract(o)
	case o.flags&fabric.Multi != 0:
		o.kind, o.size = fabric.OpRelease, o.moved
	case err == nil:
		countRecvs(ch.ep.trafficOf(o.peer), 1, o.moved)
	case o.state == opPosted:
		o.data, o.size, o.hasData = 0, 0, false // which only a match sets
	}
	if err != nil || o.moved < o.size {
		err = o.failure(err)
	}

	if o.counter != nil && o.request == nil {
		o.counter.count(err)
	}
	if o.flags&fabric.Quiet == 0 || err != nil || o.request != nil {
		c := ch.completion(o.request, q, err)
		c.Context, c.Peer, c.Tag, c.Data, c.Len, c.Size = o.context, o.peer, o.tag, o.data, o.moved, o.size
		c.Offset, c.Op, c.HasData = 0, o.kind, o.hasData
		if o.hasExtra && o.extra.parent != nil {
			c.Offset = int(o.extra.offset)
			o.extra.parent.partEnded()
		}
	}

	if o.flow == nil {
		ch.ep.reset(o)
		o.endRecv()
		return
	}
	told := o.request != nil
	if told {
		o.request.remove(o)
	}
	o.flow.ended(o, err, told)
}

func (o *operation) takesWhole(size int) bool { return o.plain && size <= o.room }

// refuses reports whether a receive keeps its buffer from the message with this header.
func (o *operation) refuses(h wire.Header) bool {
	return o.flags&fabric.Guarded != 0 && h.Data() != o.guard
}

// completeWith is complete for a receive that takesWhole a payload that is at hand.
// Its completion needs nothing that the operation would have to remember. The caller counts it.
func (o *operation) completeWith(h wire.Header, from fabric.Peer, payload []byte) {
	ch := o.ch
	short.Copy(o.only[0], payload)
	describeRecv(ch.completion(o.request, ch.recvCQ, nil), o.context, h, from, len(payload))
	o.endRecv()
}

func describeRecv(c *fabric.Completion, context uint64, h wire.Header, from fabric.Peer, size int) {
	c.Context, c.Peer, c.Tag, c.Data, c.Len, c.Size = context, from, h.Tag(), h.Data(), size, size
	c.Offset, c.Op, c.HasData, c.Err = 0, fabric.OpRecv, h.Has(wire.WithData), nil
}

// endRecv frees a receive whose completion has been made.
func (o *operation) endRecv() {
	ch := o.ch
	if o.request != nil {
		o.request.remove(o)
	}
	if o.hasRoom {
		ch.recvs--
	}
	o.only[0] = nil
	ch.ep.spareOps.put(o)
	if ch.wantsRoom || !ch.parked.Empty() {
		ch.recvRoomMade()
	}
}

// failure counts an operation that has failed or, if err is nil, was truncated.
// It returns the error for its completion.
func (o *operation) failure(err error) error {
	op := o.kind
	switch {
	case op == fabric.OpRelease:
		op = fabric.OpRecv
	case err == nil:
		err = fmt.Errorf("%w: kept %d of its %d bytes, and dropped %d", fabric.ErrTruncated, o.moved, o.size, o.size-o.moved)
	default:
		o.moved = 0
	}
	if o.state == opPosted && o.request != nil && o.request.canceling {
		return errRecvCanceled
	}
	o.ch.ep.trafficOf(o.peer).Errors++
	e := &fabric.OpError{Op: op.String(), Peer: o.peer, Err: err}
	if o.link != nil {
		e.Addr = o.link.describe()
	}
	return e
}

// abort ends any operation whose link is down.
func (o *operation) abort() {
	switch {
	case o.state == opHeld:
		o.complete(nil)
	case o.state == opStandIn:
		o.endStandIn(o.link.err)
	case o.ch == nil:
		o.link.finishServing(o)
	case o.flags&fabric.Detach != 0 && o.request != nil:
		o.request.remove(o) // a lost peer is for the handler to hear of
		fallthrough
	default:
		o.complete(o.link.err)
	}
}

// recycle ends an operation's life.
func (ep *endpoint) recycle(o *operation) {
	ep.reset(o)
	ep.spareOps.put(o)
}

// reset clears the fields that a plain receive leaves alone.
func (ep *endpoint) reset(o *operation) {
	o.dropBuffers()
	if o.list != nil {
		o.leaveLists()
	}
	if o.canceled {
		o.link.cancelEnded(o)
	}
	if o.id != 0 {
		ep.ids.Remove(o.id)
	}
	if o.hasExtra {
		if t := o.extra.trigger; t != nil {
			t.free()
		}
		ep.loop.Buffers.Put(o.extra.owned)
		clear(o.extra.local)
		*o.extra = extra{local: o.extra.local[:0]}
	}
	o.match.flow = nil
	o.counter, o.link, o.flow, o.id, o.want, o.kept, o.awaited, o.hasExtra = nil, nil, nil, 0, 0, false, false, false
}
