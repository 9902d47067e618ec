package engine

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/match"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

func (ch *channel) Peek(r fabric.RecvOp) (fabric.Message, bool, error) {
	ch.loop.Lock()
	if !ch.closed {
		ch.loop.Poll()
	}
	m, found, err := ch.peek(&r)
	ch.loop.Unlock()
	if err != nil {
		err = &fabric.OpError{Op: "peek", Peer: r.From, Err: err}
	}
	return m, found, err
}

func (ch *channel) peek(r *fabric.RecvOp) (seen fabric.Message, found bool, err error) {
	ep := ch.ep
	if err = ch.check(&post{kind: fabric.OpRecv, flags: r.Flags}, fabric.Untagged|fabric.Claim); err == nil {
		err = ch.checkPattern(r)
	}
	if err != nil {
		return seen, false, err
	}
	wanted := match.Pattern{Tag: r.Tag, Ignore: r.Ignore, From: r.From}
	m := ch.space.queue(r.Flags&fabric.Untagged != 0).find(wanted)
	if m == nil {
		if p := ep.peer(r.From); p != nil && p.link == nil {
			err = p.lost
			ep.linkTo(p)
		}
		return seen, false, err
	}
	if r.Flags&fabric.Claim != 0 {
		m.queue.Messages.Remove(m.place)
		m.queue.noteClaim(m.envelope, wanted)
		ep.lastTicket++
		m.queue, m.ticket, ep.claimed[ep.lastTicket] = nil, ep.lastTicket, m
		m.inClaimed.Owner = m
		ch.space.claimed.Push(&m.inClaimed)
	}
	return m.seen(), true, nil
}

func (m *message) seen() fabric.Message {
	h, from := m.header, m.flow.link.from
	if m.sender != nil {
		from = m.sender.handle
	}
	return fabric.Message{From: from, Tag: h.Tag(), Data: h.Data(), Size: m.size, Ticket: m.ticket, HasData: h.Has(wire.WithData)}
}
