package progress

import "time"

const (
	spinStride   = 16                    // empty polls between two readings of the clock
	yieldAfter   = 8 * time.Microsecond  // of spinning, before other threads get a turn
	shareAfter   = 25 * time.Microsecond // and before other goroutines do
	crowdedYield = 2 * time.Microsecond  // a longer yield means that another thread ran
	hoggedYield  = 2 * time.Millisecond  // and one this long, that it does not yield in turn
	hoggedFor    = 50 * time.Millisecond // so for this long, sleep at once: waking preempts it
)

// Idle is the policy of a wait that finds nothing to do. It is a function of counts
// and times alone.
type Idle struct {
	Spin      time.Duration // how long to poll before sleeping
	OneThread bool          // other goroutines run only if this one gives way

	crowded     bool // the last yield let another thread run
	hoggedUntil time.Duration
}

// A Spell is a run of polls that found nothing. The zero value starts one.
type Spell struct {
	polls          int
	timed, shared  bool
	since, yielded time.Duration
}

// A Step is what to do after an empty poll.
type Step uint8

// The steps.
const (
	PollAgain Step = iota
	YieldThread
	Sleep
)

// Due counts an empty poll, and reports whether to read the clock and call Next.
func (p *Idle) Due(s *Spell) bool {
	s.polls++
	return s.polls%spinStride == 0 || p.crowded
}

// Next chooses the next step.
func (p *Idle) Next(s *Spell, now time.Duration) Step {
	switch {
	case !s.timed:
		s.timed, s.since, s.yielded = true, now, now
	case now-s.since >= p.Spin || now < p.hoggedUntil:
		return Sleep
	case p.crowded || now-s.yielded >= yieldAfter:
		return YieldThread
	}
	return PollAgain
}

// Yielded learns from how long a YieldThread took, and reports whether other
// goroutines should have a turn too. They come late if there is a thread to spare
// for them: giving way would wake it, and so crowd the processors.
func (p *Idle) Yielded(s *Spell, from, to time.Duration) (giveWay bool) {
	s.yielded, p.crowded = to, to-from > crowdedYield
	if to-from > hoggedYield {
		p.hoggedUntil = to + hoggedFor
	}
	giveWay = p.OneThread || !s.shared && from-s.since >= shareAfter
	s.shared = s.shared || giveWay
	return giveWay
}
