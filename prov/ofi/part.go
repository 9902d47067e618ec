//go:build ofi && cgo

package ofi

import (
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
)

// A move is read or written in parts. A request cannot be cancelled, so libfabric gets a caller's
// buffer only if a device will end the request by itself. Any other part is staged in a bounce buffer.

const (
	maxParts = 64 // of a link, under way at once

	// The bytes in a part, and in all of a link's.
	stagedPart, stagedBytes = 512 << 10, 1 << 20
	directPart, directBytes = 1 << 20, 16 << 20
)

func (l *link) addParts(m *move) {
	p, v := l.port, &l.mover
	for !m.stopped && m.posted < m.size && v.ops < maxParts {
		direct := l.register(m)
		n, budget := min(m.size-m.posted, p.parts.Size), stagedBytes
		if direct {
			n, budget = min(m.size-m.posted, directPart, p.domain.MaxLength), directBytes
		}
		if v.bytes >= budget {
			return
		}
		var c *card.Chunk
		if !direct {
			if c = p.chunkFor(n); c == nil {
				l.halt(m)
				return
			}
		}
		o := p.newOp(m.request(), l, c, n)
		o.move, o.at = m, m.at
		o.request.Remote, o.request.Key = m.grant.start+m.offset+uint64(m.posted), m.grant.key
		if direct {
			o.request.Local, o.request.Descriptor = uint64(card.AddressOf(m.local[m.posted:])), m.entry.Handle().Descriptor
			m.direct, v.direct = m.direct+1, v.direct+1
			p.counts.direct++
		}
		if !direct && o.request.Kind == fi.Write {
			m.at.Gather(o.bytes(), m.t.Local)
		} else {
			m.at.Skip(m.t.Local, n)
		}
		m.posted, m.ops, v.ops, v.bytes = m.posted+n, m.ops+1, v.ops+1, v.bytes+n
		v.queue.push(o)
		l.watchSoon()
	}
}

// register reports whether the next part can be direct. The first to a window may need the peer's process.
func (l *link) register(m *move) bool {
	p := l.port
	if m.local == nil && p.onDevice && l.mover.window.proven && len(m.t.Local) == 1 && m.size > p.device.CopyLimit && !m.unfit {
		var err error
		if m.entry, err = p.search(m.t.Local[0], m.request() == fi.Read); err != nil {
			m.unfit = true
			p.cannotRegister(err)
			return false
		}
		m.local = m.t.Local[0]
	}
	return m.local != nil
}

func (l *link) unregister(m *move) {
	if m.local != nil {
		l.port.note(l.port.cache.Delete(m.entry))
		m.local, m.entry = nil, entry{}
	}
}

// moved takes a part's completion.
func (l *link) moved(o *op, ok bool) {
	p, m := l.port, o.move
	if m == nil {
		p.strays--
		p.freeIfIdle(o)
		return
	}
	if ok && m.t != nil && m.t.Wanted() {
		if m.t.Advanced(); o.chunk != nil && o.request.Kind == fi.Read {
			o.at.Scatter(o.bytes(), m.t.Local)
		}
	}
	l.partEnded(o)
	p.freeIfIdle(o)
	if p.mark(l); !ok && !m.failed {
		m.failed, m.stopped = true, true
		l.dropWindow() // so that the provider connects anew
	}
}

func (l *link) partEnded(o *op) {
	v, m := &l.mover, o.move
	if o.chunk == nil {
		m.direct, v.direct = m.direct-1, v.direct-1
	}
	o.move, m.ops, v.ops, v.bytes = nil, m.ops-1, v.ops-1, v.bytes-int(o.request.Length)
	v.ended++
}

// makeStrays stops waiting for the link's parts that are flying. Each keeps its buffer until it ends.
func (l *link) makeStrays() {
	p := l.port
	for _, o := range p.ops {
		if l.mover.ops == 0 {
			break
		}
		if o.link == l && o.move != nil {
			l.partEnded(o)
			p.strays++
		}
	}
	if p.strays >= maxStrays && !p.toldOfStrays {
		p.toldOfStrays = true
		p.host.Log.Warn("libfabric has left many reads and writes unfinished, so transfers are copied until it ends some", "count", p.strays)
	}
}
