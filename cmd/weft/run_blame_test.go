package main

import (
	"cmp"
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func withoutHosts(text string) string {
	return regexp.MustCompile(` \(on \w+\)`).ReplaceAllString(text, "")
}

func TestRunBlamesTheCause(t *testing.T) {
	// Rank 1 is the cause. Rank 0 fails once it has left, and rank 2 says when the job is being ended.
	const script = `cd "$1"; case $PMI_RANK in
		0) exec "$0" test-steps await=ready await=left %s;;
		1) %s;;
		2) trap ': >ending; exit 9' TERM; : >ready; sleep 300 & wait;;
		esac`
	const failing, steps = "put=weft-failing-1 touch=left await=ending sleep=100 ", `exec "$0" test-steps `
	for _, c := range []struct {
		name, flag, victim, cause string
		status                    int
		says                      string
	}{
		{"panic", "", "exit=1", steps + failing + "panic=why", 2, `(?s)panic: why.*takeSteps.*weft run: rank 1 exited with status 2\n$`},
		{"under a wrapper", "", "exit=3", `"$0" test-steps ` + failing + "panic=why; exit $?", 2, `(?s)panic: why.*rank 1 exited with status 2`},
		{"through a filter", "", "exit=1", steps + failing + "panic=why 2> >(sleep 0.2; sort >&2)", 2, `(?s)panic: why.*rank 1 exited`},
		{"others panic", "", "put=weft-failing-0 panic=lost", steps + failing + "say=why exit=1", 1, `(?s)why.*rank 1 exited with status 1`},
		{"others abort", "", "abort=7 exit=7", steps + failing + "abort=1 exit=1", 1, "rank 1 aborted"},
		{"recovered", "", "exit=3", steps + failing + "say=fine", 3, `(?s)fine.*rank 0 exited with status 3`},
		{"error after Close", "", "exit=1", steps + "put=weft-finished-1 touch=left await=ending say=why exit=1", 1, `(?s)why.*rank 1 exited`},
		{"abort", "", "sleep=300000", steps + "await=ready abort=42 await=ending say=why exit=5", 42, `(?s)why.*rank 1 aborted`},
		{"too slow", "--grace=300ms", "exit=3", steps + failing + "sleep=300000", 3, "rank 0 exited with status 3, after rank 1 began to fail"},
	} {
		t.Run(c.name, func(t *testing.T) {
			everywhere(t, func(t *testing.T, p place) {
				e := finish(t, p.bash(3, fmt.Sprintf(script, c.victim, c.cause), cmp.Or(c.flag, "--grace=1m")))
				assert.Equal(t, c.status, e.status)
				assert.Regexp(t, c.says, withoutHosts(e.stderr))
			})
		})
	}
}

func TestRunSumsUpWhatTheRanksWaitFor(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		cmd := p.bash(3, `[ $PMI_RANK = 2 ] || report=report=$((PMI_RANK + 1)); exec "$0" test-steps barrier $report sleep=300000`)
		r := startMerged(t, cmd)
		require.Equal(t, "waitingwaiting", r.line()+r.line())
		r.signal(unix.SIGUSR1)
		assert.Regexp(t, "^weft run: ranks 0, 1 wait for rank 2, which gave no report", r.line())
		r.signal(unix.SIGTERM)
		assert.Equal(t, 143, r.wait().status)
	})
}

func TestRunAsksOnlyThoseThatJoinedBeforeATimeout(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		e := finish(t, p.bash(2, `trap 'echo asked' USR1; trap 'wait; echo ended; exit' TERM
			"$0" test-steps report=$((1 - PMI_RANK)) sleep=300000 & wait`, "--timeout=4"))
		assert.Equal(t, 124, e.status)
		assert.Equal(t, []string{"ended", "ended", "waiting", "waiting"}, sortedLines(e.stdout))
		assert.Regexp(t, `^weft run: deadlock: ranks 0, 1 .*\n(weft run: rank .*\n){2}weft run: the job timed out after 4s`, e.stderr)
	})
}
