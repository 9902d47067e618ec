package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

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
		{"error after Close", "", "exit=1", steps + "finalize sleep=200 touch=left await=ending say=why exit=1", 1, `(?s)why.*rank 1 exited`},
		{"abort", "", "sleep=300000", steps + "await=ready abort=42 await=ending say=why exit=5", 42, `(?s)why.*rank 1 aborted`},
		{"too slow", "--grace=300ms", "exit=3", steps + failing + "sleep=300000", 3, "rank 0 exited with status 3, after rank 1 began to fail"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			if c.flag == "" {
				c.flag = "--grace=1m"
			}
			e := finish(t, weft(t, "run", c.flag, "-n", "3", "bash", "-c", fmt.Sprintf(script, c.victim, c.cause), self, t.TempDir()))
			assert.Equal(t, c.status, e.status)
			assert.Regexp(t, c.says, e.stderr)
		})
	}
}
