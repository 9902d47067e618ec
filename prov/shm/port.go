package shm

import (
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
	"github.com/weft-fabric/weft/util/listener"
)

// Each poll looks at the links that have had traffic of late, and some polls at
// one of the rest, so that idle peers cost nothing and need no system call to be
// heard.
const (
	coolAfter    = 1 << 14 // looks at hot links, with no traffic on this one
	coldStride   = 16      // polls between two looks at a cold link, beside one hot link
	coldBatch    = 4       // looks in each poll otherwise
	crowdedLooks = 64      // and at all of up to so many, if a poll that misses one costs a turn on the processor
)

type port struct {
	hot      set[link]
	links    set[link] // all that have rings
	awake    set[link] // those whose peer has not been asked to ring
	cursor   int       // in links
	turn     uint
	barriers set[barrier] // in a round

	host      *engine.Host
	listeners listener.Set
	addresses []fabric.Address
	folder    *folder  // or nil
	files     []string // its sockets in the folder
	now       func() time.Duration
	spans     []sys.Span
	vector    sys.Vector
	packet    [maxPacket]byte

	mapped                    int // bytes
	bells, pulls, pullsDenied uint64
}

func (d device) OpenPort(h *engine.Host) (engine.Port, error) {
	p := &port{host: h, folder: d.folder, now: h.Now}
	if err := p.listen(); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *port) Addresses() []fabric.Address { return p.addresses }

// Poll has a straight path for one busy link, with nothing or one packed frame in it.
func (p *port) Poll(thorough bool) bool {
	p.turn++
	if len(p.hot) != 1 || thorough || len(p.barriers) != 0 || len(p.links) > 1 && p.turn%coldStride == 0 {
		return p.pollAll(thorough)
	}
	l := p.hot[0].value
	r := &l.in
	switch {
	case l.needy:
	case uint32(r.slot().head.Load()>>32) != r.slotPos+1: // a thorough poll finds damage
		prefetch(r.slot().inline[lineSize:][:1])
		l.idle++
		if l.idle <= coolAfter {
			return false
		}
	case l.idle > 0 && int(r.slotPos+1-r.slotSeen) < len(r.slots)/8:
		// Looking for another now would only delay this one.
		if s, size := r.nextPacked(); s != nil {
			l.idle = 0
			l.out.warmSlot()
			l.receivePacked(s, size)
			return true
		}
	}
	return p.pollAll(false)
}

func (p *port) pollAll(thorough bool) (busy bool) {
	for i := len(p.hot) - 1; i >= 0; i-- {
		l := p.hot[i].value
		if (!l.in.quiet() || l.needy) && l.serve() {
			l.idle, busy = 0, true
		} else if l.idle += len(p.hot); l.idle > coolAfter && !l.needy {
			p.hot.remove(&l.inHot)
		}
	}
	looks := min(coldBatch, len(p.links)-len(p.hot))
	if thorough || len(p.links) <= crowdedLooks && p.host.Crowded() {
		looks = len(p.links)
	} else if len(p.hot) == 1 && p.turn%coldStride != 0 {
		looks = 0
	} else if len(p.hot) == 1 {
		looks = min(looks, 1)
	}
	for ; looks > 0 && len(p.links) > 0; looks-- {
		if p.cursor--; p.cursor < 0 || p.cursor >= len(p.links) {
			p.cursor = len(p.links) - 1
		}
		busy = p.links[p.cursor].value.glance() || busy
	}
	if len(p.barriers) > 0 && p.pollBarriers() {
		busy = true
	}
	return busy
}

// glance looks at a link that may be cold.
func (l *link) glance() bool {
	if l.armed {
		l.disarm()
	}
	if l.in.quiet() {
		return false
	}
	l.heat()
	return l.serve()
}

func (l *link) heat() {
	l.idle = 0
	if !l.dead {
		l.port.hot.add(l, &l.inHot)
	}
}

// need has every poll serve the link, until it has nothing left to ask for.
func (l *link) need() {
	l.needy = true
	l.heat()
}

// disarm spares the peer a system call, now that this side is polling.
func (l *link) disarm() {
	l.in.readerAsleep.Store(0)
	l.armed = false
	l.port.awake.add(l, &l.inAwake)
}

func (p *port) Arm() bool {
	for last := len(p.awake) - 1; last >= 0; last-- {
		l := p.awake[last].value
		p.awake.remove(&l.inAwake)
		announce(l.in.readerAsleep, 1)
		l.armed = true
		if !l.in.quiet() {
			l.need()
			return false
		}
	}
	for _, m := range p.hot {
		l := m.value
		l.needy = true // to be disarmed
		if !l.in.quiet() || l.fault != nil || len(l.pulls) > 0 {
			return false
		}
		if l.blocked {
			announce(l.out.writerAsleep, 1)
			if room, err := l.out.refresh(); room || err != nil {
				return false
			}
		}
	}
	return p.armBarriers()
}

func (p *port) Report(add func(string, uint64)) {
	add("mapped-bytes", uint64(p.mapped))
	add("wake-ups", p.bells)
	add("pulls", p.pulls)
	add("pulls-denied", p.pullsDenied)
}

func (p *port) Close() error {
	p.StopListening()
	return nil
}

// StopListening implements [engine.Relistener].
func (p *port) StopListening() {
	p.leaveFolder()
	p.listeners.Close()
}

// ListenAgain implements [engine.Relistener].
func (p *port) ListenAgain() error {
	addresses := p.addresses
	defer func() { p.addresses = addresses }()
	p.addresses = nil
	return p.listen()
}
