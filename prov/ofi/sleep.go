//go:build ofi && cgo

package ofi

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// A port sleeps on libfabric's descriptor. If there is none, a peer that sends after a quiet
// spell rings a bell over the lifeline, and what follows more closely is found by taking naps.
// So is what no descriptor tells: that a refused request can be posted, or a connection made.

const (
	quietSpell = 2 * time.Millisecond

	// A nap is an eighth of the time since there was work. After a few quiet spells it is all of that.
	firstNap = 50 * time.Microsecond
	lastNap  = time.Second
)

type sleep struct {
	timer    *engine.Timer
	watcher  engine.Watcher
	watched  []int
	windowOf *fi.Endpoint  // whose descriptor windowFD is a copy of
	windowFD int           // or -1
	active   bool          // there has been work since the last Arm
	since    time.Duration // when there last was
	naps     uint64
}

func (s *sleep) copyWindow(ep *fi.Endpoint) {
	s.windowOf, s.windowFD = ep, -1
	if fd, err := unix.FcntlInt(uintptr(ep.Descriptor), unix.F_DUPFD_CLOEXEC, 0); err == nil {
		s.windowFD = fd
	}
}

// dropWindow is for when nothing is watched.
func (s *sleep) dropWindow() {
	if s.windowOf != nil && s.windowFD >= 0 {
		sys.Close(s.windowFD)
	}
	s.windowOf = nil
}

func (p *port) Arm() bool {
	if !p.used {
		return true
	}
	s := &p.sleep
	if p.stopWatching(); p.held == 0 {
		p.held = p.take()
	}
	if p.held > 0 || len(p.dirty) > 0 || p.window.news.Load() || p.broken == nil && (!p.ep.Arm() || !p.window.arm(s)) {
		p.pace.Expect()
		return false
	}
	if s.active {
		s.active, s.since = false, p.host.Now()
	}
	covered := p.broken != nil || p.watch(p.ep.Descriptor) && (s.windowOf == nil || p.watch(s.windowFD))
	if !covered || len(p.refused)+len(p.reposts)+p.unheard > 0 {
		p.nap()
	}
	return true
}

// watch lasts for one sleep, since a descriptor may stay readable while the port is awake.
func (p *port) watch(fd int) bool {
	if fd < 0 || p.host.Watch(fd, unix.EPOLLIN, p.sleep.watcher) != nil {
		return false
	}
	p.sleep.watched = append(p.sleep.watched, fd)
	return true
}

func (p *port) nap() {
	nap := p.host.Now() - p.sleep.since
	if nap < 4*quietSpell {
		nap = max(nap/8, firstNap)
	}
	if nap < lastNap {
		p.sleep.naps++
		p.sleep.timer.Reset(nap)
	}
}

func (p *port) woken(uint32) {
	p.stopWatching()
	p.Poll(true)
}

func (p *port) stopWatching() {
	for _, fd := range p.sleep.watched {
		p.host.Unwatch(fd)
	}
	p.sleep.watched = p.sleep.watched[:0]
}

// ring follows a post. One that gives the peer no completion does not keep it awake, and is unseen.
func (l *link) ring(unseen bool) {
	if !l.theirs.NeedsBell {
		return
	}
	now := l.port.host.Now()
	if now-l.seen > quietSpell {
		l.port.counts.bells++
		if unseen = false; len(l.lifeline.unsent) == 0 {
			l.lifeline.send(wire.Bell, nil)
		}
	}
	if !unseen {
		l.seen = now
	}
}
