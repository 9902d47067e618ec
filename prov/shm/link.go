package shm

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/short"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

const prefetchSize = 8 << 10

type link struct {
	in, out ring // set once both sides have the segment
	conn    *engine.Conn
	port    *port

	needy   bool // serve has work other than input
	armed   bool
	blocked bool
	dead    bool
	written int // bytes since it was last served
	idle    int
	fault   error // found outside a poll

	inHot, inLinks, inAwake place

	fd       int
	pid      int // of the peer, or 0 if it is hidden from this process
	dialed   bool
	mem      []byte
	geometry geometry
	offered  int // the dialer's segment, until it is admitted; or -1

	puller
	offers   offerTable
	barriers []*barrier
	boards   []board
}

func (l *link) String() string {
	if l.mem == nil {
		return fmt.Sprintf("process %d", l.pid)
	}
	return fmt.Sprintf("process %d, %d KiB shared", l.pid, len(l.mem)>>10)
}

func (l *link) SendFrame(a, b, c, d uint64, payload []byte) bool {
	r := &l.out
	if len(payload) > inlineSize-packedHeader || d>>32 != 0 || !r.slotFree() && !l.findSlot() {
		return false
	}
	s := r.slot()
	short.Copy(s.inline[packedHeader:], payload)
	le.PutUint64(s.inline[:], uint64(uint32(a))|d<<32)
	le.PutUint64(s.inline[8:], b)
	le.PutUint64(s.inline[16:], c)
	r.publish(s, packed|len(payload), 0)
	r.warmLaterSlot()
	if claim(r.readerAsleep) {
		l.ring()
	}
	return true
}

// findSlot reports whether the reader has freed a slot. Send finds any damage again.
func (l *link) findSlot() bool {
	if l.out.slots == nil {
		return false
	}
	room, _ := l.out.refresh()
	return room
}

// receivePacked hands over a frame from nextPacked.
func (l *link) receivePacked(s *slot, size int) {
	halves := le.Uint64(s.inline[:])
	l.conn.ReceiveFrame(halves, le.Uint64(s.inline[8:]), le.Uint64(s.inline[16:]), halves>>32, s.inline[packedHeader:][:size])
}

func (l *link) Send(pieces [][]byte) int {
	r := &l.out
	if r.slots == nil {
		return l.sendBytes(pieces)
	}
	src, total := source{pieces[0], pieces[1:]}, 0
	for len(src.first) > 0 {
		n, err := r.write(&src)
		if n == 0 {
			l.blocked = true
			l.need()
			if err != nil {
				l.fault = err
			}
			break
		}
		if total += n; claim(r.readerAsleep) {
			l.ring()
		}
	}
	if total > inlineSize {
		if total <= pageSize && l.written > 0 {
			// A burst's next piece is being gathered meanwhile.
			r.warmSlot()
			r.askFor(total)
		}
		l.written += total
		l.need()
	}
	return total
}

// serve does all that a link has to do, and reports whether there was anything.
func (l *link) serve() (busy bool) {
	busy = l.receive()
	if !l.needy || l.dead {
		return busy
	}
	if l.armed {
		l.disarm()
		l.out.writerAsleep.Store(0)
	}
	if l.blocked && l.fault == nil {
		var room bool
		if room, l.fault = l.out.refresh(); room {
			l.blocked, busy = false, true
			l.conn.Writable()
		}
	}
	// The next traffic is likely to be like the last. A stream gains nothing by it.
	if l.written > 0 && l.written <= 2*chunkSize && !busy && !l.blocked {
		l.out.warm(l.written)
	}
	l.written = 0
	if len(l.pulls) > 0 {
		l.pull()
		busy = true
	}
	if l.needy = l.blocked || len(l.pulls) > 0; l.fault != nil {
		l.down(l.fault)
		busy = true
	}
	return busy
}

// receive takes at most one lap of the ring, so that other links get a turn.
func (l *link) receive() (busy bool) {
	r := &l.in
	for slots, bytes := len(r.slots), 2*len(r.data); slots > 0 && bytes > 0 && !r.quiet(); slots-- {
		if s, size := r.nextPacked(); s != nil {
			l.receivePacked(s, size)
		} else if inline, data, err := r.next(); err != nil {
			l.down(err)
			return true
		} else {
			l.receiveBytes(inline, data)
			bytes -= len(data)
		}
		busy = true
		if r.releaseDue() && r.release() {
			l.ring()
		}
	}
	return busy
}

func (l *link) receiveBytes(inline, data []byte) {
	if len(inline) > 0 {
		l.conn.Receive(inline)
	}
	if len(data) > 0 {
		// Frames are parsed one by one, so ask for all their lines at once.
		prefetch(data[:min(len(data), prefetchSize)])
		l.in.prefetchNext()
		l.conn.Receive(data)
		l.chooser.arrived(byRing, len(inline)+len(data), l.port.now)
	}
}

// useRings moves the stream from the socket to the segment.
func (l *link) useRings() {
	own := 1
	if l.dialed {
		own = 0
	}
	l.out, l.in = l.geometry.ring(l.mem, own), l.geometry.ring(l.mem, 1-own)
	l.offers = offerTable{own: offersIn(l.mem, own), theirs: offersIn(l.mem, 1-own)}
	l.port.links.add(l, &l.inLinks)
	l.port.awake.add(l, &l.inAwake)
	l.heat()
}

func (l *link) down(err error) {
	if !l.dead {
		l.stop()
		l.conn.Down(err)
	}
}

func (l *link) stop() {
	if l.dead {
		return
	}
	p := l.port
	l.dead = true
	p.host.Unwatch(l.fd)
	p.hot.remove(&l.inHot)
	p.links.remove(&l.inLinks)
	p.awake.remove(&l.inAwake)
}

// Shutdown has nothing to wait for: the peer's own mapping keeps the ring.
func (l *link) Shutdown() bool { return true }

// Outstanding implements [engine.Tracker]. What is in the ring is on the peer's host.
func (l *link) Outstanding() int {
	if !l.dead || l.out.slots == nil {
		return 0
	}
	return l.out.unread()
}

func (l *link) Close() {
	l.stop()
	// This voids the offers, also while a child that is being started shares the socket.
	_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
	sys.Close(l.fd)
	sys.Close(l.offered)
	l.port.mapped -= len(l.mem)
	unmap(l.mem)
	for _, b := range l.boards {
		unmap(b.mem)
	}
	l.in, l.out, l.mem, l.boards, l.pulls, l.offers = ring{}, ring{}, nil, nil, nil, offerTable{}
}
