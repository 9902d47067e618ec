package engine

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// A link is one life of the conversation with a peer. It begins at first use,
// gets its connection when one is admitted, and is final once it has failed.
type link struct {
	w      *worker
	ep     *endpoint
	peer   *peer
	from   fabric.Peer // its handle
	wire   Link
	framer Framer
	err    error // why it is down

	// The last lane that was used, its tagged matcher, and how its plain eager frames start.
	recent    *lane
	matcher   *matcher
	eagerWord uint32

	up       bool // admitted
	ready    bool // up, and the transport may take more
	dirty    bool // in worker.dirty
	held     bool // in worker.held
	coalesce bool

	eagerLimit  int // -1 until it is up
	tinyLimit   int // the same, but for one of the least cost
	copyLimit   int // a lone payload up to this size is joined to its header
	gatherLimit int
	repayAt     int // credit that is owed in a frame of its own
	batch       int
	window      int // the peer's grants, for each lane
	depth       int

	out       outbox
	in        inbox
	arrivals  uint64 // counts calls of receive
	sentEpoch uint64 // of the last send that a post made
	sentAt    time.Duration
	injects   []inject // of the present burst
	burstSeq  uint64   // their place in the order of posting
	replies   int
	replyMark uint64

	// Each op of the link is in one of these, or in one of a lane's.
	unsent      list[op] // by their marks
	bulk        list[op]
	active      list[op]
	accessQueue list[op]

	lanes    []*lane // by number
	pending  int     // sends and remote accesses of the caller's
	accesses int     // remote accesses that have started
	serving  int     // and the peer's

	offerer Offerer
	mover   Mover

	canceled               int // ops that were cancelled too late
	stall                  *Timer
	stalled                int
	activity, activitySeen uint64 // counts steps of payload

	conn     *Conn // the one that is admitted, or being dialed
	setup    linkSetup
	graceful bool
	label    string
}

func (ep *endpoint) newLink(p *peer) *link {
	l := &link{w: ep.w, ep: ep, peer: p, from: p.handle, eagerLimit: -1, repayAt: (ep.cfg.Window + 1) / 2}
	l.otherLane(0)
	p.link = l
	return l
}

// linkTo returns the peer's link, and starts one if there is none.
func (ep *endpoint) linkTo(p *peer) *link {
	if p.link == nil {
		ep.w.later(ep.newLink(p).dial)
	}
	return p.link
}

// establish gives the link its admitted connection.
func (l *link) establish(c *Conn, t handshake.Terms) {
	ep := l.ep
	l.finishSetup(c, t)
	l.conn, l.wire = c, c.wire
	l.up, l.ready, l.coalesce, l.batch = true, true, c.host.traits.Coalesce, c.host.traits.Batch
	l.window, l.depth = int(t.Window), int(t.Depth)
	l.eagerLimit = min(ep.cfg.EagerLimit, largestEager(l.window))
	l.tinyLimit = min(l.eagerLimit, smallestBuffer)
	if l.copyLimit, l.gatherLimit = 64, memoryGather; l.coalesce {
		l.copyLimit, l.gatherLimit = maxInject, outBufferSize
	}
	l.framer, _ = c.wire.(Framer)
	l.offerer, _ = c.wire.(Offerer)
	l.mover, _ = c.wire.(Mover)
	l.peer.lost = nil
	ep.stats.Links++
	ep.stats.LinksMade++
	c.host.Log.Debug("link up", "peer", l.from, "link", l.wire)
	for _, ln := range l.lanes {
		ln.bytes, ln.slots = l.window, l.depth
	}
	for _, ln := range l.lanes {
		ln.pump()
	}
}

func (l *link) describe() string {
	if l.label == "" {
		if l.up && l.err == nil {
			l.label = l.conn.host.name + " " + l.wire.String()
		} else if e, _ := l.ep.av.table.Lookup(l.from); !e.Name.IsZero() {
			return e.Name.String()
		}
	}
	return l.label
}

func (l *link) violate(what string) { l.fail(lost(violation(what))) }

// fail breaks the link. Its ops end before the lock is released, but not at once,
// since this may be the middle of an upcall.
func (l *link) fail(err error) {
	if l.err == nil {
		if l.up {
			l.describe()
		}
		l.err, l.ready, l.eagerLimit = err, false, -1
		l.w.later(l.teardown)
	}
}

// end is fail by this side's choice: what has been sent still arrives.
func (l *link) end(err error) {
	if l.err == nil {
		l.flush()
		l.graceful = l.up
		l.fail(err)
	}
}

func (l *link) teardown() {
	ep, p := l.ep, l.peer
	l.stall.Stop()
	l.cancelSetup()
	ep.stopBarriers(l.err, func(b *barrier) bool { return slices.Contains(b.links, l) })
	if l.up {
		ep.stats.Links--
		ep.stats.LinksLost++
	}
	ep.log.Info("link down", "peer", p.handle, "link", l.describe(), "error", l.err)

	if l.injects != nil {
		l.settleInjects()
	}
	ops := l.takeOps()
	if c := l.conn; c != nil && !l.graceful {
		c.close()
	} else if c != nil {
		// A device may use these buffers for as long as the connection drains.
		ops = slices.DeleteFunc(ops, func(o *op) bool {
			direct := o.state == opMoving || o.offered()
			if direct {
				c.orphans = append(c.orphans, o)
			}
			return direct
		})
		c.drain()
	}
	l.w.pool.put(l.in.flat)
	l.in, l.out, l.conn, l.wire = inbox{}, outbox{}, nil, nil
	for _, o := range ops {
		ep.finish(o, l.err)
	}
	for _, ln := range l.lanes {
		ln.orphan()
	}
	for _, ln := range l.lanes {
		ln.dropAnnouncements()
	}
	if ep.spillAll(); p.directed > 0 {
		for _, o := range ep.ops.matching(func(o *op) bool { return o.state == opPosted && o.peer == p }) {
			o.link = l
			ep.withdrawRecv(o, l.err)
		}
	}
	p.link, p.lost = nil, l.err
	ep.retryNotices()
	l.reportLoss()
	l.retryPendingConn()
	ep.reclaim(p)
}

// takeOps returns all the link's ops, in the order of posting.
func (l *link) takeOps() []*op {
	lists := []*list[op]{&l.unsent, &l.bulk, &l.active, &l.accessQueue}
	for _, ln := range l.lanes {
		lists = append(lists, &ln.queue, &ln.fenced)
	}
	var ops []*op
	for _, list := range lists {
		for n := list.head; n != nil; n = n.next {
			ops = append(ops, n.owner)
		}
	}
	slices.SortStableFunc(ops, bySeq)
	return ops
}

func (l *link) reportLoss() {
	ep := l.ep
	if ep.closing {
		return
	}
	tell := func(ch *channel) {
		if ch != nil && ch.reportLoss {
			err := &fabric.OpError{Op: "link", Peer: l.from, Addr: l.describe(), Err: l.err}
			*ch.completion() = fabric.Completion{Op: fabric.OpPeerLost, Peer: l.from, Err: err}
		}
	}
	tell(&ep.channel)
	for _, s := range ep.spaces {
		if s != nil {
			tell(s.owner)
		}
	}
}

// sortedKeys keeps the order of a map out of the engine's behaviour.
func sortedKeys[K cmp.Ordered, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }
