//go:build ofi && cgo

package ofi

import (
	"errors"
	"slices"

	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
)

// An op is one request, from its making until neither libfabric nor its link has a use for it.
// Nothing can be cancelled, so it may outlast that link.
type op struct {
	request fi.Request
	chunk   *card.Chunk // nil for a caller's buffer
	link    *link
	to      *peer // nil unless it is flying: libfabric has it

	queued bool // it waits to be posted
	kept   bool // a packet that the peer has not acknowledged

	left bool   // a packet that libfabric has sent
	end  uint64 // the stream's bytes up to a packet's last

	move *move       // of a read or write; nil if it is a stray
	at   card.Cursor // where that starts, in the caller's buffers
}

func (p *port) newOp(kind fi.Kind, l *link, c *card.Chunk, length int) *op {
	if len(p.spareOps) == 0 {
		o := &op{request: fi.Request{Context: p.domain.NewContext()}}
		p.ops, p.spareOps = append(p.ops, o), append(p.spareOps, o)
	}
	o := p.spareOps[len(p.spareOps)-1]
	p.spareOps = p.spareOps[:len(p.spareOps)-1]
	o.link, o.chunk, o.request.Kind, o.request.Length = l, c, kind, uint64(length)
	if c != nil {
		o.request.Local, o.request.Descriptor = c.Addr, c.Key
	}
	return o
}

func (o *op) bytes() []byte { return o.chunk.Buf[:o.request.Length] }

func (p *port) freeIfIdle(o *op) {
	if !o.queued && o.to == nil && !o.kept {
		o.chunk.Release()
		*o = op{request: fi.Request{Context: o.request.Context}}
		p.spareOps = append(p.spareOps, o)
	}
}

// chunkFor returns the smallest that holds n bytes, or nil if memory is short.
func (p *port) chunkFor(n int) *card.Chunk {
	switch {
	case n <= p.small.Size:
		return p.small.Get()
	case n <= p.packets.Size:
		return p.packets.Get()
	}
	return p.parts.Get()
}

// A queue is the requests for one peer that have yet to be posted.
type queue []*op

func (q *queue) push(o *op) {
	o.queued = true
	*q = append(*q, o)
}

// post gives libfabric a queue, as far as that takes it. The rest is tried again in each poll.
func (l *link) post(q *queue, to *peer) {
	p := l.port
	for len(*q) > 0 && to != nil && !l.leaving {
		batch := p.batch[:0]
		for _, o := range (*q)[:min(len(*q), cap(batch))] {
			o.request.Peer = to.address
			batch = append(batch, o.request)
		}
		n, err := p.ep.Post(batch)
		p.counts.posts++
		for _, o := range (*q)[:n] {
			o.queued, o.to = false, to
		}
		to.users, p.flying = to.users+n, p.flying+n
		if *q = slices.Delete(*q, 0, n); n > 0 {
			p.expect()
			l.ring(batch[0].Kind != fi.Send)
		}
		if err != nil {
			l.postLater(err)
			return
		}
	}
}

// postLater takes any error for one that may pass. The link's watch ends the tries if it does not.
func (l *link) postLater(err error) {
	p := l.port
	if !errors.Is(err, fi.ErrAgain) {
		l.watch.trouble = err
	}
	if p.counts.again++; !l.refused {
		l.refused, p.refused = true, append(p.refused, l)
		l.ring(true)
		if !p.polling {
			p.host.Wake() // a sleeper must take naps now
		}
	}
}
