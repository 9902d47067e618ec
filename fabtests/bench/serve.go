package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// Contexts of a server's own receives. Those of links lie above.
const (
	contextRequest = iota + 1
	contextJunk
)

// maxWaiting bounds the requests that the server takes ahead of their turn.
const maxWaiting = 16

// Serve serves clients, one case at a time, until ctx ends, and returns its
// error. It sleeps while there is no client.
//
// A client that dies or sends nonsense costs only its own measurement. One that
// goes silent is dropped after 5 s if another waits, and else after a minute.
func (n *Node) Serve(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := n.listen(ctx); err != nil {
			return fmt.Errorf("bench: serve: %w", err)
		}
		if len(n.requests) == 0 {
			continue
		}
		request := n.requests[0]
		n.requests = slices.Delete(n.requests, 0, 1)
		l := n.newLink(ctx, 1, request.Peer, rand.Uint64()>>1)
		l.serve(request.Data)
		if err := l.close(); err != nil && ctx.Err() == nil && n.cfg.Dropped != nil {
			n.cfg.Dropped(err)
		}
	}
	return ctx.Err()
}

// listen waits for a request, for one nap at most.
func (n *Node) listen(ctx context.Context) error {
	// A request has no payload, so these receives need no buffers.
	for ; n.posted+len(n.requests) < maxWaiting; n.posted++ {
		if err := n.ep.Recv(nil, fabric.RecvOp{Tag: tagRequest, Context: contextRequest}); errors.Is(err, fabric.ErrAgain) {
			break
		} else if err != nil {
			return err
		}
	}
	if len(n.requests) > 0 {
		return nil
	}
	nap, cancel := context.WithTimeout(ctx, napLength)
	defer cancel()
	count, err := n.cq.Wait(nap, n.done[:])
	for i := range count {
		n.note(&n.done[i])
	}
	if err != nil && !errors.Is(err, nap.Err()) {
		return err
	}
	n.discardJunk()
	return nil
}

// note takes a completion that belongs to no link.
func (n *Node) note(c *fabric.Completion) {
	n.noteConnection(c)
	if c.Op == fabric.OpPeerLost {
		n.forget(c.Peer)
	} else if c.Context == contextRequest {
		n.posted--
		if c.Err == nil {
			n.requests = append(n.requests, *c)
		}
	}
}

func (n *Node) forget(peer fabric.Peer) {
	n.requests = slices.DeleteFunc(n.requests, func(c fabric.Completion) bool { return c.Peer == peer })
}

// discardJunk drops messages that no receive will ever want, which would
// otherwise fill the endpoint's allowance for them.
func (n *Node) discardJunk() {
	const most = 1 << 14 // at a time, so that a flood cannot keep the server here
	for _, match := range []fabric.RecvOp{{Ignore: ^uint64(0)}, {Flags: fabric.Untagged}} {
		for range most {
			m, found, err := n.ep.Peek(match)
			if err != nil || !found || m.Tag == tagRequest {
				break
			}
			if n.ep.Recv(nil, fabric.RecvOp{From: m.From, Tag: m.Tag, Context: contextJunk, Flags: match.Flags | fabric.Quiet}) != nil {
				break
			}
		}
	}
}

// serve is rank 1 of one measurement.
func (l *link) serve(request uint64) {
	c, err := decodeRequest(request &^ (overDatagrams | overMulticast))
	if err = cmp.Or(err, l.cfg.carries(c.Test)); request&(overDatagrams|overMulticast) != l.cfg.medium() {
		err = errors.New("this server measures another kind of endpoint")
	}
	if err != nil {
		l.refuse(tagAccept, err)
		return
	}
	if l.tellAs(tagAccept, l.tags, nil); l.err != nil {
		return
	}
	w, err := l.prepare(&kinds[c.number()], c.Size)
	l.release = w.close
	if err != nil {
		l.refuse(l.tags+tagControl, err)
		return
	}
	runtime.GC() // so that none is under way in the rounds

	var last outcome
	for steps, _ := l.hear(); steps != 0; steps, _ = l.hear() {
		last = l.round(w, int64(min(steps, maxSteps)), func() { l.tell(0, nil) })
	}
	if l.err == nil && w.check != nil {
		if err := w.check(); err != nil {
			l.refuse(l.tags+tagControl, err)
		}
	}
	l.tell(last.allocations, nil)
}
