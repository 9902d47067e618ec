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

	backlogHint = "a stopped peer whose listen backlog is full looks the same (net.core.somaxconn)"
)

// ErrBacklog says that the peer is there, but takes no more connections for now.
var ErrBacklog = errors.New("its listen backlog is full")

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
func (p *Plan) Failed(now time.Duration, err error) {
	r, took := &p.routes[0], now-p.started
	switch {
	case errors.Is(err, ErrBacklog):
		p.spent, p.short = 0, 0
		p.putOff(now, err)
		p.yieldInTransport()
	case isShortage(err):
		// It keeps its turn, or a brief shortage would leave the link on a slower transport.
		if p.short += min(took, p.timeout/2); p.short < p.timeout {
			p.putOff(now, err)
			return
		}
		p.answered = true
		p.drop(fmt.Errorf("%w; descriptors have been short for the connect timeout of %v (ulimit -n)", err, p.timeout))
	case !p.connected && isOutage(err):
		p.spent += min(took, p.limit)
		if p.answered {
			p.drop(err)
		} else if p.last {
			p.drop(fmt.Errorf("%w; it has been tried for %s", err, p.describeAllowed()))
		} else {
			p.putOff(now, err)
			p.routes = append(p.routes[1:], *r)
		}
	case p.connected && took >= staleAfter && r.resets < maxResets && isAny(err, syscall.ECONNRESET, syscall.EPIPE):
		r.resets++
		p.spent = 0
		p.putOff(now, err)
	default:
		if !r.shared && (p.connected || errors.Is(err, syscall.ECONNREFUSED)) {
			p.answered = true
		}
		if errors.Is(err, syscall.ETIMEDOUT) { // a full backlog can drop a connection that the dialer takes for made
			err = fmt.Errorf("%w; %s", err, backlogHint)
		}
		p.drop(err)
	}
}

// putOff sets the time of the current route's next attempt.
func (p *Plan) putOff(now time.Duration, err error) {
	r := &p.routes[0]
	r.pause = min(max(2*r.pause, firstPause), longestPause, max(p.timeout/firstShare, 1))
	r.setback, r.due = err, now+r.pause
}
