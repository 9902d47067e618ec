package coll

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/cause"
)

// A member that leaves says farewell, with the number of collectives that it took
// part in. That harms nobody until some member starts a later one.
//
// The farewell goes over the links that there are, and to the next rank. Every
// collective needs the previous rank, so the next finds out if no other does, and
// its revocation tells the rest.

// farewellTag is added to the group's ID. A member of the first release takes that
// for a notice of some earlier group, and ignores it.
const farewellTag = 1 << 32

// A departure is the first collective that some member has left without.
type departure struct {
	ticket uint64 // or the largest number
	err    error
}

// Close frees the group's channels. It does not wait for the other members to
// close, and does not disturb a collective that the caller has finished. Any later
// one fails on the others. If any is still in flight, Close revokes the group and
// waits for the buffers to come back. A handler must not call it. A second Close
// does nothing.
//
// If the caller has finished a collective that the previous rank has yet to start,
// Close waits for that, for at most [Config.Linger]. If that rank turned out to
// disagree, or was lost, and no collective has said so, Close does.
func (g *Group) Close() error {
	g.Leave(false)
	g.mu.lock()
	again := g.freed
	g.freed = true
	if !again {
		g.awaitOpenings()
	}
	g.mu.unlock()
	if again {
		return nil
	}
	g.deliverNotices()

	g.mu.lock()
	defer g.mu.unlock()
	g.leaveWord()
	g.offload.drop()
	g.delegate.drop()
	g.spare, g.scratch, g.boxes = nil, nil, nil
	err := errors.Join(g.data.Close(), g.control.Close())
	switch {
	case g.revocation.unreported:
		return &fabric.OpError{Op: "close group", Err: g.revocation.err}
	case err == nil || errors.Is(err, fabric.ErrClosed):
		return nil
	}
	return &fabric.OpError{Op: "close group", Err: cause.Of(err)}
}

// Leave is the first part of [Group.Close], which waits for no other member. It ends
// the collectives in flight, refuses new ones, and tells the others. A caller that
// is about to close the endpoint, which tells them too, may leave silently.
func (g *Group) Leave(silently bool) {
	g.mu.lock()
	defer g.mu.unlock()
	if g.closed {
		return
	}
	g.closed = true
	g.abandon(fabric.ErrClosed)
	_ = g.awaitEnd(context.Background(), g.started) // fails only if the endpoint is closed, which frees the buffers too
	g.closeLedger()
	// If the next collective fails anyway, a farewell could only overtake the real cause.
	if !silently && !g.revoked(g.started+1) {
		g.sayFarewell()
	}
}

// Settled reports whether [Group.Close] would have no other member to wait for. It
// makes no progress.
func (g *Group) Settled() bool {
	g.mu.lock()
	defer g.mu.unlock()
	return g.head == nil && !g.unchecked() && !g.revocation.noticesLeft()
}

func (g *Group) sayFarewell() {
	for rank, m := range g.members {
		if rank == g.rank || m.left || m.lost != nil {
			continue
		}
		if info, _ := g.ep.PeerInfo(m.peer); rank == g.next() || info.State == fabric.LinkUp { // on an error, no link is up
			// An inject outlives the channel.
			op := fabric.SendOp{To: m.peer, Tag: farewellTag | uint64(g.id), Data: g.started, Flags: fabric.Inject}
			if errors.Is(g.control.Send(nil, op), fabric.ErrAgain) {
				g.sendWhenThereIsRoom(nil, op)
			}
		}
	}
}

// sendWhenThereIsRoom is for an inject that the control channel has refused.
func (g *Group) sendWhenThereIsRoom(payload []byte, op fabric.SendOp) {
	g.revocation.late = slices.DeleteFunc(g.revocation.late, fabric.Request.Done)
	var err error
	if op.Request, err = g.control.NewRequest(); err == nil {
		op.Flags |= fabric.Detach
		_ = g.control.Send(payload, op) // refused only once the channel is closed
		g.revocation.late = append(g.revocation.late, op.Request)
	}
}

// noteFarewell takes that of a member whose last collective had the given ticket.
func (g *Group) noteFarewell(rank int, last uint64) {
	g.members[rank].left = true
	if last >= g.departure.ticket-1 {
		return
	}
	g.departure = departure{last + 1, fmt.Errorf("%s: %w: it left the group before this collective", g.name(rank), fabric.ErrPeerLost)}
	if g.started > last && !g.revoked(last+1) {
		g.revocation.unreported = g.revocation.err == nil
		g.fail(g.departure.ticket, g.departure.err)
	}
}
