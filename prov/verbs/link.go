//go:build verbs && cgo

package verbs

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/engine"
)

// quiesceLimit is the wait for a device that does not say when a halted queue
// pair has taken its last receive.
const quiesceLimit = 200 * time.Millisecond

// A link is a connection to one peer. Its stream runs over one queue pair, which
// allows no remote access. That goes over a lane in each direction.
type link struct {
	port   *port
	conn   *engine.Conn // nil while half open
	serial uint32
	lease  *cqpool.Lease[*queue]
	timer  *engine.Timer // for the dial, and later the burial

	id, knocker   ibv.ID
	local, remote netip.AddrPort
	path          *ibv.Path // nil until qp is connected
	qp            *ibv.QP
	rebuffs       int

	dialed, halfOpen bool
	announced        bool  // the engine knows it as up
	established      bool  // it can send
	admitted         bool  // remote access is allowed
	err              error // why it must go down
	ended            bool  // it is down or closed: no upcall follows
	closed           bool
	quiesced         bool // qp will take no more receive buffers
	boards           bool // the peer knows of them
	marked           bool // it is in port.dirty
	heard            bool // since the last tick
	silence          int  // in ticks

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
	lease, err := p.pool.Get(p.request(p.sizes.sends + p.sizes.accesses))
	if err != nil {
		return nil, explainShortage(err)
	}
	p.serial = p.serial%maxSerial + 1
	l := &link{port: p, serial: p.serial, lease: lease, quiesced: true}
	if err := l.createQP(); err != nil {
		p.note(p.pool.Put(lease))
		return nil, err
	}
	l.timer = p.host.NewTimer(l.onTimer)
	l.stream.ring = newRing[send](p.sizes.sends)
	l.lane.link = l
	if len(p.links) == 0 {
		p.ticker.Reset(p.tickPeriod())
	}
	p.links[l] = struct{}{}
	return l, nil
}

func (l *link) createQP() error {
	p := l.port
	qp, err := p.memory.ctx.CreateQP(ibv.QPConfig{
		Sends: l.lease.CQ().cq, Receives: p.lease.CQ().cq, SRQ: p.srq, Depth: p.sizes.sends, Inline: maxInline,
	})
	if err != nil {
		return explainShortage(err)
	}
	l.qp, p.byQP[qp.Number] = qp, l
	return nil
}

func (l *link) connect(path *ibv.Path, pairing ibv.Pairing, theirs wire.Hello) error {
	// A send of one packet can never leave a shared receive buffer half used.
	l.stream.chunk = min(l.port.sizes.chunk, int(theirs.Buffer), path.MTU)
	l.path, l.quiesced, l.boards = path, false, theirs.Boards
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
	l.admitted = true
	l.lane.ring = newRing[slot](l.port.sizes.accesses)
	if l.boards {
		if err := l.board.open(l.port.memory); err != nil {
			l.port.cannotRegister(err) // The peer then makes no offers.
		}
	}
	if err := l.serve(); err != nil {
		return err
	}
	return l.lane.open()
}

func (l *link) onTimer() {
	if l.closed {
		l.quiesced = true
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
func (l *link) failWith(what string, status ibv.Status) {
	if status == ibv.NoAnswer {
		l.fail(l.silenceError())
	} else if l.err == nil {
		l.fail(fmt.Errorf("%s failed: %v%s", what, status, l.port.portTrouble()))
	}
}

// settle does what had to wait until no batch of completions was in hand.
func (l *link) settle() {
	switch {
	case l.closed:
		if l.quiesced && l.qp != nil {
			l.drain()
			l.bury()
		}
	case l.ended:
	case l.err != nil:
		l.drain()
		l.ended = true
		if l.conn == nil {
			l.Close()
		} else {
			l.conn.Down(l.err)
		}
	case l.established:
		l.lane.advance()
		if l.stream.blocked && l.stream.ring.room() > 0 {
			l.stream.blocked = false
			l.conn.Writable()
		}
	}
}

// drain handles every completion that the device has made for l so far.
func (l *link) drain() {
	l.port.reap(l.port.lease.CQ(), true)
	if q := l.lease.CQ(); q != l.port.lease.CQ() {
		l.port.reap(q, true)
	}
}

func (l *link) Close() {
	if l.closed {
		return
	}
	p := l.port
	l.closed, l.ended = true, true
	l.leaveHalfOpen()
	p.dropID(&l.id)
	p.dropID(&l.knocker)
	// The queue pairs go first: until then the device may touch the buffers.
	p.note(l.target.qp.Destroy())
	l.lane.close()
	l.offers.close(p.memory)
	p.note(l.board.close(p.memory))
	// Destroying qp now would lose the shared buffers whose completions are unread.
	if l.quiesced || l.qp.Halt() != nil {
		l.quiesced = true
		l.timer.Stop()
		p.alert(l)
	} else {
		l.timer.Reset(quiesceLimit)
	}
}

// bury frees what a closed link has kept.
func (l *link) bury() {
	p := l.port
	l.timer.Stop()
	delete(p.byQP, l.qp.Number)
	p.note(l.qp.Destroy())
	l.qp = nil
	l.retire(l.stream.ring.len())
	p.note(p.pool.Put(l.lease))
	delete(p.links, l)
}

func (l *link) String() string {
	device := l.port.adapter.Name
	if l.path == nil {
		return fmt.Sprintf("%s, %v to %v", device, l.local.Addr(), l.remote)
	}
	kind, _ := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/gid_attrs/types/%d", device, l.path.Port, l.path.GIDIndex))
	about := strings.TrimSuffix(fmt.Sprintf("index %d, %s", l.path.GIDIndex, strings.TrimSpace(string(kind))), ", ")
	return fmt.Sprintf("%s port %d, GID %v (%s), MTU %d, %v to %v", device, l.path.Port, l.path.GID, about, l.path.MTU, l.local, l.remote)
}
