package route

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"
)

const (
	// The pause before a route is tried again doubles from the first to the longest.
	firstPause   = 5 * time.Millisecond
	longestPause = 250 * time.Millisecond

	// A handshake that is reset after staleAfter was held up, by an outage or a full
	// backlog, until the peer's side gave it up.
	staleAfter = time.Second
	maxResets  = 3

	// A request that a full backlog has dropped stays unanswered after the backlog has emptied, and
	// the dialers that then rush in fill it again. So after one, so many silent attempts do not count.
	backlogExcuses = 4

	backlogHint = "a stopped peer whose listen backlog is full looks the same (net.core.somaxconn)"
)

// ErrBacklog says that the peer is there, but takes no more connections for now.
var ErrBacklog = errors.New("its listen backlog is full")

// ErrOutOfReach says that a transport does not go where an address is.
var ErrOutOfReach = errors.New("out of this transport's reach")

var errNoAnswer = errors.New("no answer")

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

// isShortage is for either side's want of descriptors. The last counts those in transit.
func isShortage(err error) bool {
	return isAny(err, syscall.EMFILE, syscall.ENFILE, syscall.ETOOMANYREFS)
}

// isOutage includes EADDRNOTAVAIL, since an interface that is down loses its IPv6 addresses.
func isOutage(err error) bool {
	return isAny(err, syscall.EHOSTUNREACH, syscall.EHOSTDOWN, syscall.ENETUNREACH, syscall.ENETDOWN,
		syscall.ETIMEDOUT, syscall.EADDRNOTAVAIL)
}

// Failed ends an attempt. The route is tried again
//
//   - after a full backlog, for ever;
//   - after a shortage of descriptors, for the timeout;
//   - while it is unreachable, as if it were silent, unless another route has had an answer;
//   - after a stale handshake, a few times.
//
// Any other failure drops it.
func (p *Plan) Failed(r *Route, now time.Duration, err error) {
	took, wasPresent := now-r.started, r.present
	p.end(r)
	switch {
	case errors.Is(err, ErrBacklog):
		if r.present = true; !wasPresent {
			r.since = now
		}
		r.spent, r.excuses, p.short = 0, backlogExcuses, 0
		p.putOff(r, now, err)
	case isShortage(err):
		if p.short += min(took, p.timeout/2); p.short < p.timeout {
			p.short += p.putOff(r, now, err)
			return
		}
		p.answered = true
		p.drop(r, fmt.Errorf("%w; descriptors have been short for the connect timeout of %v (ulimit -n)", err, p.timeout))
	case !r.connected && isOutage(err):
		if p.answered {
			p.drop(r, err)
		} else if r.last {
			p.drop(r, fmt.Errorf("%w; it has been tried for %s", err, p.describeAllowed(r)))
		} else {
			r.spent += min(took, r.Limit) + p.putOff(r, now, err)
		}
	case r.connected && took >= staleAfter && r.resets < maxResets && isAny(err, syscall.ECONNRESET, syscall.EPIPE):
		r.resets++
		r.spent = 0
		p.putOff(r, now, err)
	default:
		if !r.shared && (r.connected || errors.Is(err, syscall.ECONNREFUSED)) {
			p.answered = true
		}
		if errors.Is(err, syscall.ETIMEDOUT) { // a full backlog can drop a connection that the dialer takes for made
			err = fmt.Errorf("%w; %s", err, backlogHint)
		}
		p.drop(r, err)
	}
}

// putOff sets the time of a route's next attempt, and returns the pause.
func (p *Plan) putOff(r *Route, now time.Duration, err error) time.Duration {
	r.pause = min(max(2*r.pause, firstPause), longestPause, max(p.patience(), 1))
	r.setback, r.due = err, now+r.pause
	return r.pause
}

// A failure is why a route was dropped.
type failure struct {
	transport int
	err       error
	expected  bool // the transport was never a way to this peer
}

// drop gives a route up. A well-known name does not say which transports it has, so a refusal is no news.
func (p *Plan) drop(r *Route, err error) {
	expected := errors.Is(err, ErrOutOfReach) || r.WellKnown && errors.Is(err, syscall.ECONNREFUSED)
	p.failures = append(p.failures, failure{r.Transport, fmt.Errorf("%s: %w", p.describe(r), err), expected})
	p.remove(r)
}

func join(failures []failure) error {
	all := failures[0].err
	for _, f := range failures[1:] {
		all = fmt.Errorf("%w; %w", all, f.err)
	}
	return all
}
