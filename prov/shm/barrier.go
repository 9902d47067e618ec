package shm

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

// A barrier is one counter of arrivals, on a board that the leader shares with
// all members: entering is one atomic add, and no message moves. Only the leader
// has a link to everyone, so it wakes those who sleep.

const (
	maxMembers = 1 << 16
	maxBoards  = 4096 // that one link keeps for barriers which are not open yet
)

// Why a board is broken.
const (
	memberLeft = 1 + iota
	memberHasNoBoard
)

var (
	errBarrierBroken = fmt.Errorf("%w: a member has left the barrier", fabric.ErrPeerLost)
	errNoBoard       = fmt.Errorf("%w: a member had no descriptor or mapping to spare for the barrier's memory (%w); raise ulimit -n",
		fabric.ErrNotSupported, syscall.EMFILE)
)

type barrierID struct {
	channel, id, members uint64
}

type board struct {
	barrierID
	mem  []byte
	lost bool // it has come without its memory
}

func boardSize(members int) int {
	return (marksAt(members) + apart*members + pageSize - 1) &^ (pageSize - 1)
}

func marksAt(members int) int { return (3*apart + 8*members - 1) &^ (apart - 1) }

func (b board) arrivals() *atomic.Uint64       { return word(b.mem, 0) }
func (b board) broken() *atomic.Uint64         { return word(b.mem, apart) }
func (b board) asleep(rank int) *atomic.Uint64 { return word(b.mem, 2*apart+8*rank) }

// mark holds the goal of the last round that a member has entered. Others read it only to report
// a hang, so its line stays with the member.
func (b board) mark(rank int) *atomic.Uint64 { return word(b.mem, marksAt(int(b.members))+apart*rank) }

type barrier struct {
	board   // whose memory is nil until it has come
	port    *port
	links   []*link
	rank    int
	done    func(error)
	goal    uint64 // the arrivals that end this round
	entered uint64 // the goal of the last round that this member is counted in
	inPort  place
	armed   bool
	closed  bool
}

func (p *port) OpenBarrier(spec engine.BarrierSpec) (engine.PortBarrier, error) {
	if spec.Size > maxMembers {
		return nil, fmt.Errorf("%d members; the limit is %d", spec.Size, maxMembers)
	}
	b := &barrier{port: p, rank: spec.Rank, done: spec.Done}
	b.barrierID = barrierID{uint64(spec.Channel), spec.ID, uint64(spec.Size)}
	for _, l := range spec.Links {
		own, ok := l.(*link)
		if !ok {
			return nil, errors.New("a member is not reached by shared memory")
		}
		b.links = append(b.links, own)
	}
	open := b.lead
	if b.rank > 0 {
		open = b.follow
	}
	if err := open(); err != nil {
		return nil, err
	}
	return b, nil
}

// lead makes the board, and sends it to the members. After a failure the rest are
// told that none will come.
func (b *barrier) lead() error {
	mem, fd, err := createSegment(boardSize(int(b.members)))
	defer sys.Close(fd)
	b.mem = mem
	announcement := packet{packetBoard, b.channel, b.id, b.members}
	for _, l := range b.links {
		if err == nil {
			err = l.sendPacket(announcement, fd)
		}
		if err != nil {
			_ = l.sendPacket(announcement, -1) // it only spares the member a record
		}
		l.barriers = append(l.barriers, b)
	}
	if err != nil {
		b.Close()
	}
	return err
}

// follow takes the board if the leader has sent it, and otherwise awaits it. News of the
// barrier comes through the ring, and may be ahead of the socket. So it looks there
// too: a member that has heard from the leader then knows whether it has the board.
func (b *barrier) follow() error {
	leader := b.links[0]
	leader.catchUp()
	switch {
	case !leader.handOutBoard(b):
		if len(leader.barriers) >= maxBoards {
			return errors.New("too many barriers wait for their leader")
		}
		leader.barriers = append(leader.barriers, b)
	case b.lost:
		return errNoBoard
	}
	return nil
}

// boardArrives is given no descriptor if the leader had none, or this process had no room for it.
func (l *link) boardArrives(p packet, fd int) error {
	if p.c > maxMembers {
		return errBadPacket
	}
	arrived := board{barrierID: barrierID{p.a, p.b, p.c}}
	if fd >= 0 {
		var err error
		if arrived.mem, err = mapSegment(fd, boardSize(int(p.c))); err != nil && !errors.Is(err, syscall.ENOMEM) {
			return fmt.Errorf("a barrier: %w", err)
		}
	}
	arrived.lost = arrived.mem == nil
	if len(l.boards) == maxBoards {
		unmap(l.boards[0].mem)
		l.boards = slices.Delete(l.boards, 0, 1)
	}
	l.boards = append(l.boards, arrived)

	i := slices.IndexFunc(l.barriers, func(b *barrier) bool { return b.rank > 0 && b.barrierID == arrived.barrierID })
	if i < 0 {
		return nil
	}
	b := l.barriers[i]
	l.barriers = slices.Delete(l.barriers, i, i+1)
	l.handOutBoard(b)
	switch {
	case b.lost:
		l.port.host.Wake()                                         // for a round that has begun
		_ = l.sendPacket(packet{packetNoBoard, p.a, p.b, p.c}, -1) // a leader that has gone needs no word
	case b.closed:
		b.Close()
	default:
		b.arrive()
	}
	return nil
}

// handOutBoard gives b its board, if that has come.
func (l *link) handOutBoard(b *barrier) bool {
	i := slices.IndexFunc(l.boards, func(other board) bool { return other.barrierID == b.barrierID })
	if i >= 0 {
		b.board = l.boards[i]
		l.boards = slices.Delete(l.boards, i, i+1)
	}
	return i >= 0
}

// boardRefused breaks a board that this side leads, for a member that cannot.
func (l *link) boardRefused(id barrierID) {
	for _, b := range l.barriers {
		if b.rank == 0 && b.barrierID == id {
			b.breakBoard(memberHasNoBoard)
			l.port.host.Wake()
		}
	}
}

func (b *barrier) breakBoard(why uint64) {
	b.broken().CompareAndSwap(0, why)
	b.wakeOthers()
}

func (b *barrier) Enter() {
	b.goal += b.members
	b.port.barriers.add(b, &b.inPort)
	b.arrive()
}

func (b *barrier) arrive() {
	// On a broken board a second arrival could stand in for the member who left.
	if b.mem != nil && b.entered != b.goal && b.broken().Load() == 0 {
		if b.entered = b.goal; b.arrivals().Add(1) == b.goal {
			b.wakeOthers()
		}
		b.mark(b.rank).Store(b.goal) // after the arrival, which the others wait for
	}
}

// Absent implements [engine.CountingBarrier]. Until the board comes, only its leader is awaited.
func (b *barrier) Absent() (ranks []int) {
	if b.mem == nil {
		return []int{0}
	}
	for rank := range int(b.members) {
		if b.mark(rank).Load() < b.goal {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// wakeOthers wakes the leader or, on the leader, everyone.
func (b *barrier) wakeOthers() {
	for i, l := range b.links {
		if b.rank == 0 {
			i++
		}
		if claim(b.asleep(i)) {
			l.ring()
		}
	}
}

func (b *barrier) Passed() bool { return b.mem != nil && b.arrivals().Load() >= b.goal }

func (b *barrier) over() bool { return b.Passed() || b.lost || b.mem != nil && b.broken().Load() != 0 }

func (p *port) pollBarriers() (busy bool) {
	for i := len(p.barriers) - 1; i >= 0; i-- {
		b := p.barriers[i].value
		if b.armed {
			b.armed = false
			b.asleep(b.rank).Store(0)
		}
		if !b.over() {
			continue
		}
		p.barriers.remove(&b.inPort)
		busy = true
		if b.rank == 0 {
			b.wakeOthers()
		}
		switch {
		case b.Passed():
			b.done(nil)
		case b.lost || b.broken().Load() == memberHasNoBoard:
			b.done(errNoBoard)
		default:
			b.done(errBarrierBroken)
		}
	}
	return busy
}

func (p *port) armBarriers() bool {
	for _, m := range p.barriers {
		b := m.value
		if b.lost {
			return false
		}
		if b.mem != nil {
			b.armed = true
			if announce(b.asleep(b.rank), 1); b.over() {
				return false
			}
		}
	}
	return true
}

// Close breaks the board for the others. One that has not come is broken when it does.
func (b *barrier) Close() {
	b.closed = true
	b.port.barriers.remove(&b.inPort)
	if b.rank == 0 {
		for _, l := range b.links {
			l.barriers = slices.DeleteFunc(l.barriers, func(other *barrier) bool { return other == b })
		}
	}
	if b.mem != nil {
		b.breakBoard(memberLeft)
		unmap(b.mem)
		b.mem = nil
	}
}
