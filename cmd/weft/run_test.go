package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// shellJob prepares a job whose ranks run a script. In it, $0 is the test binary,
// and $1 a directory that the ranks share.
func shellJob(t *testing.T, ranks int, script string) *exec.Cmd {
	return weft(t, "run", "-n", strconv.Itoa(ranks), "sh", "-c", script, self, t.TempDir())
}

func sortedLines(text string) []string {
	return slices.Sorted(slices.Values(strings.Split(strings.TrimSuffix(text, "\n"), "\n")))
}

// perRank returns the sorted lines that a format gives for each rank.
func perRank(ranks int, format string) []string {
	var text string
	for rank := range ranks {
		text += fmt.Sprintf(format+"\n", rank)
	}
	return sortedLines(text)
}

// processState returns the letter of a process's state, or "" if it is gone.
func processState(pid int) (state string, parent int) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, _ = fmt.Sscan(string(text[strings.LastIndexByte(string(text), ')')+1:]), &state, &parent)
	return state, parent
}

func awaitState(t *testing.T, pid int, states ...string) {
	t.Helper()
	require.Eventually(t, func() bool {
		state, _ := processState(pid)
		return slices.Contains(states, state)
	}, time.Minute, 5*time.Millisecond, "process %d never came to the states %q", pid, states)
}

func awaitDeath(t *testing.T, pid int) { awaitState(t, pid, "", "Z") }

func (r *running) pids(n int) (pids []int) {
	for range n {
		pid, err := strconv.Atoi(r.line())
		require.NoError(r.t, err)
		pids = append(pids, pid)
	}
	return pids
}

func assertGone(t *testing.T, pids []int) {
	t.Helper()
	for _, pid := range pids {
		state, _ := processState(pid)
		assert.Empty(t, state, "process %d is left", pid)
	}
}

func TestRunServesPMI(t *testing.T) {
	out := succeed(t, weft(t, "PMI_RANK=7", "PMI_PORT=stale", "run", "-n", "5", self, "test-exchange"))
	assert.Equal(t, perRank(5, "rank %d of 5"), sortedLines(out))
}

func TestRunPassesArgumentsAndInput(t *testing.T) {
	cmd := weft(t, "run", "-n", " 2\n", "sh", "-c", `echo "$PMI_RANK [$1] [$2] [$(cat)]"; echo "log $PMI_RANK" >&2`, "sh", "--help", "-n 3")
	cmd.Stdin = strings.NewReader("typed")
	e := finish(t, cmd)
	assert.Equal(t, []string{"0 [--help] [-n 3] [typed]", "1 [--help] [-n 3] []"}, sortedLines(e.stdout))
	assert.Equal(t, perRank(2, "log %d"), sortedLines(e.stderr))
	assert.Equal(t, "no\x00end", succeed(t, shellJob(t, 1, `printf 'no\0end'`)))
}

func TestRunKeepsLinesWhole(t *testing.T) {
	// Lines are written in pieces, are longer than a pipe, and go to both streams.
	out, err := shellJob(t, 4, `
		line() { for i in 1 2 3 4 5; do printf "%0${1}d" 0; done | tr 0 $PMI_RANK; echo; }
		line 1; line 60000 >&2; line 60000; line 1 >&2; printf "end$PMI_RANK"`).CombinedOutput()
	require.NoError(t, err)
	var want []string
	for _, r := range perRank(4, "%d") {
		short, long := strings.Repeat(r, 5), strings.Repeat(r, 300000)
		want = append(want, short, short, long, long, "end"+r)
	}
	slices.Sort(want)
	assert.True(t, slices.Equal(want, sortedLines(string(out))), "lines were mixed or lost")
}

func TestRunEndsTheJobWhenARankFails(t *testing.T) {
	for _, c := range []struct {
		name, script string
		status       int
		says         string
	}{
		{"status", `[ $PMI_RANK = 1 ] && { printf last >&2; exit 7; }; sleep 300`, 7, "last\nweft run: rank 1 exited with status 7"},
		{"signal", `[ $PMI_RANK = 2 ] && kill -9 $$; sleep 300`, 137, "rank 2 was killed by SIGKILL"},
		{"abort", `exec "$0" test-abort`, 42, "rank 1 aborted"},
		{"barrier that cannot end", `[ $PMI_RANK = 1 ] || exec "$0" test-exchange`, 1, "for rank 1, which has left"},
		{"failure before a barrier", `[ $PMI_RANK = 1 ] && exit 5; exec "$0" test-exchange`, 5, "rank 1 exited"},
		{"nonsense", `echo nonsense >&$PMI_FD; sleep 300`, 1, "broke the PMI protocol"},
	} {
		e := finish(t, shellJob(t, 3, c.script))
		assert.Equal(t, c.status, e.status, c.name)
		assert.Contains(t, e.stderr, c.says, c.name)
	}
}

func TestRunAndRanksThatDoNotClose(t *testing.T) {
	e := finish(t, weft(t, "run", "-n", "3", self, "test-leave", "exit"))
	assert.Equal(t, 1, e.status)
	assert.Contains(t, e.stderr, "rank 2 died, or exited without Close")
	assert.Contains(t, e.stderr, "after rank 2 exited without closing the world")
	succeed(t, weft(t, "run", "-n", "3", self, "test-leave", "close"))
	succeed(t, weft(t, "run", "-n", "3", self, "test-leave", "all"))
}

func TestRunKillsRanksThatIgnoreIt(t *testing.T) {
	t.Parallel()
	r := start(t, weft(t, "run", "-n", "3", self, "test-signals"))
	pids := r.pids(3)
	require.NoError(t, unix.Kill(pids[0], unix.SIGKILL))
	e := r.wait()
	assert.Equal(t, 137, e.status)
	assert.Equal(t, "SIGTERM\nSIGTERM\n", e.stdout)
	assertGone(t, pids)
}

func TestRunPassesOnSignals(t *testing.T) {
	for _, s := range []syscall.Signal{unix.SIGINT, unix.SIGTERM} {
		name := unix.SignalName(s)
		r := start(t, weft(t, "run", "-n", "2", self, "test-signals", name))
		pids := r.pids(2)
		r.signal(unix.SIGUSR1)
		assert.Equal(t, "SIGUSR1SIGUSR1", r.line()+r.line())
		r.signal(unix.SIGTSTP)
		awaitState(t, pids[0], "T")
		awaitState(t, r.Process.Pid, "T")
		r.signal(unix.SIGCONT)
		awaitState(t, pids[0], "S")
		r.signal(s)
		e := r.wait()
		assert.Equal(t, 128+int(s), e.status)
		assert.Equal(t, name+"\n"+name+"\n", e.stdout)
	}
}

func openTerminal(t *testing.T) (keyboard, terminal *os.File) {
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip("no pseudo-terminals:", err)
	}
	t.Cleanup(func() { assert.NoError(t, keyboard.Close()) })
	require.NoError(t, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(keyboard.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, terminal.Close()) })
	return keyboard, terminal
}

func TestRunOnATerminal(t *testing.T) {
	t.Parallel()
	keyboard, terminal := openTerminal(t)
	cmd := weft(t, "run", "-n", "1", "--grace", "1h", "sh", "-c", `read line; echo "$line"; exec "$0" test-signals`, self)
	cmd.Stdin, cmd.SysProcAttr = terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	r := start(t, cmd)
	fmt.Fprint(keyboard, "typed\n")
	assert.Equal(t, "typed", r.line())
	pids := r.pids(1)
	const ctrlC = "\x03"
	fmt.Fprint(keyboard, ctrlC)
	assert.Equal(t, "SIGINT", r.line())
	time.Sleep(600 * time.Millisecond) // or it is taken for an echo of the first
	fmt.Fprint(keyboard, ctrlC)        // the rank ignores them, and the second one kills
	assert.Equal(t, 130, r.wait().status)
	assertGone(t, pids)
}

func TestRunLeavesNoProcessBehind(t *testing.T) {
	const children = `echo $$; sleep 300 & echo $!; mkfifo "$1/$$"; ("$0" test-escape "$1/$$" &); cat "$1/$$"; `
	r := start(t, shellJob(t, 2, children))
	pids := r.pids(6)
	assert.Zero(t, r.wait().status)
	assertGone(t, pids)

	r = start(t, shellJob(t, 2, children+"wait"))
	pids = r.pids(6)
	r.signal(unix.SIGTERM)
	assert.Equal(t, 143, r.wait().status)
	assertGone(t, pids)

	r = start(t, shellJob(t, 2, `echo $$; sleep 300 & echo $!; wait`))
	pids = r.pids(4)
	r.signal(unix.SIGKILL)
	for _, pid := range pids {
		awaitDeath(t, pid)
	}
}

func TestRunEndsWhenItsOutputIsClosed(t *testing.T) {
	cmd := shellJob(t, 2, `while :; do echo y; done`)
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	require.NoError(t, pipe.Close())
	require.Error(t, cmd.Wait())
	assert.Equal(t, 141, cmd.ProcessState.ExitCode())
}

// A rank that gives up on a dead peer may be reaped before that peer.
func TestRunBlamesTheCauseAmongRanksThatDieTogether(t *testing.T) {
	r := start(t, shellJob(t, 3, `trap 'exit $((PMI_RANK == 1 ? 7 : 1))' USR1; echo $$; sleep 300 & wait`))
	pids := r.pids(3)
	r.signal(unix.SIGSTOP)
	awaitState(t, r.Process.Pid, "T")
	for _, pid := range pids {
		require.NoError(t, unix.Kill(pid, unix.SIGUSR1))
		awaitDeath(t, pid)
	}
	r.signal(unix.SIGCONT)
	assert.Equal(t, 7, r.wait().status)
}

func TestRunGivesCrowdedRanksOneThread(t *testing.T) {
	for _, c := range []struct {
		ranks     int
		set, want []string
	}{
		{1, nil, nil},
		{2, nil, []string{"GOMAXPROCS=1"}},
		{2, []string{"GOMAXPROCS="}, []string{"GOMAXPROCS=1"}},
		{4, []string{"GOMAXPROCS=3"}, []string{"GOMAXPROCS=3"}},
	} {
		isSetting := func(v string) bool { return strings.HasPrefix(v, "GOMAXPROCS=") }
		cmd := weft(t, "test-one-cpu", "run", "-n", strconv.Itoa(c.ranks), "env")
		cmd.Env = append(slices.DeleteFunc(cmd.Env, isSetting), c.set...)
		got := slices.DeleteFunc(sortedLines(succeed(t, cmd)), func(v string) bool { return !isSetting(v) })
		assert.Equal(t, slices.Repeat(c.want, c.ranks), got, "%d ranks on one processor, with %q", c.ranks, c.set)
	}
}
