package coll

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// The ledger does the work of the opening messages (see opening.go) in a group that has no
// member of the first release. Each member still shows the next rank the signature of
// every collective, but many in one message, so that a quick series of them pays nothing.
//
// A collective without a root that succeeds has proved that all agree, and is not shown.
//
// Members that disagree may wait for each other for ever. So one whose wait gets long asks for
// all signatures up to its collective. Each member passes that on, with its own, round the ring.

const (
	// ledgerBatch signatures, and the ticket of the first, fit in the control channel's receive.
	ledgerBatch = noticeSize/8 - 1
	// A collective with a root can succeed though members disagree. So it is shown at
	// once, unless another was this recently.
	ledgerDelay = time.Millisecond
)

// These are added to the group's ID. The data of either is the ticket that is asked for.
const (
	signaturesTag = 2 << 32 // to the next rank
	reminderTag   = 3 << 32 // to the previous
)

type ledger struct {
	own     [2 * maxUnchecked]signature // by ticket
	theirs  []signature                 // the previous rank's, from checked+1 on
	blind   bool                        // no more of those can be waited for
	shownAt time.Time                   // one with a root

	// Each of these is the ticket of the last collective that:
	begun    uint64 // has begun here
	rooted   uint64 // has begun here, and has a root
	shown    uint64 // need not be shown to the next rank any more
	checked  uint64 // need not be compared with the previous rank's any more
	asked    uint64 // some member has asked about
	passedOn uint64 // the next rank was asked about
	worried  uint64 // had begun when a wait here got long
	reminded uint64 // the previous rank was asked about

	message [noticeSize]byte
}

func (l *ledger) at(ticket uint64) *signature { return &l.own[ticket%uint64(len(l.own))] }

func (l *ledger) rootsChecked() bool { return l.checked >= l.rooted || l.blind }

// mayBegin is asked when a collective is about to begin. One without a root needs the
// previous rank anyway, so it does not run ahead, and no earlier disagreement gets past it.
func (g *Group) mayBegin(op *operation) bool {
	l, hasRoot := g.ledger, op.shape.signature.kind().hasRoot()
	if l == nil {
		return len(g.openings.unchecked) == 0 || hasRoot && len(g.openings.unchecked) < maxUnchecked
	}
	if !hasRoot && l.shown < l.rooted {
		g.show()
	}
	if !hasRoot && !l.rootsChecked() || l.begun-l.checked >= maxUnchecked && !l.blind {
		return false
	}
	l.begun, *l.at(op.ticket) = op.ticket, op.shape.signature
	due := l.begun-l.shown == ledgerBatch || l.asked > l.passedOn
	if hasRoot {
		l.rooted = l.begun
		if time.Since(l.shownAt) > ledgerDelay {
			due, l.shownAt = true, time.Now()
		}
	}
	if due {
		g.show()
	}
	if len(l.theirs) > 0 {
		g.compare()
	}
	return true
}

// show sends the next rank the signatures that it lacks, and passes on what has been asked.
func (g *Group) show() {
	l := g.ledger
	b := binary.LittleEndian.AppendUint64(l.message[:0], l.shown+1)
	for ; l.shown < l.begun; l.shown++ {
		b = binary.LittleEndian.AppendUint64(b, uint64(*l.at(l.shown + 1)))
	}
	l.passedOn = min(l.asked, l.begun)
	g.sendLedger(g.next(), signaturesTag, l.passedOn, b)
}

func (g *Group) sendLedger(rank int, tag, ticket uint64, payload []byte) {
	if to := &g.members[rank]; to.lost == nil {
		op := fabric.SendOp{To: to.peer, Tag: tag | uint64(g.id), Data: ticket, Flags: fabric.Inject}
		if errors.Is(g.control.Send(payload, op), fabric.ErrAgain) {
			g.sendWhenThereIsRoom(payload, op)
		}
	}
}

func (g *Group) askUpTo(ticket uint64) {
	l := g.ledger
	l.asked = max(l.asked, ticket)
	if l.passedOn < min(l.asked, l.begun) {
		g.show()
	}
}

// worries reports whether worry has anything to do for the head.
func (g *Group) worries() bool {
	l := g.ledger
	return l != nil && (l.worried < l.begun || l.reminded < l.begun && l.begun < g.head.ticket)
}

// worry is for a head that has had to wait for long, or that may.
func (g *Group) worry() {
	if !g.worries() {
		return
	}
	l := g.ledger
	l.worried = l.begun
	g.askUpTo(l.begun)
	if l.begun < g.head.ticket {
		g.remind()
	}
}

// remind asks the previous rank itself. That makes a link, whose loss ends the wait.
func (g *Group) remind() {
	if l := g.ledger; l.reminded < l.begun {
		l.reminded = l.begun
		g.sendLedger(g.previous(), reminderTag, l.begun, nil)
	}
}

// closeLedger shows all, and asks for what Close will wait for.
func (g *Group) closeLedger() {
	if l := g.ledger; l != nil {
		if l.shown < l.begun {
			g.show()
		}
		if g.unchecked() {
			g.remind()
		}
	}
}

// handleLedger takes a completion of the control channel, which may be the ledger's.
func (g *Group) handleLedger(c *fabric.Completion, rank int) {
	l := g.ledger
	switch tag := c.Tag ^ uint64(g.id); {
	case l == nil:
		return
	case c.Op == fabric.OpSend && tag == reminderTag:
		l.blind = l.blind || c.Err != nil
	case c.Op != fabric.OpRecv || c.Err != nil:
		return
	case tag == reminderTag && rank == g.next():
		g.askUpTo(c.Data)
	case tag == signaturesTag && rank == g.previous() && c.Len >= 8:
		l.add(g.revocation.inbox[:c.Len&^7], g.Size())
		g.compare()
		g.askUpTo(c.Data)
	}
	g.resume()
}

// agreed notes that all members are known to agree up to a ticket.
func (l *ledger) agreed(ticket uint64) {
	if len(l.theirs) > 0 && ticket > l.checked {
		l.theirs = slices.Delete(l.theirs, 0, int(min(uint64(len(l.theirs)), ticket-l.checked)))
	}
	l.checked, l.shown = max(l.checked, ticket), max(l.shown, ticket)
}

// add takes the previous rank's signatures. No member can be further ahead than all the
// others allow together, unless one of them is blind.
func (l *ledger) add(b []byte, members int) {
	ticket := binary.LittleEndian.Uint64(b)
	if ticket-1 <= l.begun && ticket-1 > l.checked+uint64(len(l.theirs)) {
		l.agreed(ticket - 1) // it has succeeded there, in one without a root
	}
	if ticket > l.checked+uint64(len(l.theirs))+1 || len(l.theirs) > members*maxUnchecked {
		l.blind = true
		return
	}
	for s := range slices.Chunk(b[8:], 8) {
		if ticket > l.checked+uint64(len(l.theirs)) {
			l.theirs = append(l.theirs, signature(binary.LittleEndian.Uint64(s)))
		}
		ticket++
	}
}

func (g *Group) compare() {
	l := g.ledger
	if l.begun-l.checked > uint64(len(l.own)) {
		return
	}
	n := min(len(l.theirs), int(l.begun-l.checked))
	for _, theirs := range l.theirs[:n] {
		l.checked++
		if own := *l.at(l.checked); theirs != own && !g.revoked(l.checked) {
			g.revocation.unreported = g.revocation.err == nil
			g.fail(l.checked, g.disagreement(g.previous(), theirs, own))
		}
	}
	l.theirs = slices.Delete(l.theirs, 0, n)
}

// unchecked reports whether a collective that may have succeeded still awaits its check.
func (g *Group) unchecked() bool {
	if l := g.ledger; l != nil {
		return !l.rootsChecked() && g.revocation.err == nil
	}
	return len(g.openings.unchecked) > 0
}
