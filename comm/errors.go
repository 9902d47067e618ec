package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/cause"
	"github.com/weft-fabric/weft/internal/element"
	"github.com/weft-fabric/weft/internal/waits"
)

// This file words the errors. They name ranks of the world and tags, and never the fabric's handles.

// Kinds of failure, for [errors.Is]. See also those of package [fabric].
var (
	// ErrRevoked reports a communicator in which some rank has failed.
	ErrRevoked = coll.ErrRevoked
	// ErrMismatch reports ranks that disagree on a collective, or on the element
	// type of a message.
	ErrMismatch = coll.ErrMismatch
)

func invalid(format string, args ...any) error { // any: as in fmt
	return fmt.Errorf("%w: %s", fabric.ErrInvalid, fmt.Sprintf(format, args...))
}

// failed is the error of a call that consists of others.
func failed(op string, err error) error {
	if err == nil {
		return nil
	}
	return &fabric.OpError{Op: op, Err: cause.Of(err)}
}

// refusal is the error of a transfer that did not start.
func refusal(op fabric.Op, err error) error { return failed(opName(op), err) }

func opName(op fabric.Op) string {
	switch op {
	case fabric.OpRead:
		return "get"
	case fabric.OpWrite:
		return "put"
	case fabric.OpAtomic:
		return "accumulate"
	}
	return op.String()
}

// name is what errors call a rank.
func (c *Comm) name(rank int) string {
	if world := c.partner(rank).worldRank; world != rank {
		return fmt.Sprintf("world rank %d (%d in its communicator)", world, rank)
	} else if c.slot != worldSlot {
		return fmt.Sprintf("world rank %d", rank)
	}
	return fmt.Sprintf("rank %d", rank)
}

// nameAll is name for several. It needs the ranks of the world, in order.
func (c *Comm) nameAll(worldRanks []int) string {
	if c.slot == worldSlot {
		return waits.Ranks(worldRanks)
	}
	return "world " + waits.Ranks(worldRanks)
}

// others returns the world ranks of all the other ranks that have not gone, in order.
func (c *Comm) others() (worldRanks []int) {
	for rank := range c.Size() {
		if p := c.partner(rank); rank != c.Rank() && p.gone.Load() == nil {
			worldRanks = append(worldRanks, p.worldRank)
		}
	}
	slices.Sort(worldRanks)
	return worldRanks
}

// describe says whom a transfer is with, such as "from rank 0 with tag 7".
func (c *Comm) describe(m message) string {
	who, tag := "any rank", "any tag"
	if m.rank != AnyRank {
		who = c.name(m.rank)
	} else if others := c.others(); len(others) > 0 {
		who += " (" + c.nameAll(others) + ")"
	}
	if m.tag != AnyTag {
		tag = fmt.Sprintf("tag %d", m.tag)
	}
	switch m.op {
	case fabric.OpSend:
		return "to " + who + " with " + tag
	case fabric.OpRecv:
		return "from " + who + " with " + tag
	}
	return fmt.Sprintf("at offset %d in the window of %s", m.tag, who)
}

// failure is the error of a transfer. Others may be waiting for what this
// rank would have done next, so the loss of its peer revokes the communicator.
// If this rank is closing, they learn that instead.
func (c *Comm) failure(m message, err error) error {
	err = cause.Of(err)
	if errors.Is(err, fabric.ErrPeerLost) && !errors.Is(err, ErrRevoked) && !c.closed.Load() {
		c.group.Revoke(err)
		err = fmt.Errorf("%w by %s: %w", ErrRevoked, c.name(c.Rank()), err)
	}
	return &fabric.OpError{Op: opName(m.op), Err: fmt.Errorf("%s: %w", c.describe(m), err)}
}

// misfit is the error of a message that was of another type than its buffer, or too long.
func (c *Comm) misfit(wanted element.Type, s Status, result *fabric.Completion) error {
	err := fmt.Errorf("%w: it has %d %v, and the buffer holds %d", fabric.ErrTruncated, s.Count, wanted, wanted.Count(result.Len))
	if sent := element.Type(result.Data); sent != wanted {
		err = fmt.Errorf("%w: %s sent %v, and the buffer holds %v", ErrMismatch, c.name(s.Rank), sent, wanted)
	}
	return c.failure(message{fabric.OpRecv, wanted, s.Rank, s.Tag}, err)
}

// explain returns the true cause of a transfer's error.
func (c *Comm) explain(ctx context.Context, t *transfer, results []fabric.Completion, err error) error {
	result := &results[max(0, slices.IndexFunc(results, func(r fabric.Completion) bool { return r.Err != nil }))]
	gone, canceled := c.whyGone(t.partner), errors.Is(result.Err, fabric.ErrCanceled)
	switch {
	case gone != nil && (canceled || t.partner.left.Load() && errors.Is(err, fabric.ErrPeerLost)):
		return gone
	case gone != nil && errors.Is(result.Err, fabric.ErrUnconfirmed):
		return fmt.Errorf("%w: %w", gone, fabric.ErrUnconfirmed)
	case canceled && ctx.Err() != nil: // by WaitAll
		return ctx.Err()
	case errors.Is(err, fabric.ErrPeerLost):
		return c.loss(c.ranks[result.Peer], err)
	case errors.Is(err, fabric.ErrBadKey): // an endpoint closes its regions before it says goodbye
		return fmt.Errorf("%s: %w: it has closed its window, or is leaving the job", c.name(t.rank), fabric.ErrPeerLost)
	}
	return err
}

// loss words the end of the link to a rank.
func (c *Comm) loss(rank int, err error) error {
	if errors.Is(err, fabric.ErrPeerClosed) {
		return fmt.Errorf("%s left the job: %w", c.name(rank), cause.Of(err))
	}
	return fmt.Errorf("%s: %w", c.name(rank), cause.Of(err))
}

// renamed words an error from closing the job's endpoints, with the ranks that it is about.
func (j *job) renamed(err error) error {
	if ranks := j.ranksIn(err); len(ranks) > 0 {
		slices.Sort(ranks)
		err = fmt.Errorf("%s: %w", waits.Ranks(slices.Compact(ranks)), err)
	}
	return failed("close", err)
}

func (j *job) ranksIn(err error) (ranks []int) {
	switch e := err.(type) { //nolint:errorlint // errors.As would find only the first
	case *fabric.OpError:
		if rank := slices.Index(j.peers, e.Peer); rank >= 0 {
			return []int{rank}
		}
		return j.ranksIn(e.Err)
	case interface{ Unwrap() error }:
		return j.ranksIn(e.Unwrap())
	case interface{ Unwrap() []error }:
		for _, part := range e.Unwrap() {
			ranks = append(ranks, j.ranksIn(part)...)
		}
	}
	return ranks
}
