//go:build verbs && cgo

package verbs

import (
	"time"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
)

// probeState tracks a link's one probe: a read of the peer's beacon over the queue pair for
// messages. Its end shows that the peer's device is there, and has all that was sent before.
type probeState struct {
	flying bool
	seq    uint32 // of the stream's next request, when it was posted
	given  uint64

	halted  bool // the link has failed, and waits to hear how far its sends came
	flushed bool // it has heard, or never will
}

// flushLimit is the wait for a device to flush a queue pair. A software one does that in a
// kernel thread, which on a busy host can be kept waiting.
const flushLimit = 2 * time.Second

func (l *link) postProbe() error {
	s := &l.stream
	if s.probe.flying {
		return nil
	}
	s.probe.flying, s.probe.seq, s.probe.given = true, s.ring.Tail, s.given
	s.quiet = 0
	return l.readBeacon(ofProbe)
}

func (l *link) readBeacon(q linkQueue) error {
	sink := &l.port.memory.sink
	l.port.pace.Expect()
	return l.qp.Post([]ibv.Request{{
		ID: l.requestID(q, 0), Op: ibv.Read, Flags: ibv.Signaled,
		Local: sink.Addr, LKey: uint32(sink.Key), Len: 1, Remote: l.peer.Beacon, RKey: l.peer.BeaconKey,
	}})
}

// unconfirmed reports whether there are bytes that no coming completion will speak for.
func (l *link) unconfirmed() bool {
	s := &l.stream
	return s.given > s.acked && s.mayProbe && (s.quiet > 0 || l.port.adapter.IWARP)
}

func (l *link) confirm() {
	if l.err == nil && !l.ended && l.unconfirmed() {
		if err := l.postProbe(); err != nil {
			l.fail(err)
		}
	}
}

func (l *link) probed(c *ibv.Completion) {
	s := &l.stream
	s.probe.flying = false
	ahead := int(s.probe.seq - s.ring.Head)
	if s.probe.seq-s.ring.Head > uint32(s.ring.Len()) { // iWARP may end later sends first.
		ahead = 0
	}
	switch {
	case s.probe.flushed:
	case c.Status() != ibv.Success:
		l.flushed(ahead, "a probe", c)
	default:
		l.retire(ahead, true)
		s.acked, l.heard = max(s.acked, s.probe.given), true
		if l.port.mark(l); l.port.adapter.IWARP {
			l.confirm()
		}
	}
}

// flushed takes the first request that has failed. Those ahead of it had succeeded, or they
// would have had completions of their own.
func (l *link) flushed(ahead int, what string, c *ibv.Completion) {
	l.stream.probe.flushed = true
	l.failWith(what, c)
	l.retire(ahead, !l.port.adapter.IWARP)
	l.port.mark(l)
}

// awaitsFlush finds out how far the sends of a failed link came, which takes a poll or two.
func (l *link) awaitsFlush() bool {
	s := &l.stream
	if s.probe.flushed || s.given == s.acked || !s.mayProbe || l.port.adapter.IWARP || l.port.broken != nil {
		return false
	}
	if !s.probe.halted {
		s.probe.halted = true
		l.timer.Reset(flushLimit)
		if l.qp.Halt() != nil {
			return false
		}
	}
	return l.postProbe() == nil
}
