package progress

import "time"

// A Flusher has bytes to hand to a transport.
type Flusher interface {
	Flush()
	// InBurst reports whether they should wait for more, until the next poll.
	InBurst() bool
}

// An Output is the place of one Flusher in its loop's lists.
type Output struct {
	Owner           Flusher
	dirty, deferred bool
}

// Deferred reports whether the next poll will flush the output.
func (o *Output) Deferred() bool { return o.deferred }

// FlushSoon has an output flushed before the lock is released.
func (l *Loop) FlushSoon(o *Output) {
	l.AssertLocked()
	if !o.dirty {
		o.dirty, l.unsettled = true, true
		l.dirty = append(l.dirty, o)
	}
}

// DeferFlush leaves an output for the next poll.
func (l *Loop) DeferFlush(o *Output) {
	if !o.deferred {
		if len(l.deferred) == 0 && !l.manual {
			l.deferredAt = l.Now()
		}
		o.deferred = true
		l.deferred = append(l.deferred, o)
		l.WakePoller()
	}
}

// With automatic progress, what is deferred must leave in about a millisecond even if
// its sender goes on to compute. That takes a thread for the background goroutine. Where
// Go has only one, a sender must first show that it polls between its bursts.
const (
	lateFlush   = 3 * time.Millisecond // shows that there was no thread to spare
	cautiousFor = time.Second
	steadyRun   = 32 // bursts with a poll between, and no pause as long as lateFlush
)

// A run counts the latest such bursts.
type run struct {
	bursts int
	polls  uint64 // the loop's, in the last of them
	sentAt time.Duration
}

// MayDefer reports whether it is safe to hold a burst back without being asked to.
func (l *Loop) MayDefer() bool {
	return l.manual || l.clockRead >= l.cautiousUntil && (!l.oneThread || l.sendsSteadily())
}

func (l *Loop) sendsSteadily() bool {
	r := &l.run
	if r.bursts >= steadyRun && r.polls == l.polls {
		return true
	}
	now := l.Now()
	if now-r.sentAt > lateFlush {
		r.bursts = 0
	} else if r.polls != l.polls {
		r.bursts++
	}
	r.polls, r.sentAt = l.polls, now
	return r.bursts >= steadyRun
}

// OthersWoken reports whether goroutines whose waits are over have yet to run. They
// may well send too, and the last of them flushes what has been deferred.
func (l *Loop) OthersWoken() bool { return l.waiting.woken > 0 }

// HasDeferred reports whether any output waits for the next poll.
func (l *Loop) HasDeferred() bool { return len(l.deferred) > 0 }

// FlushDeferred flushes those outputs now.
func (l *Loop) FlushDeferred() {
	if len(l.deferred) > 0 && !l.manual {
		if now := l.Now(); now-l.deferredAt > lateFlush {
			l.cautiousUntil = now + cautiousFor
		}
	}
	for i, o := range l.deferred {
		l.deferred[i], o.deferred = nil, false
		l.FlushSoon(o)
	}
	l.deferred = l.deferred[:0]
	polling := l.polling
	l.polling = true // so that none is deferred again as part of a burst
	l.Settle()
	l.polling = polling
}

// Later runs job before the lock is released, and outside any call from a transport.
func (l *Loop) Later(job func()) {
	l.AssertLocked()
	l.jobs, l.unsettled = append(l.jobs, job), true
}

// Settled reports whether Settle has nothing to do.
func (l *Loop) Settled() bool { return len(l.jobs) == 0 && len(l.dirty) == 0 }

// Settle runs the jobs, and flushes new output unless it is worth gathering more.
func (l *Loop) Settle() {
	for l.unsettled {
		l.unsettled = false
		for i := 0; i < len(l.jobs); i++ {
			job := l.jobs[i]
			l.jobs[i] = nil
			job()
		}
		l.jobs = l.jobs[:0]
		for i := 0; i < len(l.dirty); i++ {
			o := l.dirty[i]
			l.dirty[i], o.dirty = nil, false
			if !l.polling && o.Owner.InBurst() {
				l.DeferFlush(o)
			} else {
				o.Owner.Flush()
			}
		}
		l.dirty = l.dirty[:0]
	}
}
