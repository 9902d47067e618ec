package comm

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/waits"
	"github.com/weft-fabric/weft/pmi"
)

// A rank says what it waits for: on a signal, after a long wait, or when a rank that waits for
// it asks. It prints that, and gives it to the launcher, which may put the reports together.

const (
	reportSignal = unix.SIGUSR1
	// askedInterval is the least time between a report and one that was only asked for. It also
	// ends the asking among ranks that wait for each other.
	askedInterval = time.Second
	// settleTime tells a rank that waits from one that is only seen in a call.
	settleTime = 100 * time.Millisecond
	maxGuesses = 64 // ranks that are asked for a wait that does not know whom it is for
)

// A reporter is the job's goroutine for that. It also hears of an abort where no launcher ends the process.
type reporter struct {
	asked         chan struct{}
	quit, stopped chan struct{}
	closing       atomic.Pointer[int] // see closeAwaits

	// These are the goroutine's own.
	job     *job
	count   int
	last    time.Time
	printed string
}

func (r *reporter) start(j *job, after time.Duration) {
	r.job, r.quit, r.stopped = j, make(chan struct{}), make(chan struct{})
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, reportSignal)
	go func() {
		defer close(r.stopped)
		defer signal.Stop(signals)
		r.serve(signals, after)
	}()
}

func (r *reporter) serve(signals <-chan os.Signal, after time.Duration) {
	var looks <-chan time.Time
	var aborted <-chan struct{}
	if after > 0 {
		looks = time.Tick(min(max(after/8, time.Millisecond), time.Second))
	}
	if r.job.launcher != nil {
		aborted = r.job.launcher.Aborted()
	}
	for {
		select {
		case <-r.quit:
			return
		case <-aborted:
			aborted = nil
			r.job.obeyAbort(r.job.launcher.AbortStatus())
		case <-signals:
			r.report(time.Since(r.last) > askedInterval)
		case <-looks:
			if r.job.observer.overdue(after) {
				r.report(time.Since(r.last) > after+askedInterval)
			}
		case <-r.asked:
			if time.Since(r.last) > askedInterval {
				r.report(false)
			}
		}
	}
}

func (r *reporter) ask() {
	select {
	case r.asked <- struct{}{}:
	default:
	}
}

// closeAwaits notes the rank that the world's Close needs for the profile, or AnyRank in its other steps.
func (r *reporter) closeAwaits(rank int) { r.closing.Store(&rank) }

// reportJoining stands in for the reporter while there is no world to ask. It only prints, since the
// launcher takes no value from a rank that is in its barrier.
func (j *job) reportJoining(after time.Duration) (stop func()) {
	signals, quit := make(chan os.Signal, 1), make(chan struct{})
	signal.Notify(signals, reportSignal)
	go func() {
		defer signal.Stop(signals)
		for overdue := time.After(cmp.Or(after, forever)); ; {
			select {
			case <-quit:
				return
			case <-signals:
			case <-overdue:
			}
			fmt.Fprint(os.Stderr, &waits.Report{Rank: j.rank, Calls: []string{"comm.Join"}, Waits: []waits.Wait{{What: "the ranks that have not joined"}}})
		}
	}()
	return func() { close(quit) }
}

func (r *reporter) stop() {
	close(r.quit)
	<-r.stopped
}

// report prints what it has printed before only if again is set.
func (r *reporter) report(again bool) {
	j := r.job
	report, before := j.state(), j.activity()
	j.askAwaited(report)
	select {
	case <-r.quit:
	case <-time.After(settleTime):
	}
	report = j.state()
	report.Moving = j.activity() != before
	if text := report.String(); again || text != r.printed {
		r.printed = text
		fmt.Fprint(os.Stderr, text)
	}
	r.count, r.last = r.count+1, time.Now()
	value, _ := json.Marshal(report) // it has only strings and numbers
	for ; len(value) > pmi.MaxValueSize && len(report.Waits) > 0; value, _ = json.Marshal(report) {
		report.Waits, report.Unmatched = report.Waits[:len(report.Waits)/2], nil
	}
	if key := waits.Key(j.rank, r.count); j.runner.local != nil {
		j.runner.local.collect(key, value)
	} else if j.launcher != nil {
		_ = j.putWithin(launcherWait, key, value) // it has been printed
	}
}

func (j *job) askAwaited(report *waits.Report) {
	var ranks []int
	for _, w := range report.Waits {
		if len(report.Calls) > 0 && (!w.Guess || len(w.Ranks) <= maxGuesses) {
			ranks = append(ranks, w.Ranks...)
		}
	}
	slices.Sort(ranks)
	for _, rank := range slices.Compact(ranks) {
		if j.cards[rank].revision > firstRevision {
			j.ep.tell(j.peers[rank], pleaseReport, 0, uint32(j.rank))
		}
	}
}

// activity rises with the program's own messages and collectives, and with little else.
func (j *job) activity() (n uint64) {
	if j.oneGoroutine {
		return 0
	}
	for _, c := range j.slots.comms() {
		n += c.group.Started()
	}
	for _, ep := range j.slots.allEndpoints() {
		stats := ep.Stats()
		n += stats.Recvs - ep.served.Load() + stats.BytesSent + stats.RemoteAccesses
	}
	return n
}
