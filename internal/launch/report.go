package launch

import (
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/local"
	"github.com/weft-fabric/weft/internal/waits"
)

const (
	// reportGap is the pause in the ranks' reports after which we sum them up.
	reportGap = 500 * time.Millisecond
	// reportTime is how long we wait for more after the first, and for the first after asking.
	reportTime = 2 * time.Second
	// timeoutStatus is that of timeout(1).
	timeoutStatus = 124
)

// reports are what ranks have said about their waits, when the job seemed to hang.
type reports struct {
	collector   *waits.Collector
	reported    map[int]bool // since the last summary
	firstReport time.Time    // of those
	reportCount int
	overdue     bool // the timeout has passed, and the job ends after the next summary
}

func (j *job) takeReport(number int, key string, value []byte) {
	if !j.collector.Add(key, value) {
		return
	}
	if len(j.reported) == 0 {
		j.reported, j.firstReport = map[int]bool{}, time.Now()
	}
	j.reported[number] = true
	j.reportCount++
	if len(j.reported) >= j.Size-j.departed || time.Since(j.firstReport) > reportTime {
		j.sumUp()
		return
	}
	count := j.reportCount
	j.after(reportGap, func() {
		if j.reportCount == count {
			j.sumUp()
		}
	})
}

func (j *job) sumUp() {
	if len(j.reported) > 0 {
		j.reported = nil
		j.say(strings.ReplaceAll(j.collector.Summary(), "\n", "\n"+messagePrefix))
	}
	if j.overdue && !j.interrupted {
		j.interrupt(unix.SIGTERM, j.failure)
	}
}

// timeOut asks the ranks what they wait for, and then ends the job.
func (j *job) timeOut() {
	var members []int
	if j.failure == nil {
		j.failure = &failure{status: timeoutStatus, reason: fmt.Sprintf("the job timed out after %v (--timeout)", j.Timeout), rank: nobody}
		for number, r := range j.ranks {
			if r.left.IsZero() && j.server.Joined(number) {
				members = append(members, number)
			}
		}
	}
	j.overdue = true
	if members == nil {
		j.sumUp()
		return
	}
	j.order(local.Order{Kind: local.Ask, Signal: unix.SIGUSR1, Ranks: members})
	j.after(reportTime/2, func() {
		if len(j.reported) == 0 {
			j.sumUp()
		}
	})
}
