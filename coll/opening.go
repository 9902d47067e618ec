package coll

import (
	"context"
	"errors"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// This is how members check each other if some may be of the first release. For the
// other way, see ledger.go.
//
// Every plan opens with a message to the next rank. If any members disagree,
// whatever plans they made, two neighbours do, and one sees the other's signature.
//
// An opening message that carries data is part of its round. This file is for the
// empty ones, which no collective waits for: each is checked when it arrives, even
// if its collective has ended by then.

// maxUnchecked is how many collectives a member may run ahead of the previous rank.
const maxUnchecked = 64

// An opening is the receive for one opening message.
type opening struct {
	ticket    uint64
	signature signature
	unwanted  bool // it watches over an offloaded barrier, so no message should come
	request   fabric.Request
}

type openings struct {
	unchecked []opening // oldest first, which is the order of their messages
	notifying bool      // the handler will be told of the oldest
	spare     []fabric.Request
}

// cancel gives up on the collectives from a ticket on.
func (o *openings) cancel(from uint64) {
	for _, e := range o.unchecked {
		if e.ticket >= from {
			e.request.Cancel()
		}
	}
}

func (g *Group) expectOpening(e opening) (err error) {
	o := &g.openings
	if last := len(o.spare) - 1; last >= 0 {
		e.request, o.spare = o.spare[last], o.spare[:last]
	} else if e.request, err = g.data.NewRequest(); err != nil {
		return err
	}
	from := &g.members[g.previous()]
	err = g.data.Recv(nil, fabric.RecvOp{From: from.peer, Tag: g.tag(e.ticket, 0), Context: openingContext, Request: e.request})
	if err != nil {
		return err
	}
	if from.lost != nil {
		e.request.Cancel() // the message is here already, or will never come
	}
	o.unchecked = append(o.unchecked, e)
	g.checkOpenings()
	return nil
}

// checkOpenings checks those that have arrived, and has the handler called for the next.
func (g *Group) checkOpenings() {
	o := &g.openings
	for len(o.unchecked) > 0 && !o.notifying {
		e := o.unchecked[0]
		if !e.request.Done() {
			o.notifying = true
			e.request.Notify(openingArrived)
			return
		}
		o.unchecked, o.spare = slices.Delete(o.unchecked, 0, 1), append(o.spare, e.request)
		results, _ := e.request.Wait(context.Background()) // the completion has the error
		g.checkOpening(&e, &results[0])
	}
}

func (g *Group) checkOpening(e *opening, c *fabric.Completion) {
	// In an offloaded barrier a lost member is for the provider to report, since it
	// may have passed the barrier and left.
	if g.revoked(e.ticket) || e.unwanted && !arrived(c) {
		return
	}
	if err := g.checkMessage(c, g.previous(), e.signature, 0); err != nil {
		g.revocation.unreported = g.revocation.err == nil && !errors.Is(err, fabric.ErrClosed)
		g.fail(e.ticket, err)
	}
}

// awaitOpenings is the last chance to find a disagreement. It also keeps this member
// from leaving too early for a previous rank of an older build, whose collective
// fails if its opening message cannot be sent.
func (g *Group) awaitOpenings() {
	if !g.unchecked() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), g.linger)
	defer cancel()
	for g.unchecked() {
		if g.sleep(ctx) != nil {
			return
		}
	}
}
