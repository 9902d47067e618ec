package comm

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
	"github.com/weft-fabric/weft/internal/waits"
)

// This file finds out what a rank waits for, for report.go.

// maxListed bounds the posts, and the unmatched messages, that a report lists for each communicator.
const maxListed = 16

func (j *job) state() *waits.Report {
	r := &waits.Report{Rank: j.rank}
	if r.Calls, r.Place = j.whereabouts(); len(r.Calls) == 0 && j.endings.selecting() {
		r.Calls = []string{"a select on Request.Ready, perhaps at " + cmp.Or(r.Place, "an unknown place")}
	}
	if j.oneGoroutine {
		r.Notes = append(r.Notes, "can say no more with CQ.SingleGoroutine; set WEFT_REPORT_AFTER, which turns that off")
		return r
	}
	comms := j.slots.comms()
	slices.SortFunc(comms, func(a, b *Comm) int { return cmp.Compare(a.id, b.id) })
	for _, c := range comms {
		c.addState(r)
	}
	if rank := j.reporter.closing.Load(); rank != nil && len(r.Waits) == 0 {
		r.Waits = append(r.Waits, j.closingWait(*rank))
	}
	return r
}

func (j *job) closingWait(rank int) waits.Wait {
	if rank != AnyRank {
		return waits.Wait{What: fmt.Sprintf("the Close of rank %d, for the profile", rank), Ranks: []int{rank}}
	}
	w := waits.Wait{What: "the progress of other ranks, or their part in its last collective", Guess: true}
	for rank, peer := range j.peers {
		if info, _ := j.ep.PeerInfo(peer); rank != j.rank && info.Err == nil {
			w.Ranks = append(w.Ranks, rank)
		}
	}
	return w
}

func (c *Comm) addState(r *waits.Report) {
	if w, ok := c.collectiveWait(); ok {
		r.Waits = append(r.Waits, w)
	}
	c.mu.Lock()
	for _, m := range c.probes {
		r.Waits = append(r.Waits, c.waitFor(m, "a message"))
	}
	c.mu.Unlock()
	inspector, ok := c.channel.(fabric.Inspector)
	if !ok {
		r.Notes = []string{"cannot list its messages over this provider"}
		return
	}
	backlog := inspector.Backlog(maxListed)
	for _, p := range backlog.Posts {
		m := c.messageOf(p.Op, p.Peer, p.Tag, p.Data)
		if p.Ignore != 0 {
			m.tag = AnyTag
		}
		switch {
		case p.Op != fabric.OpSend && p.Op != fabric.OpRecv:
			r.Waits = append(r.Waits, waits.Wait{What: "an access to the window of " + c.name(m.rank), Ranks: []int{c.WorldRank(m.rank)}})
		case m.tag > MaxTag:
			r.Waits = append(r.Waits, waits.Wait{What: "the part of " + c.name(m.rank) + " in Shrink", Ranks: []int{c.WorldRank(m.rank)}})
		default:
			r.Waits = append(r.Waits, c.waitFor(m, fmt.Sprintf("a %v of %d %v", m.op, m.elem.Count(p.Size), m.elem)))
		}
	}
	for _, seen := range backlog.Unmatched {
		if m := c.messageOf(fabric.OpRecv, seen.From, seen.Tag, seen.Data); seen.Tag>>32 == uint64(c.id) && m.tag <= MaxTag {
			r.Unmatched = append(r.Unmatched, fmt.Sprintf("%d %v %s", m.elem.Count(seen.Size), m.elem, c.describe(m)))
		}
	}
	if backlog.More > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("has %d more such posts and messages", backlog.More))
	}
}

// messageOf undoes post.
func (c *Comm) messageOf(op fabric.Op, peer fabric.Peer, tag, data uint64) message {
	rank, known := c.ranks[peer]
	if !known {
		rank = AnyRank
	}
	return message{op, element.Type(data), rank, int(uint32(tag))}
}

func (c *Comm) waitFor(m message, what string) waits.Wait {
	w := waits.Wait{What: what + " " + c.describe(m), Ranks: []int{c.WorldRank(m.rank)}}
	if m.rank == AnyRank {
		w.Ranks, w.Guess = c.others(), true
	}
	return w
}
