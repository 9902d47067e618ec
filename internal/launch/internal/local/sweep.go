package local

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// settleTime is how long a busy process gets to show that it is a filter. One
	// that was just started has not opened its pipe yet.
	settleTime = 500 * time.Millisecond
	// killTime is how long we wait for SIGKILL to take effect.
	killTime = 10 * time.Second
)

// sweep kills and reaps the job's processes until there is none, and reports
// whether it came to that. Those that read a pipe are filters with output still to
// write, and get linger for it, not counting the time that our own reader takes.
func (h *Host) sweep(linger time.Duration) bool {
	defer func() {
		if h.keeper != nil {
			h.keeper.Dismiss()
		}
	}()
	h.pending = nil
	for pid, r := range h.live {
		r.ended = true
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var spent time.Duration
	filters, warn := map[int]bool{}, linger > 0
	for last := time.Now(); ; {
		h.reap()
		members := h.members()
		if len(members)+len(h.live) == 0 {
			return true
		}
		var killed []int
		for _, m := range members {
			isFilter := h.live[m.PID] == nil && (filters[m.PID] || filters[m.Parent] || len(h.inputs(m.PID)) > 0)
			filters[m.PID] = isFilter
			if m.Dead || spent < linger && (isFilter || m.Busy && spent < settleTime) {
				continue
			}
			if isFilter && warn {
				warn = false
				h.Tell(Event{Kind: Warned, Text: fmt.Sprintf("killed %q, which still read a pipe %v after the last rank ended; "+
					"if it filters output, raise --grace", m.Name, linger)})
			}
			killed = append(killed, m.PID)
			_ = unix.Kill(m.PID, unix.SIGKILL)
		}
		if spent-killTime > linger {
			h.Tell(Event{Kind: Failed, Status: 1, Text: fmt.Sprintf("the processes %v still run, %v after SIGKILL", killed, killTime)})
			return false
		}
		// Reading /proc for each child that ends would cost the square of their number.
		select {
		case <-ticker.C:
			if spent >= linger || !h.flow.stalled() {
				spent += min(time.Since(last), time.Second) // we may have been stopped
			}
			last = time.Now()
		case o := <-h.Orders:
			if o.Kind == Finish {
				linger = min(linger, spent+o.Linger)
				warn = warn && o.Linger > 0
			} else {
				h.obey(o)
			}
		}
	}
}
