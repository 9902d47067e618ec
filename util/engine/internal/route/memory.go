package route

import (
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	maxHosts = 4096
	// A hint ends after remembered, so that a better route that has been mended gets its turn again.
	remembered = 5 * time.Minute
)

// A Hint is what worked for a host. It changes only the order and the pace of a
// race, so a wrong one costs a head start. The zero value says nothing.
type Hint struct {
	transport int
	ip        netip.Addr
	outran    bool // a better transport stayed silent
}

func (h Hint) names(r *Route) bool {
	return h.ip.IsValid() && h.transport == r.Transport && h.ip == ipOf(r.Addr)
}

func (h Hint) passedOver(r *Route) bool { return h.outran && r.Transport < h.transport }

// Hint returns what there is to remember of the route that won.
func (p *Plan) Hint(chosen *Route) Hint {
	return Hint{chosen.Transport, ipOf(chosen.Addr), slices.ContainsFunc(p.routes, func(r *Route) bool { return r.Transport < chosen.Transport })}
}

// A Host is a key for hints: an ephemeral name's host, or a well-known name's first address.
type Host struct {
	ID [8]byte
	IP netip.Addr
}

// A Memory holds a hint for each host. Its zero value is empty. It is safe for concurrent use.
type Memory struct {
	mu    sync.Mutex
	hints map[Host]datedHint
}

type datedHint struct {
	Hint
	until time.Duration
}

// Recall returns the hint for a host.
func (m *Memory) Recall(host Host, now time.Duration) Hint {
	m.mu.Lock()
	defer m.mu.Unlock()
	if h := m.hints[host]; now < h.until {
		return h.Hint
	}
	return Hint{}
}

// Remember stores a hint. One that is there already keeps its age.
func (m *Memory) Remember(host Host, hint Hint, now time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	old, known := m.hints[host]
	if old.Hint == hint && now < old.until {
		return
	}
	if m.hints == nil || !known && len(m.hints) == maxHosts {
		m.hints = map[Host]datedHint{}
	}
	m.hints[host] = datedHint{hint, now + remembered}
}
