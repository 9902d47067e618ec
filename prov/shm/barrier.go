package shm

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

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

var errBarrierBroken = fmt.Errorf("%w: a member has left the barrier", fabric.ErrPeerLost)

type barrierID struct {
	channel, id, members uint64
}

type board struct {
	barrierID
	mem []byte
}

func boardSize(members int) int { return (2*apart + 8*members + pageSize - 1) &^ (pageSize - 1) }

func (b board) arrivals() *atomic.Uint64       { return word(b.mem, 0) }
func (b board) broken() *atomic.Uint64         { return word(b.mem, apart) }
func (b board) asleep(rank int) *atomic.Uint64 { return word(b.mem, 2*apart+8*rank) }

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
	if b.rank > 0 {
		leader := b.links[0]
		if len(leader.barriers) == maxBoards {
			return nil, errors.New("too many barriers wait for their leader")
		}
		leader.barriers = append(leader.barriers, b)
		leader.handOutBoards()
		return b, nil
	}
	mem, fd, err := createSegment(boardSize(spec.Size))
	if err != nil {
		return nil, err
	}
	defer sys.Close(fd)
	for _, l := range b.links {
		if err := l.sendPacket(packet{packetBoard, b.channel, b.id, b.members}, fd); err != nil {
			unmap(mem)
			return nil, err
		}
	}
	b.mem = mem
	return b, nil
}

func (l *link) boardArrives(p packet, fd int) error {
	if p.c > maxMembers {
		return errBadPacket
	}
	if fd < 0 {
		return errors.New("a barrier came without its memory; see ulimit -n")
	}
	mem, err := mapSegment(fd, boardSize(int(p.c)))
	if err != nil {
		return fmt.Errorf("a barrier: %w", err)
	}
	if len(l.boards) == maxBoards {
		unmap(l.boards[0].mem)
		l.boards = slices.Delete(l.boards, 0, 1)
	}
	l.boards = append(l.boards, board{barrierID{p.a, p.b, p.c}, mem})
	l.handOutBoards()
	return nil
}

// handOutBoards pairs the boards that have come with the barriers that await them.
func (l *link) handOutBoards() {
	l.barriers = slices.DeleteFunc(l.barriers, func(b *barrier) bool {
		i := slices.IndexFunc(l.boards, func(other board) bool { return other.barrierID == b.barrierID })
		if i < 0 {
			return false
		}
		b.mem = l.boards[i].mem
		l.boards = slices.Delete(l.boards, i, i+1)
		if b.closed {
			b.Close()
		} else {
			b.arrive()
		}
		return true
	})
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
	}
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

func (b *barrier) over() bool { return b.Passed() || b.mem != nil && b.broken().Load() != 0 }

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
		if b.Passed() {
			b.done(nil)
		} else {
			b.done(errBarrierBroken)
		}
	}
	return busy
}

func (p *port) armBarriers() bool {
	for _, m := range p.barriers {
		b := m.value
		if b.mem != nil {
			b.armed = true
			if b.asleep(b.rank).Store(1); b.over() {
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
	if b.mem != nil {
		b.broken().Store(1)
		b.wakeOthers()
		unmap(b.mem)
		b.mem = nil
	}
}
