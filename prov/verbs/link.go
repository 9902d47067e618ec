//go:build verbs && cgo

package verbs

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/engine"
)

// A link is a connection to one peer. Its stream runs over one queue pair, on which
// an access that is refused would end it. So those go over a lane in each direction.
type link struct {
	port      *port
	conn      *engine.Conn // nil while half open
	serial    uint32
	lease     *cqpool.Lease[*queue]
	laneLease *cqpool.Lease[*queue] // nil until it has a lane or a target
	timer     *engine.Timer         // for the dial, and later the flush
	peer      wire.Hello

	id, knocker   ibv.ID
	local, remote netip.AddrPort
	path          *ibv.Path // nil until qp is connected, and on iWARP
	qp            *ibv.QP
	rebuffs       int
	requested     bool // the dial has found its route, and waits for an answer

	dialed, halfOpen bool
	announced        bool  // the engine knows it as up
	established      bool  // it can send
	admitted         bool  // remote access is allowed
	err              error // why it must go down
	ended            bool  // it is down or closed: no upcall follows
	closed           bool
	leaving          bool // it is closed, and waits for its farewell to arrive
	garbled          bool // a send was malformed, so those after it mean nothing
	marked           bool // it is in port.dirty
	heard            bool // since the last tick
	silence          int  // in ticks

	inbox  inbox
	stream stream
	lane   lane
	target target
	offers offers
	board  board
}

func (p *port) newLink() (*link, error) {
	if p.broken != nil {
		return nil, p.broken
	}
	entries := p.sizes.messageEntries()
	if p.cfg.OwnCQ {
		entries += p.sizes.laneEntries()
	}
	lease, err := p.pool.Get(p.request(entries))
	if err != nil {
		return nil, err
	}
	p.serial = p.serial%maxSerial + 1
	l := &link{port: p, serial: p.serial, lease: lease}
	if l.qp, err = l.createQP(lease, p.sizes.messageQP()); err != nil {
		p.note(p.pool.Put(lease))
		return nil, err
	}
	l.timer = p.host.NewTimer(l.onTimer)
	l.stream.ring, l.inbox.ring = card.NewRing[send](p.sizes.sends), card.NewRing[*card.Chunk](p.sizes.credits)
	l.lane.link = l
	if len(p.links) == 0 {
		p.ticker.Reset(p.tickPeriod())
	}
	p.links[l] = struct{}{}
	return l, nil
}

func (l *link) createQP(lease *cqpool.Lease[*queue], cfg ibv.QPConfig) (*ibv.QP, error) {
	cfg.CQ = lease.CQ().cq
	qp, err := withRoom(func() (*ibv.QP, error) { return l.port.memory.ctx.CreateQP(cfg) })
	if err == nil {
		l.port.byQP[qp.Number] = l
	}
	return qp, err
}

func (l *link) destroyQP(qp **ibv.QP) {
	if *qp != nil {
		delete(l.port.byQP, (*qp).Number)
		l.port.note((*qp).Destroy())
		*qp = nil
	}
}

// greet takes the peer's hello.
func (l *link) greet(theirs wire.Hello) {
	l.peer, l.stream.large = theirs, min(l.port.sizes.chunk, int(theirs.Buffer))
	l.stream.credits = credits{count: wire.FirstCredits}
	l.stream.mayProbe = l.port.adapter.IWARP // whose queue pairs allow reads from the start
}

// connect is for InfiniBand and RoCE. On iWARP the kernel does it.
func (l *link) connect(path *ibv.Path, pairing ibv.Pairing) error {
	path.SetClass(l.port.cfg.TrafficClass, l.port.cfg.ServiceLevel)
	l.path, pairing.ReadsIn, pairing.ReadsOut = path, 1, 1
	return l.pair(l.qp, pairing)
}

func (l *link) pair(qp *ibv.QP, pairing ibv.Pairing) error {
	// The device's eight tries take more than half of Patience. The last, seven
	// eighths of the way, must come after an outage of the whole peer timeout.
	pairing.Patience = l.port.host.Domain.PeerTimeout / 7 * 16
	return qp.Connect(l.path, pairing)
}

func (l *link) establish() {
	if l.established {
		return
	}
	l.established, l.heard = true, true
	l.timer.Stop()
	l.port.mark(l)
	l.announce()
}

func (l *link) announce() {
	if l.announced {
		return
	}
	l.announced = true
	if l.dialed {
		l.conn.Up()
		return
	}
	l.leaveHalfOpen()
	l.conn = l.port.host.Accept(l)
}

func (l *link) leaveHalfOpen() {
	if l.halfOpen {
		l.halfOpen = false
		l.port.halfOpen--
	}
}

// Admit implements [engine.Admitter].
func (l *link) Admit() error {
	p := l.port
	l.admitted = true
	if !p.adapter.IWARP {
		if err := l.qp.Allow(ibv.RemoteRead); err != nil {
			return err
		}
		l.stream.flags |= wire.Open
	}
	// The first links need not ask for large buffers. Half are kept for those that do.
	l.wantLarge(2*p.incoming.Room() > p.incoming.Limit)
	if err := l.refill(); err != nil {
		return err
	}
	if p.cfg.Preconnect && !p.adapter.IWARP {
		l.lane.want()
	}
	l.serve()
	return nil
}

func (l *link) onTimer() {
	if l.leaving {
		l.free()
	} else if l.stream.probe.halted {
		l.port.Poll(true) // It may be this process that is late, and not the device.
		l.stream.probe.flushed = true
		l.port.mark(l)
	} else if l.err == nil {
		if err := l.dialAgain(); err != nil {
			l.fail(err)
		}
	}
	l.port.Poll(true)
}

// fail has the link go down at the end of a poll.
func (l *link) fail(err error) {
	if l.err == nil && !l.ended {
		l.err = err
		l.port.alert(l)
	}
}

// failWith is fail for a completion.
func (l *link) failWith(what string, c *ibv.Completion) {
	switch {
	case l.err != nil:
	case c.Status() == ibv.NoAnswer:
		l.fail(l.silenceError())
	case c.Status() == ibv.Flushed && l.port.adapter.IWARP: // It comes before the connection manager's event.
		l.fail(errHungUp)
	default:
		l.fail(fmt.Errorf("%s failed: %s%s", what, c.Failure(), l.port.portTrouble()))
	}
}

var errHungUp = fmt.Errorf("%w: it closed the link, or its process ended", syscall.ECONNRESET)

// settle does what had to wait until no batch of completions was in hand.
func (l *link) settle() {
	switch {
	case l.closed:
		if l.lease != nil && l.qp == nil {
			l.drain()
			l.bury()
		}
	case l.ended:
	case l.err != nil:
		if l.drain(); l.awaitsFlush() {
			return
		}
		l.ended = true
		if l.conn == nil {
			l.Close()
		} else {
			l.conn.Down(l.err)
		}
	case l.established:
		if l.inbox.refillDue() || l.inbox.wants && l.inbox.large == 0 {
			if err := l.refill(); err != nil {
				l.fail(err)
			}
		}
		if l.target.question != nil && l.admitted {
			l.drain()
			l.serve()
		}
		l.lane.advance()
		l.advanceStream()
	}
}

// drain handles every completion that the device has made for l so far.
func (l *link) drain() {
	l.port.reap(l.lease.CQ(), true)
	if l.laneLease != nil && l.laneLease.CQ() != l.lease.CQ() {
		l.port.reap(l.laneLease.CQ(), true)
	}
}

func (l *link) Close() {
	if l.closed {
		return
	}
	l.closed, l.ended = true, true
	l.timer.Stop()
	l.leaveHalfOpen()
	switch {
	case l.requested && l.port.adapter.IWARP: // The kernel would make the caller wait for the request's end.
	case l.sayFarewell():
		l.closeLanes()
	default:
		l.free()
	}
}

// free may be called again.
func (l *link) free() {
	p := l.port
	if l.leaving {
		l.leaving = false
		p.leaving--
		l.timer.Stop()
	}
	p.dropID(&l.id)
	p.dropID(&l.knocker)
	// The queue pairs go first: until then the device may touch the buffers.
	l.destroyQP(&l.qp)
	l.closeLanes()
	l.closeInbox()
	for l.stream.ring.Len() > 0 {
		l.popSend()
	}
	p.alert(l)
}

// closeLanes ends all use of the callers' buffers.
func (l *link) closeLanes() {
	l.closeTarget()
	l.lane.close()
	l.closeOffers()
	l.port.note(l.board.close())
}

// bury frees a closed link's room in the CQs, which its last completions have had till now.
func (l *link) bury() {
	p := l.port
	if l.laneLease != nil {
		if p.lanes--; l.laneLease != l.lease {
			p.note(p.pool.Put(l.laneLease))
		}
	}
	p.note(p.pool.Put(l.lease))
	l.lease, l.laneLease = nil, nil
	delete(p.links, l)
}

func (l *link) String() string {
	device := l.port.adapter.Name
	if l.path == nil {
		return fmt.Sprintf("%s, %v to %v", device, l.local.Addr(), l.remote)
	}
	kind, _ := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/gid_attrs/types/%d", device, l.path.Port, l.path.GIDIndex))
	about := strings.TrimSuffix(fmt.Sprintf("index %d, %s", l.path.GIDIndex, strings.TrimSpace(string(kind))), ", ")
	class, level := l.path.Class()
	return fmt.Sprintf("%s port %d, GID %v (%s), MTU %d, traffic class %d, service level %d, %v to %v",
		device, l.path.Port, l.path.GID, about, l.path.MTU, class, level, l.local, l.remote)
}
