package engine

import (
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// One large eager message can spend half of the window, which makes its credit due at once.
// Where a send costs a system call, that credit frame would hold up the caller's answer. So
// the credit waits for the answer to carry it, but only until the next poll.

type deferredCredit struct {
	progress.Output
	flow  *flow
	sends uint64 // to the peer, when its last such message came
}

// deferCredit follows such a message, and reports whether it left the credit for later. It does
// if this side has been answering, and has the credit for an answer of the same size.
func (f *flow) deferCredit(size int) bool {
	l := f.link
	if !l.out.burst.Costly() {
		return false
	}
	if f.deferred == nil {
		f.deferred = &deferredCredit{flow: f}
		f.deferred.Owner = f.deferred
	}
	answered := f.deferred.sends != l.peer.traffic.Sends
	f.deferred.sends = l.peer.traffic.Sends
	if !answered || !f.credit.Has(credit.Bytes, credit.Cost(size)) || !l.loop.MayDefer() {
		return false
	}
	l.loop.DeferFlush(&f.deferred.Output)
	return true
}

// Flush and InBurst implement [progress.Flusher].
func (d *deferredCredit) Flush()        { d.flow.account.Repay() }
func (d *deferredCredit) InBurst() bool { return false }
