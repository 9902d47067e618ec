package launch

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/local"
)

// passedOn are the signals that the ranks get from us. They are in a process
// group of their own, so that one from the terminal reaches them just once.
var passedOn = []os.Signal{
	unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT,
	unix.SIGUSR1, unix.SIGUSR2, unix.SIGTSTP, unix.SIGCONT,
}

const (
	// echoTime is how long after a signal another is taken for the same request. timeout(1)
	// signals us and then our group, and a wrapper may pass on a Ctrl-C that we got too.
	echoTime = 500 * time.Millisecond
	// pauseTime is how long we wait for the hosts to pass on SIGTSTP, before we stop.
	pauseTime = time.Second
)

// An interruption is what signals and the timeout have done to a job.
type interruption struct {
	interrupted bool
	signalled   time.Time // when the first signal came that ends the job
	impatient   bool      // a second one came
	pausing     bool      // we stop when the hosts have passed on SIGTSTP
}

func (j *job) listenForSignals() {
	signals := make(chan os.Signal, 8)
	for _, s := range passedOn {
		if s != unix.SIGHUP || !signal.Ignored(s) { // as nohup leaves it
			signal.Notify(signals, s)
		}
	}
	go func() {
		for s := range signals {
			at := time.Now()
			j.post(func() { j.passOn(s.(syscall.Signal), at) })
		}
	}()
}

func (j *job) passOn(s syscall.Signal, at time.Time) {
	switch {
	case s == unix.SIGUSR1 || s == unix.SIGUSR2 || s == unix.SIGCONT:
		j.pausing = j.pausing && s != unix.SIGCONT
		j.order(local.Order{Kind: local.Pass, Signal: s})
	case s == unix.SIGTSTP:
		j.pausing = true
		for _, h := range j.hosts {
			h.paused = h.finished || !h.ready
		}
		j.order(local.Order{Kind: local.Pass, Signal: s})
		j.after(pauseTime, j.stop)
	case j.signalled.IsZero():
		j.signalled = at
		j.interrupt(s, &failure{status: 128 + int(s), reason: "the job was ended by " + unix.SignalName(s), rank: nobody})
	case at.Sub(j.signalled) > echoTime && !j.impatient:
		j.impatient = true
		j.killAll()
	}
}

// killAll waits for no filter, and hardly for a host that does not answer.
func (j *job) killAll() {
	j.finishing = true
	j.order(local.Order{Kind: local.Finish})
	j.after(hangUpTime, j.hangUp)
}

func (j *job) hostPaused(h *host) {
	h.paused = true
	if !slices.ContainsFunc(j.hosts, func(h *host) bool { return !h.paused }) {
		j.stop()
	}
}

func (j *job) stop() {
	if j.pausing {
		j.pausing = false
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	}
}

// interrupt ends the job with a signal to every rank. An earlier failure stays the reason.
func (j *job) interrupt(s syscall.Signal, f *failure) {
	if j.failure == nil {
		j.failure = f
	}
	j.interrupted = true
	j.order(local.Order{Kind: local.End, Signal: s})
	j.after(j.grace(interruptGrace), func() {
		j.finish()
		j.order(local.Order{Kind: local.Finish, Linger: failureGrace})
		// Filters that wait for a reader who takes nothing would keep us for ever.
		j.after(2*failureGrace, j.killAll)
	})
}
