package engine

import (
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/sendbuf"
)

// A link is one life of the conversation with a peer.
//
//	first use, or            establish
//	the peer dials --> new --------------> up
//	                    |                   |
//	                    |  fail or end      |      err is set, and nothing more is
//	                    +----> failed <-----+      sent, received or started
//	                             |
//	                             | teardown, when the transport's call has returned
//	                             v
//	                           gone                its operations have ended, and the
//	                                               peer's next use makes a new link
//
// Because of the two steps, a transport never sees its link vanish under it.
type link struct {
	loop *progress.Loop
	ep   *endpoint
	peer *peer
	from fabric.Peer // its handle
	up   bool        // it has been admitted, and may have failed since
	err  error

	version    handshake.Version
	recent     *flow          // the last that was used
	flows      []*flow        // by number
	eagerLimit int            // -1 unless it works
	granted    credit.Amounts // by the peer, to each flow
	pending    int            // the caller's sends and remote accesses that have not ended

	via      carrier
	out      output
	in       input
	active   container.List[operation]           // those that wait for the peer or the transport
	working  container.Groups[uint64, operation] // see workingOn
	accesses accesses
	activity uint64 // counts steps of payload
	standIns int
	cancels  cancels
	delivery delivery
	armed    container.List[operation] // see triggered.go

	conn  *Conn // the one that is admitted, or being dialed
	setup linkSetup
}

// A carrier is a transport's link, with the optional interfaces that it has.
type carrier struct {
	Link
	framer  Framer
	offerer Offerer
	mover   Mover
	tracker Tracker
	holder  Holder

	pullsNeedSender           bool
	raisedLimit, awaitedLimit int // see Traits.EagerLimit; never below the link's own

	label    string // its description, which outlasts it
	graceful bool   // this side ends it by choice, so what was sent is to arrive
}

func lost(cause error) error { return fmt.Errorf("%w: %w", fabric.ErrPeerLost, cause) }

func (ep *endpoint) newLink(p *peer) *link {
	l := &link{loop: ep.loop, ep: ep, peer: p, from: p.handle, eagerLimit: -1}
	l.out = output{Buffer: sendbuf.New(&ep.loop.Buffers), Output: progress.Output{Owner: l}, shortcutLimit: -1}
	l.otherFlow(0)
	p.link = l
	return l
}

// linkTo returns the peer's link, and starts one if there is none. A datagram endpoint gets nil.
func (ep *endpoint) linkTo(p *peer) *link {
	if p.link == nil && ep.datagrams == nil {
		ep.loop.Later(ep.newLink(p).dial)
	}
	return p.link
}

// flow returns the flow of a channel number that is in range.
func (l *link) flow(number uint16) *flow {
	if l.recent.number == number {
		return l.recent
	}
	return l.otherFlow(number)
}

func (l *link) otherFlow(number uint16) *flow {
	i, found := slices.BinarySearchFunc(l.flows, number, func(f *flow, n uint16) int { return int(f.number) - int(n) })
	if !found {
		f := &flow{link: l, to: l.from, space: l.ep.spaceFor(number), number: number, credit: credit.NewSender(l.granted)}
		f.account.Init(&l.ep.budget, f)
		l.flows = slices.Insert(l.flows, i, f)
	}
	l.recent = l.flows[i]
	return l.recent
}

// establish gives the link its admitted connection.
func (l *link) establish(c *Conn, v handshake.Version, t handshake.Terms) {
	ep, traits := l.ep, c.host.traits
	l.finishSetup(c, t)
	l.conn, l.up, l.version, l.peer.lost = c, true, v, nil
	l.via = carrier{Link: c.wire, pullsNeedSender: traits.PullsNeedSender}
	l.via.holder, _ = c.wire.(Holder)
	l.via.framer, _ = c.wire.(Framer)
	l.via.offerer, _ = c.wire.(Offerer)
	l.via.mover, _ = c.wire.(Mover)
	l.via.tracker, _ = c.wire.(Tracker)
	l.granted = credit.Amounts{credit.Bytes: int(t.Window), credit.Slots: int(t.Depth)}
	l.eagerLimit = min(ep.cfg.EagerLimit, credit.LargestEager(int(t.Window)))
	l.via.raisedLimit, l.via.awaitedLimit = l.eagerLimit, l.eagerLimit
	if ep.defaultEager {
		l.via.raisedLimit = max(l.eagerLimit, traits.EagerLimit)
		l.via.awaitedLimit = max(l.via.raisedLimit, traits.AwaitedLimit)
	}
	l.out.batch, l.out.burst, l.out.joinLimit = traits.Batch, sendbuf.NewBurst(traits.Coalesce, l.loop.Now), cacheLine
	if traits.Coalesce {
		l.out.joinLimit = maxInject
	}
	l.unblock()

	l.peer.connection.linkUp(l)
	ep.stats.Links++
	l.peer.traffic.LinksMade++
	c.host.Log.Debug("link up", "peer", l.from, "link", c.wire)
	for _, f := range l.flows {
		f.credit = credit.NewSender(l.granted)
	}
	for _, f := range l.flows {
		f.pump()
	}
}

// describe names the link in errors and logs.
func (l *link) describe() string {
	if l.via.label == "" {
		if l.up && l.err == nil {
			l.via.label = l.conn.host.name + " " + l.via.String()
		} else if e, _ := l.ep.av.table.Lookup(l.from); !e.Name.IsZero() {
			return e.Name.String()
		}
	}
	return l.via.label
}

// outboundEnded counts the end of a send, an inject or a remote access.
func (l *link) outboundEnded(seq uint64, err error) {
	ep := l.ep
	l.pending--
	ep.pending--
	if ep.closing {
		l.loop.Increment(&ep.closure.changes)
	}
	for _, f := range ep.flushes {
		f.ended(l, seq, err)
	}
}

func (l *link) violate(what string) { l.fail(lost(fmt.Errorf("%w: %s", fabric.ErrProtocol, what))) }

// fail breaks the link. Its operations end before the lock is released.
func (l *link) fail(err error) {
	if l.err != nil {
		return
	}
	if l.up {
		l.describe()
	}
	l.err, l.eagerLimit, l.out.ready, l.out.shortcutLimit = err, -1, false, -1
	l.loop.Later(l.teardown)
}

// end is fail by this side's choice: what has been sent still arrives.
func (l *link) end(err error) {
	if l.err == nil {
		if l.via.holder != nil { // its Shutdown sees to the rest
			l.via.holder = nil
			l.endSent()
		}
		if !l.ep.closing { // Close has said it already
			l.sayGoodbye()
		}
		l.Flush()
		l.via.graceful = l.up
		l.fail(err)
	}
}

// teardown costs as much as the link had, however many other links there are.
func (l *link) teardown() {
	ep, p := l.ep, l.peer
	l.cancelSetup()
	ep.stopBarriers(l.err, func(b *barrier) bool { return slices.Contains(b.links, l) })
	if l.up {
		ep.stats.Links--
		ep.trafficOf(l.from).LinksLost++
	}
	ep.log.Info("link down", "peer", p.handle, "link", l.describe(), "error", l.err)

	l.endDelivery()
	if l.up && !l.via.graceful && l.fellShort(l.conn.wire, l.err) {
		l.tellLoss(append(l.operations(), ep.receivesFrom(l.from)...), l.endAll)
	} else {
		l.endAll()
	}
	l.retryPendingConn()
	ep.reclaim(p)
}

// endAll closes the connection, and ends all that needs the link.
func (l *link) endAll() {
	ep, p := l.ep, l.peer
	ops := l.closeConn(l.operations())
	l.failInjects()
	for _, o := range ops {
		o.abort()
	}
	l.loop.Buffers.Put(l.in.pooled)
	l.in = input{Decoder: l.in.Decoder, announced: l.in.announced}
	l.out.Buffer, l.out.injects, l.out.counted, l.conn, l.via = sendbuf.Buffer{}, nil, 0, nil, carrier{label: l.via.label, graceful: l.via.graceful}

	for _, f := range l.flows {
		f.to = fabric.AnyPeer
		f.account.Abandon()
		f.hideLater()
	}
	l.dropAnnouncements()
	for _, f := range l.flows {
		f.matchHidden()
	}
	for _, o := range ep.receivesFrom(l.from) {
		o.useLink(l)
		o.withdraw(l.err)
	}
	p.link, p.lost = nil, l.err
	l.reportLoss()
	p.connection.linkGone(l)
}

// operations returns all that the link has, in the order of posting.
func (l *link) operations() (ops []*operation) {
	lists := []*container.List[operation]{&l.out.leaving, &l.out.bulk, &l.delivery.confirming, &l.active, &l.accesses.queue, &l.armed}
	for _, f := range l.flows {
		lists = append(lists, &f.queue, &f.fenced, &f.parked)
	}
	for _, list := range lists {
		ops = slices.AppendSeq(ops, list.All())
	}
	slices.SortStableFunc(ops, byAge)
	return ops
}

// closeConn closes or drains the connection, and returns the operations that can
// end now. A device may use the buffers of the others for as long as it drains.
func (l *link) closeConn(ops []*operation) []*operation {
	switch c := l.conn; {
	case c == nil:
	case !l.via.graceful:
		c.close()
	default:
		ops = slices.DeleteFunc(ops, func(o *operation) bool {
			direct := o.state == opMoving || o.offered()
			if direct {
				c.orphans = append(c.orphans, o)
			}
			if direct && o.flow != nil {
				l.peer.orphans++
			}
			return direct
		})
		c.carried = l
		c.drain()
	}
	return ops
}

func (l *link) reportLoss() {
	if l.ep.closing {
		return
	}
	for ch := range l.ep.channels() {
		if ch.reportLoss {
			err := &fabric.OpError{Op: "link", Peer: l.from, Addr: l.describe(), Err: l.err}
			ch.raise(ch.sendCQ, fabric.Completion{Op: fabric.OpPeerLost, Peer: l.from, Len: l.delivery.short, Err: err})
		}
	}
}
