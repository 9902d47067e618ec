//go:build ofi && cgo

package ofi

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A mover is a link's side of its own transfers. This file has the dialogue with the
// target, and part.go the reads and writes.
type mover struct {
	window      *peer // the target's; nil until it has been told
	lasting     map[uint64]grant
	first, last *move   // that wait for a slot
	active      []*move // in the order of their start
	slots       uint64  // a bit for each that is taken
	// unsettled counts the writes that have been given up, and may still land. All that
	// comes later waits for them.
	unsettled int

	queue              queue
	ops, direct, bytes int    // of those that are queued or flying
	ended              uint64 // the ops that have ended so far
}

type grant struct {
	start, key, length uint64
	rights             wire.Flags
}

type moveState uint8

const (
	waiting moveState = iota
	asking
	running
	finishing // it waits for the verdict
	over
)

// A move is a transfer on its way. It may go on after the engine has had the transfer back.
type move struct {
	t          *engine.Transfer // nil once the engine has it back
	next       *move
	kind       engine.TransferKind
	id, offset uint64
	size       int
	state      moveState
	slot       uint8
	grant      grant

	posted      int // bytes
	at          card.Cursor
	ops, direct int
	local       []byte // the caller's buffer, while it is registered
	entry       entry
	unfit       bool // it cannot be registered

	succeeded bool
	stopped   bool // no further part is to be posted
	failed    bool // a part has failed, or has become a stray
	canceled  bool // it is to end as soon as it can
	unsettled bool // see mover
}

func (m *move) right() wire.Flags {
	if m.kind == engine.Write {
		return wire.Write
	}
	return wire.Read
}

// maxStrays bounds the memory of requests that never end.
const maxStrays = 256

// Start implements [engine.Mover]. Where a process has to serve it, a short access is quicker in frames.
func (l *link) Start(t *engine.Transfer) {
	p, v := l.port, &l.mover
	id, ok := wire.ParseKey(t.Key)
	if !ok || t.Kind > engine.Write || (t.Kind == engine.Pull) != (id&regionBit == 0) || !l.transfers() || p.strays >= maxStrays ||
		!p.onDevice && t.Len <= p.device.CopyLimit {
		p.counts.declined++
		t.Decline()
		return
	}
	m := p.spareMoves
	if m == nil {
		m = new(move)
	}
	p.spareMoves, *m = m.next, move{t: t, kind: t.Kind, id: id, offset: t.Offset, size: t.Len}
	if t.Own = m; v.first == nil {
		v.first = m
	} else {
		v.last.next = m
	}
	if v.last = m; p.polling || len(v.active) > 0 { // so that a burst is posted in one call
		p.mark(l)
		return
	}
	l.launch()
	l.packControls()
	l.postAll()
}

// launch gets the moves on, and makes no upcall.
func (l *link) launch() {
	v := &l.mover
	for v.first != nil && v.unsettled == 0 && v.slots != 1<<wire.Slots-1 {
		m := v.first
		if v.first = m.next; m.t == nil {
			l.port.recycle(m)
			continue
		}
		for v.slots&(1<<m.slot) != 0 {
			m.slot++
		}
		v.slots, v.active = v.slots|1<<m.slot, append(v.active, m)
		if g, has := v.lasting[m.id]; has {
			l.run(m, g)
			continue
		}
		ask := wire.Control{Step: wire.Ask, Flags: m.right(), Slot: m.slot, ID: m.id}
		if v.window == nil {
			ask.Flags |= wire.NeedsWindow
		}
		m.state = asking
		l.control(ask)
	}
	for _, m := range v.active {
		if m.state == running {
			l.addParts(m)
		}
	}
}

func (p *port) recycle(m *move) { *m, p.spareMoves = move{next: p.spareMoves}, m }

func (l *link) run(m *move, g grant) {
	m.state, m.grant = running, g
	if l.mover.window == nil || g.rights&m.right() == 0 || m.offset > g.length || uint64(m.size) > g.length-m.offset {
		l.halt(m)
	}
}

func (l *link) onAnswer(c *wire.Control) {
	v := &l.mover
	i := slices.IndexFunc(v.active, func(m *move) bool { return m.slot == c.Slot })
	if i < 0 || v.active[i].state != asking && c.Step != wire.Verdict || v.active[i].state != finishing && c.Step == wire.Verdict {
		l.violate("an answer about no transfer")
		return
	}
	m := v.active[i]
	l.port.mark(l)
	if c.Step != wire.Grant {
		// A write that has landed is not to be repeated, whatever has become of its region since.
		m.state, m.succeeded = over, m.succeeded && (c.Flags&wire.OK != 0 || m.kind == engine.Write)
		return
	}
	g := grant{c.Start, c.Key, c.Length, c.Flags}
	if g.rights&wire.Lasting != 0 && v.window != nil && len(v.lasting) < maxLasting {
		if v.lasting == nil {
			v.lasting = map[uint64]grant{}
		}
		v.lasting[m.id] = g
	}
	l.run(m, g)
}

func (l *link) onWindow(name string) {
	v := &l.mover
	if v.window != nil && v.window.name == name {
		return
	}
	if l.dropWindow(); name != "" {
		v.window, _ = l.port.insert(name) // with none, frames do the work
	}
}

// advanceMoves ends those that can end. An upcall may add more, but only to the waiting ones.
func (l *link) advanceMoves() {
	v := &l.mover
	if len(v.active) == 0 && v.first == nil {
		return
	}
	for _, m := range v.active {
		if m.state == running && m.ops == 0 && (m.stopped || m.posted == m.size) {
			l.finish(m)
		}
		if m.t != nil && (m.state == over || m.canceled && m.direct == 0) {
			l.handBack(m)
		}
	}
	v.active = slices.DeleteFunc(v.active, func(m *move) bool {
		if m.state != over {
			return false
		}
		if v.slots &^= 1 << m.slot; m.unsettled {
			v.unsettled--
		}
		l.port.recycle(m)
		return true
	})
	l.launch()
	l.post(&v.queue, v.window)
}

// finish follows a move's last part.
func (l *link) finish(m *move) {
	l.unregister(m)
	m.succeeded = !m.stopped && m.t != nil && m.t.Wanted()
	if m.grant.rights&wire.Lasting != 0 {
		m.state = over
		return
	}
	c := wire.Control{Step: wire.Finish, Slot: m.slot}
	if m.succeeded {
		c.Flags = wire.OK
	} else if m.failed {
		c.Flags = wire.Unsettled
	}
	m.state = finishing
	l.control(c)
}

func (l *link) handBack(m *move) {
	t, counts := m.t, &l.port.counts
	m.t = nil
	l.unregister(m)
	switch {
	case m.state == over && m.succeeded:
		*[...]*uint64{engine.Pull: &counts.pulls, engine.Read: &counts.reads, engine.Write: &counts.writes}[m.kind]++
		t.Done()
	case m.canceled && m.kind == engine.Write:
		m.unsettled = true
		l.mover.unsettled++
		t.Fail(fabric.ErrUnconfirmed)
	default:
		counts.declined++
		t.Decline()
	}
}

// Stop implements [engine.Stopper].
func (l *link) Stop(t *engine.Transfer) bool {
	m, _ := t.Own.(*move)
	if m == nil || m.t != t {
		return false
	}
	begun := m.posted > 0
	if l.halt(m); m.direct > 0 || begun && m.kind == engine.Write {
		m.canceled = true
		return false
	}
	m.t = nil
	l.unregister(m)
	return true
}

// stopMoves is for a link that the engine has ended.
func (l *link) stopMoves() {
	for m := l.mover.first; m != nil; m = m.next {
		m.t = nil
	}
	for _, m := range l.mover.active {
		if !m.stopped {
			l.halt(m)
		}
	}
}

// halt posts no more of a move.
func (l *link) halt(m *move) {
	m.stopped = true
	l.port.mark(l)
	l.mover.queue = slices.DeleteFunc(l.mover.queue, func(o *op) bool {
		if o.move != m {
			return false
		}
		o.queued = false
		l.partEnded(o)
		l.port.freeIfIdle(o)
		return true
	})
}

// dropWindow gives up all that is under way to the target's window, which has closed or failed.
// A device ends its requests by itself, but software may never.
func (l *link) dropWindow() {
	v := &l.mover
	for _, m := range v.active {
		if m.state == running && (m.ops > 0 || m.posted < m.size) {
			l.halt(m)
			m.failed = true
		}
	}
	if !l.port.onDevice {
		l.makeStrays()
	}
	l.port.forget(v.window)
	v.window, v.lasting = nil, nil
}

// closeMover takes a caller's buffer from a device in the only way that is left: by ending its registration.
func (l *link) closeMover() {
	l.stopMoves()
	for _, m := range l.mover.active {
		if m.direct > 0 {
			l.port.cache.Invalidate(m.local)
		}
		l.unregister(m)
	}
	l.makeStrays()
	l.port.forget(l.mover.window)
	l.mover = mover{}
}

func (m *move) request() fi.Kind {
	if m.kind == engine.Write {
		return fi.Write
	}
	return fi.Read
}
