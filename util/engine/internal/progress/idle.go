package progress

import "time"

const (
	spinStride = 16                   // empty polls between two readings of the clock, at most
	strideTime = time.Microsecond     // and fewer if they take longer than this
	yieldAfter = 8 * time.Microsecond // of spinning, before other threads get a turn
	lookAfter  = 2 * time.Microsecond // and before a look for goroutines that want this thread

	crowdedYield  = 2 * time.Microsecond  // a longer yield means that another thread ran
	crowdedFor    = 64                    // quick yields in a row that show it to be over
	crowdedTime   = 10 * time.Millisecond // for which it is believed with no more yields
	crowdedYields = 200                   // before a sleep; time says little while others run
	lookEvery     = 16                    // of those yields

	// A yield this long went to a thread that does not yield in turn. After a few, with no
	// long run of quick ones between, a wait sleeps at once: waking preempts that thread.
	hoggedYield   = 2 * time.Millisecond
	hoggedAfter   = 4
	unhoggedAfter = 32
	hoggedFor     = 50 * time.Millisecond
	hoggedSleeps  = 128 // end it sooner; twice as many each time that the thread is still there

	sharedFor   = 16 // looks in a row that find no other goroutine, before they are made later
	longSleep   = 4  // times Spin: no spinning would have spared such a sleep
	futileAfter = 2  // long sleeps in a row, after which a wait does not spin
)

// Idle is the policy of a wait that finds nothing to do. It is a function of counts
// and times alone.
type Idle struct {
	Spin time.Duration // how long to poll before sleeping

	slowness    int // halvings of spinStride
	crowded     int // see crowdedFor
	crowdedAt   time.Duration
	shared      int // see sharedFor
	longSleeps  int
	hoggedUntil time.Duration
	hoggedLeft  int // sleeps
	hoggedAgain int // doublings of hoggedSleeps
	longYields  int
	goodYields  int // in a row
}

// A Spell is a run of polls that found nothing. The zero value starts one.
type Spell struct {
	polls, yields          int
	timed, looked          bool // the second: the last step was LookAround
	since, yielded, lookAt time.Duration
	read                   time.Duration // the clock, if only polls have come since
}

// A Step is what to do after an empty poll.
type Step uint8

// The steps.
const (
	PollAgain   Step = iota
	YieldThread      // and then call Yielded
	LookAround       // for goroutines that wait for a thread, and then call Looked
	Sleep            // and then call Slept
)

// Due counts an empty poll, and reports whether to read the clock and call Next.
func (p *Idle) Due(s *Spell) bool {
	s.polls++
	return s.polls&(spinStride>>p.slowness-1) == 0 || p.crowded > 0 || s.polls == 1 && p.shared|p.longSleeps != 0
}

// Next chooses the next step.
func (p *Idle) Next(s *Spell, now time.Duration) Step {
	switch took := now - s.read; {
	case s.read == 0 || p.crowded > 0:
	case took > 2*strideTime && spinStride>>p.slowness > 1:
		p.slowness++
	case took < strideTime/2 && p.slowness > 0:
		p.slowness--
	}
	step := p.choose(s, now)
	s.read, s.looked = now, step == LookAround
	return step
}

func (p *Idle) choose(s *Spell, now time.Duration) Step {
	if !s.timed {
		s.timed, s.since, s.yielded, s.lookAt = true, now, now, now+lookAfter
		if p.shared > 0 {
			s.lookAt = now
		}
	}
	switch {
	case p.Spin < 0 || p.longSleeps >= futileAfter || now < p.hoggedUntil && p.hoggedLeft > 0:
		return Sleep
	case now >= s.lookAt && !s.looked && (p.crowded == 0 || p.shared > 0 || s.yields%lookEvery == lookEvery-1):
		return LookAround
	case p.crowded > 0 && s.yields < crowdedYields:
		return YieldThread
	case p.crowded > 0 || now-s.since >= p.Spin:
		return Sleep
	case now-s.yielded >= yieldAfter:
		return YieldThread
	}
	return PollAgain
}

// Yielded learns from how long a YieldThread took.
func (p *Idle) Yielded(s *Spell, from, to time.Duration) {
	s.yielded, s.read = to, to
	s.yields++
	p.crowded = max(p.crowded-1, 0)
	if to-from > crowdedYield {
		p.crowded, p.crowdedAt = crowdedFor, to
	}
	if to-from <= hoggedYield {
		if p.goodYields++; p.goodYields == unhoggedAfter {
			p.longYields, p.hoggedAgain = 0, 0
		}
		return
	}
	p.goodYields = 0
	if p.longYields++; p.longYields < hoggedAfter {
		return
	}
	if from < p.hoggedUntil {
		p.hoggedAgain = min(p.hoggedAgain+1, 10)
	}
	p.hoggedUntil, p.hoggedLeft = to+hoggedFor, hoggedSleeps<<p.hoggedAgain
}

// Crowded reports whether recent yields have let other threads run.
func (p *Idle) Crowded(now time.Duration) bool {
	return p.crowded > 0 && now < max(p.crowdedAt+crowdedTime, p.hoggedUntil)
}

// Looked learns from a LookAround, and reports whether recent ones have found others.
func (p *Idle) Looked(s *Spell, now time.Duration, othersWait bool) (often bool) {
	s.lookAt = now + yieldAfter
	p.shared = max(p.shared-1, 0)
	if othersWait {
		p.shared, s.read = sharedFor, 0
	}
	return p.shared > 0
}

// Slept learns from how long a Sleep took.
func (p *Idle) Slept(d time.Duration) {
	p.hoggedLeft = max(p.hoggedLeft-1, 0)
	p.longSleeps++
	if d < longSleep*p.Spin {
		p.longSleeps = 0
	}
}
