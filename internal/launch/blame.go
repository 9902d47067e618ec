package launch

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/local"
	"github.com/weft-fabric/weft/internal/pmiserver"
	"github.com/weft-fabric/weft/internal/pmiwire"
	"github.com/weft-fabric/weft/internal/waits"
)

// When one rank fails, those that lose it fail too, and often exit before it does.
// So the first failure that we see ends the job, but need not get the blame. Ranks
// that had begun to leave by then are spared for a while, to say why, and of all
// that fail without our doing the likeliest cause is named.

const (
	// together is the time within which news from two ranks may come in either order.
	together = 250 * time.Millisecond

	nobody = -1
)

// A failure says why a job ended early.
type failure struct {
	status int // to exit with, from 1 to 255
	reason string
	rank   int  // the one to blame, or nobody
	struck bool // by a signal that the loss of a peer does not bring about
}

// mayFollow reports whether f may come of losing a peer. A Go program then exits with 1, or panics with 2.
func (f *failure) mayFollow() bool { return f.rank != nobody && f.status <= 2 }

type rank struct {
	host       *host
	left       time.Time // when it first showed that it was leaving the job
	failing    bool      // it showed that by pmiwire.FailingKey
	abort      *failure
	unfinished bool // it joined, and did not finalize
	finalized  bool
	loss       *failure // under KeepGoing
	exited     bool
	ended      bool // by us
}

type blame struct {
	failure   *failure
	stranded  *failure // takes effect if the missing rank gives no better reason
	firstLoss *failure // under KeepGoing
	departed  int      // ranks that have shown that they are leaving
	quitters  []int    // ranks that exited with 0 by themselves, in that order
}

func (j *job) leave(r *rank) {
	if r.left.IsZero() {
		r.left = time.Now()
		j.departed++
	}
}

// name is how messages call a rank.
func (j *job) name(number int) string {
	if host := j.ranks[number].host.name; host != "" {
		return fmt.Sprintf("rank %d (on %s)", number, host)
	}
	return fmt.Sprint("rank ", number)
}

// watchPut sees each value before its rank has the answer, and so before all that follows from it.
func (j *job) watchPut(number int, key string, value []byte) (discard bool) {
	if strings.HasPrefix(key, waits.KeyPrefix) {
		j.post(func() { j.takeReport(number, key, value) })
		return true
	}
	if prefix, ok := strings.CutSuffix(key, strconv.Itoa(number)); ok && (prefix == pmiwire.FailingKey || prefix == pmiwire.FinishedKey) {
		j.post(func() {
			r := &j.ranks[number]
			r.failing = r.failing || prefix == pmiwire.FailingKey
			j.leave(r)
		})
	}
	return false
}

// fail ends the job, unless it is ending already.
func (j *job) fail(f *failure) {
	if j.failure != nil {
		return
	}
	j.failure = f
	var spared []int
	reprieve, grace := j.grace(failureGrace), j.grace(failureGrace)
	for number, r := range j.ranks {
		if !r.exited && (r.failing || r.abort != nil || f.mayFollow() && !r.left.IsZero()) {
			spared = append(spared, number)
			if r.failing {
				reprieve = j.grace(interruptGrace)
			}
		}
	}
	j.order(local.Order{Kind: local.End, Signal: unix.SIGTERM, Ranks: spared})

	// A signal to us brings a grace of its own.
	later := func(d time.Duration, f func()) {
		j.after(d, func() {
			if !j.interrupted {
				f()
			}
		})
	}
	later(grace, func() {
		var left []int
		for _, number := range spared {
			if !j.ranks[number].exited {
				left = append(left, number)
			}
		}
		if left == nil {
			j.finish()
			return
		}
		j.order(local.Order{Kind: local.End, Signal: unix.SIGKILL, Ranks: left})
		later(reprieve-grace, func() {
			j.order(local.Order{Kind: local.End, Signal: unix.SIGTERM})
			later(grace, j.finish)
		})
	})
}

// suspect takes the failure of a rank that we did not end.
func (j *job) suspect(f *failure) {
	if j.failure == nil {
		j.fail(f)
	} else if j.failure.rank == f.rank {
		if j.failure == j.stranded {
			j.failure = f
		}
	} else if j.failure.rank != nobody && j.likelier(f, j.failure) {
		j.failure = f
	}
}

// likelier reports whether a is a likelier cause than b, which we saw first.
func (j *job) likelier(a, b *failure) bool {
	ra, rb := &j.ranks[a.rank], &j.ranks[b.rank]
	switch {
	case a.struck && !b.struck:
		return ra.left.Before(rb.left.Add(together)) || !rb.failing
	case b.struck && !a.struck:
		return ra.left.Add(together).Before(rb.left) && ra.failing
	case ra.failing || rb.failing || a.status == b.status:
		return ra.left.Before(rb.left)
	}
	return b.status == 1 // the less common status is the cause
}

func (j *job) exited(e local.Event) {
	r := &j.ranks[e.Rank]
	j.leave(r)
	r.exited, r.ended = true, e.Ended
	j.server.Leave(e.Rank)
	f := &failure{status: e.Status.ExitStatus(), rank: e.Rank}
	f.reason = fmt.Sprintf("%s exited with status %d", j.name(e.Rank), f.status)
	if s := e.Status.Signal(); e.Status.Signaled() {
		f.status, f.struck = 128+int(s), s != unix.SIGABRT && s != unix.SIGPIPE
		f.reason = fmt.Sprintf("%s was killed by %s", j.name(e.Rank), unix.SignalName(s))
	}
	switch {
	case r.ended:
	case r.abort != nil:
		j.suspect(r.abort)
	case f.status != 0 && j.KeepGoing && j.failure == nil && j.stranded == nil:
		r.loss = f
		j.goOn(f)
	case f.status != 0:
		j.suspect(f)
	default:
		j.quitters = append(j.quitters, e.Rank)
		if j.stranded != nil && j.stranded.rank == e.Rank {
			j.fail(j.stranded)
		}
	}
}

// hostLost takes the blame from a rank that may have failed over the loss.
func (j *job) hostLost(h *host, err error) {
	f, hadRanks := &failure{status: 1, reason: err.Error(), rank: nobody}, false
	for number := range j.ranks {
		if r := &j.ranks[number]; r.host == h && !r.exited {
			r.exited, hadRanks = true, true
			j.server.Leave(number)
		}
	}
	switch {
	case j.failure == nil && j.KeepGoing && j.unready == 0:
		j.goOn(f)
	case j.failure == nil:
		j.fail(f)
	case hadRanks && j.failure.mayFollow():
		j.failure = f
	default:
		j.say(f.reason)
	}
}

// goOn takes a failure that does not end the job.
func (j *job) goOn(f *failure) {
	j.say(f.reason)
	if j.firstLoss == nil {
		j.firstLoss = f
	}
}

// outcome is the failure of a job that went on to its end: that of the lowest rank that closed the
// world in good order or, if none did, the first.
func (j *job) outcome() *failure {
	for _, r := range j.ranks {
		if r.finalized && !r.failing {
			return r.loss
		}
	}
	return j.firstLoss
}

// served takes the end of a rank's talk with the server.
func (j *job) served(number int, err error) {
	var abort *pmiserver.AbortError
	var stranded *pmiserver.StrandedError
	r := &j.ranks[number]
	f := &failure{status: 1, reason: fmt.Sprintf("%s %v", j.name(number), err), rank: number}
	switch {
	case err == nil: // its exit status will tell
		if r.finalized = j.server.Joined(number); r.finalized {
			j.leave(r)
		}
	case errors.Is(err, pmiserver.ErrUnfinished):
		j.leave(r)
		r.unfinished = true
	case errors.As(err, &abort):
		j.leave(r)
		r.abort, f.status = f, max(int(uint8(abort.Status)), 1)
		if j.failure != nil && j.failure.rank == number {
			j.failure = f // its exit overtook its request
		} else if j.failure == nil || r.exited && !r.ended {
			j.suspect(f)
		}
	case errors.As(err, &stranded):
		if f.rank = stranded.Missing; j.ranks[f.rank].exited {
			j.fail(f)
		} else if j.stranded == nil {
			j.stranded = f
			j.after(failureGrace, func() { j.fail(f) })
		}
	default:
		j.fail(f)
		j.leave(r)
	}
}

// verdict returns the status and the reason, to which it adds a rank that may be
// the true cause, although it has not failed.
func (j *job) verdict() (int, string) {
	f := j.failure
	if f == nil {
		if f = j.outcome(); f != nil {
			return f.status, "the job has failed: " + f.reason
		}
		return 0, ""
	} else if f.rank == nobody {
		return f.status, f.reason
	}
	for number, r := range j.ranks {
		if r.failing && r.ended && r.left.Before(j.ranks[f.rank].left) {
			return f.status, fmt.Sprintf("%s, after %s began to fail; that rank was ended before it said why, so raise --grace", f.reason, j.name(number))
		}
	}
	// Alone this is no failure, since no rank may have needed it any more.
	for _, number := range j.quitters {
		if j.ranks[number].unfinished && number != f.rank && j.ranks[number].abort == nil {
			return f.status, fmt.Sprintf("%s, after %s exited without closing the world (no PMI finalize)", f.reason, j.name(number))
		}
	}
	return f.status, f.reason
}
