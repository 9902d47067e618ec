//go:build ofi && cgo

package ofi

import (
	"errors"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// The lifeline shows that a peer is there. Whether libfabric reaches it is another matter. So
// while packets or transfers make no headway, a link pings the peer over the lifeline. Only the
// time for which the peer's process answers counts against it: a stopped one is only slow.

const (
	firstLook = 10 * time.Millisecond
	// leastPatience leaves a provider the time to connect anew, however short the peer timeout is.
	leastPatience = 2 * time.Second

	// After the lifeline has ended, a link stays until no packet has come for lastWords. It
	// stays for up to lastLooks of those while a device has a caller's buffer.
	lastWords = 2 * time.Millisecond
	lastLooks = 25
)

type watch struct {
	timer   *engine.Timer
	running bool
	pause   time.Duration
	pinged  bool
	trouble error // the last that libfabric has reported

	stream, moves stall
	carry         bool // the engine waits to hear that bytes have reached the peer's host

	lastNext uint32 // the inbox's, at the last look since the lifeline ended
	looks    int    // of those
}

// A stall is the time for which a count has stood still, with work waiting.
type stall struct {
	count uint64
	waits bool
	time  time.Duration
}

// stands reports whether it has done so since the last call.
func (s *stall) stands(count uint64, waits bool) bool {
	still := waits && s.waits && count == s.count
	if s.count, s.waits = count, waits; !still {
		s.time = 0
	}
	return still
}

func (l *link) stalls() (stream, moves bool) {
	return l.watch.stream.stands(uint64(l.out.ring.Head), l.out.ring.Len() > 0), l.watch.moves.stands(l.mover.ended, l.mover.ops > 0)
}

func (l *link) watchSoon() {
	if !l.watch.running {
		l.lookAfter(firstLook)
	}
}

func (l *link) lookAfter(pause time.Duration) {
	w := &l.watch
	w.running, w.pause = true, pause
	w.timer.Reset(pause)
}

func (l *link) look() {
	w := &l.watch
	l.port.Poll(true)
	if w.running = false; l.ended || l.err != nil {
		return
	}
	if l.lifeline.cause != nil {
		l.lookLast()
		return
	}
	if l.in.run = 0; l.in.Next != l.in.told {
		l.sendBare(wire.Ack)
	}
	stream, moves := l.stalls()
	if w.carry {
		w.carry = false
		l.carry()
	}
	switch {
	case (stream || moves) && !w.pinged:
		w.pinged = true
		l.lifeline.send(wire.Ping, nil)
	case !w.pinged && (w.stream.waits || w.moves.waits):
		l.lookAfter(2 * firstLook) // by when a peer that polls has acknowledged
	}
}

func (l *link) ponged() {
	w, p := &l.watch, l.port
	if !w.pinged {
		return
	}
	w.pinged = false
	patience := max(p.host.Domain.PeerTimeout, leastPatience)
	if !l.heard { // before the acceptor gives the handshake up, and has it tried again
		patience = p.host.Domain.ConnectTimeout / 2
	}
	stream, moves := l.stalls()
	if stream && !l.crowdedOut(l.out.ring.At(l.out.ring.Head).queued) {
		w.stream.time += w.pause
		l.repeat()
	}
	if moves && !l.crowdedOut(l.mover.ops == len(l.mover.queue)) {
		w.moves.time += w.pause
	}
	switch {
	case w.stream.time > patience, w.moves.time > patience && p.onDevice:
		l.fail(errors.Join(fmt.Errorf("its process answers over TCP, but %v has not reached it for %v", p.device.offer, patience), w.trouble))
	case w.moves.time > patience:
		l.dropWindow()
		l.watchSoon()
	case stream || moves:
		l.lookAfter(min(2*w.pause, patience/16))
	default:
		l.watchSoon()
	}
}

// crowdedOut reports whether requests that wait to be posted may only lack room, which those
// to stopped peers have taken.
func (l *link) crowdedOut(unposted bool) bool {
	p := l.port
	return unposted && l.heard && 2*p.flying >= p.domain.Sends
}

// repeat sends the unacknowledged packets again. A provider loses some if it has to connect anew.
func (l *link) repeat() {
	out := &l.out
	for seq := out.ring.Head; seq != out.ring.Tail; seq++ {
		if o := out.ring.At(seq); !o.queued && o.to == nil {
			l.port.counts.repeats++
			out.queue.push(o)
		}
	}
	l.post(&out.queue, l.peer)
}

// carry gives the unacknowledged packets to the lifeline too, whose kernels need neither process.
func (l *link) carry() {
	out := &l.out
	if _, unacknowledged := out.ring.Before(out.carrying - 1); !unacknowledged {
		out.carrying = out.ring.Head
	}
	for ; out.carrying != out.ring.Tail && len(l.lifeline.unsent) < windowBytes; out.carrying++ {
		o := out.ring.At(out.carrying)
		l.port.counts.carried++
		l.lifeline.send(wire.Packet, o.bytes())
		out.carried = o.end
	}
}

// Outstanding implements [engine.Tracker].
func (l *link) Outstanding() int {
	out := &l.out
	if out.acked == out.given || l.err != nil || l.ended || l.lifeline.cause != nil {
		return int(out.given - out.acked)
	}
	if l.watch.carry = out.carried < out.given; out.asked != out.ring.Tail {
		out.asked, out.asks = out.ring.Tail, true
		l.port.mark(l)
	}
	if l.watchSoon(); out.carried > out.acked && l.lifeline.arrived() {
		return int(out.given - out.carried)
	}
	return int(out.given - out.acked)
}

func (l *link) Shutdown() bool {
	f, out := &l.lifeline, &l.out
	l.leaving = true
	if l.stopMoves(); l.mover.direct > 0 {
		return false
	}
	if out.acked == out.given {
		return true
	}
	if l.carry(); out.carrying != out.ring.Tail || f.cause != nil {
		return false
	}
	if len(f.unsent) == 0 {
		l.pong()
	}
	f.shut = f.shut || len(f.unsent) == 0
	return len(f.unsent) == 0 && f.tcp.Shutdown()
}

func (l *link) awaitSilence() {
	l.watch.lastNext = l.in.Next
	l.lookAfter(lastWords)
}

func (l *link) lookLast() {
	w := &l.watch
	if w.looks++; l.in.Next != w.lastNext || l.mover.direct > 0 && w.looks < lastLooks {
		l.awaitSilence()
		return
	}
	l.fail(l.lifeline.cause)
}
