package coll

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/cause"
)

var (
	// ErrRevoked reports a group in which some member has failed. The error says
	// which, and why. The members that are left can make a new group.
	ErrRevoked = errors.New("group revoked")
	// ErrMismatch reports members that called different collectives, or one with
	// different counts, element types, roots or operations.
	ErrMismatch = errors.New("members disagree")
)

// These bound the time that a failing call spends on telling the others.
// Notices that have not left by then leave with later progress.
const (
	noticeWait     = time.Second
	lastNoticeWait = 5 * time.Millisecond // if its context has ended
)

// A revocation names the first collective that is to fail. Earlier ones go on:
// the member that failed has done its part in them.
type revocation struct {
	from       uint64 // that collective's ticket, or the largest number
	err        error
	unreported bool // err may concern a collective that has succeeded here, and no call has returned it
	notice     []byte
	leaving    []fabric.Request // notices of this member's own failures that nobody has waited for
	late       []fabric.Request // those that only Close will wait for
	overdue    bool             // some did not leave even then
	relays     int
	inbox      [noticeSize]byte
}

type revokedError struct {
	rank  int
	name  string // of that rank
	cause error
}

func (e *revokedError) Error() string {
	return fmt.Sprintf("%v by %s: %v", ErrRevoked, e.name, e.cause)
}

func (e *revokedError) Unwrap() []error { return []error{ErrRevoked, e.cause} }

// failure is the error for a failure of this member's.
func (g *Group) failure(err error) *revokedError {
	return &revokedError{rank: g.rank, name: g.name(g.rank), cause: cause.Of(err)}
}

// Revoke makes the collectives in flight, and all later ones, fail on every
// member, with cause in their errors. It does not block.
func (g *Group) Revoke(cause error) {
	if cause == nil {
		cause = errors.New("no cause given")
	}
	g.mu.lock()
	defer g.mu.unlock()
	if !g.closed {
		g.fail(0, cause)
		g.resume()
	}
}

// Refuse takes the place of the caller's next collective, which it cannot do. That one and all later
// ones fail on every member, as after a wrong argument, and earlier ones go on. It returns the
// caller's own error, and does not block.
func (g *Group) Refuse(cause error) error {
	g.mu.lock()
	defer g.mu.unlock()
	if g.closed {
		return fabric.ErrClosed
	}
	g.fail(g.started+1, cause)
	g.resume()
	return g.failure(cause)
}

// RevokedElsewhere reports whether err is a revocation that another member made.
func RevokedElsewhere(err error) bool { return errors.As(err, new(*remoteCause)) }

// Err returns why the group was revoked, or nil if this member knows of no
// revocation. It makes no progress.
func (g *Group) Err() error {
	g.mu.lock()
	defer g.mu.unlock()
	return g.revocation.err
}

// revoked reports whether a collective is to fail.
func (g *Group) revoked(ticket uint64) bool { return ticket >= g.revocation.from }

// fail revokes the group for a failure of this member's. It tells every other
// itself, since any that might pass the word on may have left.
func (g *Group) fail(from uint64, cause error) {
	if !g.revoke(from, g.failure(cause)) {
		return
	}
	notices, err := g.control.NewRequest()
	if err != nil { // the endpoint is closed, which the others will see
		return
	}
	for d := 1; d < g.Size(); d++ {
		g.tell(d, notices)
	}
	g.revocation.leaving = append(g.revocation.leaving, notices)
}

// relay obeys a notice and passes it to a few members, in case its sender dies
// before it has told them all.
func (g *Group) relay(from uint64, cause *revokedError) {
	// A call of Revoke names no collective, whatever its cause.
	if g.revocation.err == nil && 0 < from && from <= g.ended && errors.Is(cause, ErrMismatch) {
		g.revocation.unreported = true // the neighbour has found it first
	}
	// The count keeps a member that never stops from filling memory with notices.
	if !g.revoke(from, cause) || g.revocation.relays == g.Size() {
		return
	}
	g.revocation.relays++
	notices, err := g.control.NewRequest()
	for d := 1; d < g.Size() && err == nil; d *= 2 {
		g.tell(d, notices)
	}
}

// revoke reports whether the revocation is news. Unless the caller runs the group's
// head, it must then resume.
func (g *Group) revoke(from uint64, err *revokedError) bool {
	r := &g.revocation
	if from >= r.from {
		return false
	}
	r.from = from
	if g.head != nil && g.revoked(g.head.ticket) {
		g.round.Cancel()
		g.offload.running = false
		g.delegate.drop()
	}
	g.openings.cancel(from)
	if r.err == nil {
		r.err, r.notice = err, encodeNotice(err)
		if g.onRevoke != nil {
			g.onRevoke(err)
		}
	}
	return true
}

// tell sends the notice to the member d ranks ahead. One that was lost is told too:
// only its link may have broken.
func (g *Group) tell(d int, notices fabric.Request) {
	to := &g.members[(g.rank+d)%g.Size()]
	if to.left { // its Close may still be waiting for an opening message, but nobody waits for it
		var err error
		if notices, err = g.control.NewRequest(); err != nil {
			return
		}
	}
	// This is refused only once the channel is closed.
	_ = g.control.Send(g.revocation.notice, fabric.SendOp{To: to.peer, Tag: uint64(g.id), Data: g.revocation.from, Request: notices})
}

// Flush sees off the news of this member's own failure, since a caller that has just
// got an error may never make progress again. A blocking collective does so by itself.
// It takes a second at most, and a few milliseconds once ctx has ended.
func (g *Group) Flush(ctx context.Context) {
	g.mu.lock()
	leaving := g.revocation.leaving
	g.revocation.leaving = nil
	g.mu.unlock()
	if late := awaitNotices(ctx, leaving); len(late) > 0 {
		g.mu.lock()
		defer g.mu.unlock()
		g.revocation.late = append(g.revocation.late, late...)
	}
}

// deliverNotices is the last Flush.
func (g *Group) deliverNotices() {
	r := &g.revocation
	g.mu.lock()
	leaving := slices.Concat(r.late, r.leaving)
	r.late, r.leaving = nil, nil
	g.mu.unlock()
	if len(awaitNotices(context.Background(), leaving)) > 0 {
		g.mu.lock()
		defer g.mu.unlock()
		r.overdue = true
	}
}

// awaitNotices returns those that did not leave in time.
func awaitNotices(ctx context.Context, leaving []fabric.Request) []fabric.Request {
	if len(leaving) == 0 {
		return nil
	}
	limit := noticeWait
	if ctx.Err() != nil {
		ctx, limit = context.Background(), lastNoticeWait
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return slices.DeleteFunc(leaving, func(notices fabric.Request) bool { return notices.Await(ctx) == nil })
}

func (r *revocation) noticesLeft() bool {
	pending := func(notices fabric.Request) bool { return !notices.Done() }
	return slices.ContainsFunc(r.leaving, pending) || slices.ContainsFunc(r.late, pending)
}

// leaveWord replaces overdue notices, which closing the channel cancels, with
// empty injects. Those outlive the channel and need no receive.
func (g *Group) leaveWord() {
	for rank, m := range g.members {
		if g.revocation.overdue && g.revocation.err != nil && rank != g.rank {
			// If there is no room, the member has an earlier notice on its way.
			_ = g.control.Send(nil, fabric.SendOp{To: m.peer, Tag: uint64(g.id), Data: g.revocation.from, Flags: fabric.Inject})
		}
	}
}

// listen posts the control channel's one receive, so there is always room for it.
// It takes the notices of earlier groups too, which could otherwise stay in their
// senders' queues for ever.
func (g *Group) listen() error {
	return g.control.Recv(g.revocation.inbox[:], fabric.RecvOp{Ignore: math.MaxUint64})
}

func (g *Group) handleControl(c fabric.Completion) {
	if c.Op != fabric.OpRecv && c.Err == nil {
		return
	}
	sender, ok := g.ranks[c.Peer]
	if c.Op != fabric.OpRecv {
		g.mu.lock()
		defer g.mu.unlock()
		g.handleLedger(&c, sender)
		return
	}
	ok = ok && c.Err == nil
	farewell := ok && c.Tag == farewellTag|uint64(g.id)
	g.mu.lock()
	if farewell {
		g.noteFarewell(sender, c.Data)
		g.resume()
	} else if ok && c.Tag == uint64(g.id) {
		err, ok := decodeNotice(g.revocation.inbox[:c.Len], g.Size())
		if !ok {
			err = &revokedError{rank: sender, cause: errors.New("it failed, and closed the group")}
		}
		err.name = g.name(err.rank)
		g.relay(c.Data, err)
		g.resume()
	} else if ok {
		g.handleLedger(&c, sender)
	}
	_ = g.listen() // fails only once the channel is closed
	g.mu.unlock()
	if farewell && g.onLeave != nil {
		g.onLeave(sender)
	}
}
