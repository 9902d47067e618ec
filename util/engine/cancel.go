package engine

import (
	"fmt"
	"iter"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/match"
)

// An opIndex finds the operations of one channel number by their context, and its
// posted receives by their sender. Posts pay nothing for it: a search first adds
// the operations that have come since the last, which are at the ends of their lists.
type opIndex struct {
	byContext container.Groups[contextKey, operation]
	bySender  container.Groups[fabric.Peer, operation]
	newest    [2]match.Place // of the tagged and the untagged receives, at the last search
}

type contextKey struct {
	ch      *channel
	context uint64
}

type indexEntry struct {
	inContext, inSender container.Node[operation]
	sender              fabric.Peer // or AnyPeer if it is not in bySender
}

// lists returns all the operations of a channel number, each list from its newest.
func (s *space) lists() [3]iter.Seq[*operation] { return s.listsAfter([2]match.Place{}) }

// listsAfter is lists without the posted receives up to the given places.
func (s *space) listsAfter(after [2]match.Place) [3]iter.Seq[*operation] {
	return [...]iter.Seq[*operation]{s.tagged.Receives.BackwardTo(after[0]), s.untagged.Receives.BackwardTo(after[1]), s.underway.Backward()}
}

func (s *space) updateIndex() {
	seen := s.index.newest
	s.index.newest = [...]match.Place{s.tagged.Receives.Newest(), s.untagged.Receives.Newest()}
	if last := s.underway.Last(); seen != s.index.newest || last != nil && last.index == nil {
		s.indexAfter(seen)
	}
}

func (s *space) indexAfter(seen [2]match.Place) {
	for _, list := range s.listsAfter(seen) {
		for o := range list {
			if o.index != nil {
				break
			}
			s.index.add(o)
		}
	}
}

func (x *opIndex) add(o *operation) {
	o.ch.ep.searchSteps++
	o.index, o.plain = new(indexEntry), false
	o.index.inContext.Owner, o.index.inSender.Owner = o, o
	x.byContext.Add(contextKey{o.ch, o.context}, &o.index.inContext)
	if o.state == opPosted && o.peer != fabric.AnyPeer {
		o.index.sender = o.peer
		x.bySender.Add(o.peer, &o.index.inSender)
	}
}

// unindex is called whenever an operation leaves one of those lists.
func (o *operation) unindex() {
	if o.index != nil {
		o.ch.space.index.remove(o)
	}
}

func (x *opIndex) remove(o *operation) {
	x.byContext.Remove(contextKey{o.ch, o.context}, &o.index.inContext)
	if o.index.sender != fabric.AnyPeer {
		x.bySender.Remove(o.index.sender, &o.index.inSender)
	}
	o.index = nil
}

// receivesFrom returns the posted receives that name a peer, in the order of posting.
func (ep *endpoint) receivesFrom(p fabric.Peer) (ops []*operation) {
	for ch := range ep.channels() {
		if s := ch.space; ch == s.owner || s.owner == nil { // number 0 may have two channels
			s.updateIndex()
			ops = s.index.bySender.Append(ops, p)
		}
	}
	slices.SortStableFunc(ops, byAge)
	return ops
}

// operations returns those of the channel's that keep accepts.
func (ch *channel) operations(keep func(*operation) bool) (ops []*operation) {
	for _, list := range ch.space.lists() {
		for o := range list {
			if o.ch == ch && keep(o) {
				ops = append(ops, o)
			}
		}
	}
	return ops
}

func (ch *channel) Cancel(context uint64) error {
	ch.loop.Lock()
	defer ch.loop.Unlock()
	if ch.closed {
		return failure("cancel", fabric.ErrClosed)
	}
	ch.space.updateIndex()
	ops := ch.space.index.byContext.Append(nil, contextKey{ch, context})
	if len(ops) == 0 {
		return failure("cancel", fmt.Errorf("%w: none with context %d is pending", fabric.ErrNotFound, context))
	}
	cancelAll(ops)
	return nil
}

// cancelAll goes from the newest to the oldest, so that the end of one never
// starts another.
func cancelAll(ops []*operation) {
	slices.SortStableFunc(ops, byAge)
	for _, o := range slices.Backward(ops) {
		switch {
		case o.state == opFree || o.state == opRetired || o.canceled:
		case o.state == opPosted || o.state == opDiscarding:
			o.withdraw(fabric.ErrCanceled)
		case o.state == opMailing:
			o.ch.ep.datagrams.endSend(o, fabric.ErrCanceled)
		case o.state == opParked || o.state == opQueued || o.state == opArmed:
			o.complete(fabric.ErrCanceled)
		default:
			o.link.cancel(o)
		}
	}
}
