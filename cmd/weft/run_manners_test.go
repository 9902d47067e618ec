package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// startMerged is start with standard error among the output.
func startMerged(t *testing.T, cmd *exec.Cmd) *running {
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it by now
	return &running{Cmd: cmd, t: t, stdout: bufio.NewReader(pipe)}
}

// wrap has bash run a script in the command's place, with the command in "$@".
func wrap(t *testing.T, cmd *exec.Cmd, script string) *exec.Cmd {
	bash, err := exec.LookPath("bash")
	require.NoError(t, err)
	cmd.Path, cmd.Args = bash, append([]string{"bash", "-c", script, "bash"}, cmd.Args...)
	return cmd
}

func TestRunShowsPromptsAndLabels(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		cmd := p.bash(2, `[ $PMI_RANK = 1 ] && { echo log >&2; exit; }; printf 'size? '; read n; printf '%s\n\nend' $n`, "--label")
		input, err := cmd.StdinPipe()
		require.NoError(t, err)
		r := start(t, cmd)
		prompt, err := r.stdout.ReadString('?')
		require.NoError(t, err)
		fmt.Fprintln(input, 7)
		e := r.wait()
		assert.Equal(t, ending{"0: size? 7\n0: \n0: end", "1: log\n", 0}, ending{prompt + e.stdout, e.stderr, e.status})
	})
}

func TestRunPassesMuchBinaryDataThroughNonBlockingStreams(t *testing.T) {
	data := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	everywhere(t, func(t *testing.T, p place) {
		var in, out [2]int
		require.NoError(t, unix.Pipe2(in[:], unix.O_NONBLOCK|unix.O_CLOEXEC))
		require.NoError(t, unix.Pipe2(out[:], unix.O_NONBLOCK|unix.O_CLOEXEC))
		file := func(fd int) *os.File { return os.NewFile(uintptr(fd), "pipe") }
		cmd, theirs := p.bash(2, "cat"), []*os.File{file(in[0]), file(out[1])}
		cmd.Stdin, cmd.Stdout = theirs[0], theirs[1]
		require.NoError(t, cmd.Start())
		_, _ = theirs[0].Close(), theirs[1].Close()
		go func(to *os.File) {
			_, _ = to.Write(data) // what arrives is checked
			_ = to.Close()
		}(file(in[1]))
		got, err := io.ReadAll(file(out[0]))
		require.NoError(t, err)
		require.NoError(t, cmd.Wait())
		assert.True(t, bytes.Equal(data, got), "%d bytes came back, or they were changed", len(got))
	})
}

func TestRunWithClosedStreams(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		assert.Equal(t, 3, finish(t, wrap(t, p.bash(1, `cat && echo out && echo log >&2 && exit 3`), `exec "$@" <&- >&- 2>&-`)).status)
		assert.Equal(t, "y\n141\n", succeed(t, wrap(t, p.bash(2, `yes`), `yes | "$@" | head -n 1; echo ${PIPESTATUS[1]}`)))
		e := finish(t, wrap(t, p.bash(1, `echo out`), `exec "$@" >/dev/full`))
		assert.Equal(t, ending{"", "weft run: cannot write the job's output: no space left on device\n", 1}, e)
	})
}

func TestRunEndsWhileItsReaderIsStuck(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		cmd := p.bash(2, "yes", "--timeout=500ms")
		startMerged(t, cmd)
		require.Error(t, cmd.Wait())
		assert.Equal(t, 124, cmd.ProcessState.ExitCode())
	})
}

func TestRunLetsFiltersFinish(t *testing.T) {
	const slowly = `(sleep 0.3; sort -n | cat >"$1/log")`
	for name, c := range map[string]struct {
		script string
		status int
	}{
		"success":      {`exec seq 5000 > >` + slowly + ` 2>&1`, 0},
		"failure":      {`exec > >` + slowly + `; seq 5000; exit 3`, 3},
		"named pipe":   {`mkfifo "$1/f"; ` + slowly + ` <"$1/f" & exec seq 5000 >"$1/f"`, 0},
		"idle writer":  {`exec > >` + slowly + `; seq 5000; sleep 300 &`, 0},
		"ended by us":  {`exec > >` + slowly + `; seq 5000; : >"$1/fail"; exec sleep 300`, 5},
		"pipeline":     {`(trap 'sleep 0.1; seq 5000; exit' TERM; (: >"$1/fail"; exec sleep 300) & wait) | ` + slowly, 5},
		"last of many": {`exec > >(cat | ` + slowly + `); seq 5000; : >"$1/fail"; sleep 300`, 5},
	} {
		t.Run(name, func(t *testing.T) {
			everywhere(t, func(t *testing.T, p place) {
				other := "exit"
				if c.status == 5 {
					other = `exec "$0" test-steps await="$1/fail" exit=5`
				}
				assert.Equal(t, c.status, finish(t, p.bash(2, `[ $PMI_RANK = 0 ] && `+other+"; "+c.script, "--grace=1m")).status)
				log, _ := os.ReadFile(filepath.Join(p.folder, "log"))
				assert.Equal(t, 5000, bytes.Count(log, []byte("\n")))
			})
		})
	}
}

func TestRunLetsAFilterWaitForASlowReader(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		r := start(t, p.bash(1, `exec > >(read first; echo ended; seq 200000); echo; exit 3`))
		require.Equal(t, "ended", r.line())
		time.Sleep(2500 * time.Millisecond) // longer than filters get after a failure
		e := r.wait()
		assert.Equal(t, 3, e.status)
		assert.Equal(t, 200000, strings.Count(e.stdout, "\n"))
	})
}

// The shell makes the filter of our own output a child of ours.
func TestRunSparesChildrenThatAreNotTheJobs(t *testing.T) {
	out := succeed(t, wrap(t, shellJob(t, 2, "echo $PMI_RANK"), `exec "$@" > >(sort -r)`))
	assert.Equal(t, "1\n0\n", out)
}

func TestRunGivesTheGraceDespiteEchoesAndWrappers(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		// The wrapper dies of the signal at once.
		r := start(t, p.bash(2, `bash -c 'trap "echo told; sleep 0.5; echo saved; exit" HUP TERM; (echo ready; exec sleep 300) & wait'; true`, "--grace=1m"))
		require.Equal(t, "readyready", r.line()+r.line())
		// The same signal twice might merge into one. Two that differ reach a process in either order.
		r.signal(unix.SIGHUP)
		r.signal(unix.SIGTERM)
		e := r.wait()
		assert.Contains(t, []int{129, 143}, e.status)
		assert.Equal(t, []string{"saved", "saved", "told", "told"}, sortedLines(e.stdout))
	})
}

func TestRunKillsAfterTheGrace(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		r := start(t, p.bash(2, `exec "$0" test-signals`, "--grace=0"))
		pids := r.pids(2)
		r.signal(unix.SIGTERM)
		assert.Equal(t, 143, r.wait().status)
		assertGone(t, pids)
	})
}

func TestRunUnderNohup(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		r := start(t, wrap(t, p.bash(1, `exec "$0" test-signals SIGUSR1`), `exec nohup "$@"`))
		r.pids(1)
		r.signal(unix.SIGHUP)
		r.signal(unix.SIGUSR1)
		assert.Equal(t, ending{"SIGUSR1\n", "", 0}, r.wait())
	})
}

func TestRunInTheBackgroundKeepsItsInputForLater(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		keyboard, terminal := openTerminal(t)
		cmd := wrap(t, p.bash(1, `echo started; read line; echo "rank: $line"`), `exec 2>&0; set -m; "$@" & read line; echo "shell: $line"; fg >&2`)
		cmd.Stdin, cmd.SysProcAttr = terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
		r := start(t, cmd)
		require.Equal(t, "started", r.line())
		fmt.Fprint(keyboard, "one\ntwo\n")
		assert.Equal(t, ending{"shell: one\nrank: two\n", "", 0}, r.wait())
	})
}

func TestRunLeavesNothingWhenKilled(t *testing.T) {
	everywhere(t, func(t *testing.T, p place) {
		r := start(t, p.bash(2, `echo $$; timeout 300 setsid sh -c 'trap "" TERM; echo $$; exec sleep 300'; true`))
		pids := r.pids(4)
		r.signal(unix.SIGKILL)
		for _, pid := range pids {
			awaitDeath(t, pid)
		}
		require.Eventually(t, func() bool { return p.leftovers() == nil }, time.Minute, 10*time.Millisecond)
	})
}

func TestRunBindsRanks(t *testing.T) {
	var allowed unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &allowed))
	lists := sortedLines(succeed(t, weft(t, "run", "--bind", "-n", strconv.Itoa(allowed.Count()), "grep", "Cpus_allowed_list", "/proc/self/status")))
	for _, line := range lists {
		cpu, err := strconv.Atoi(strings.Fields(line)[1])
		require.NoError(t, err, line)
		require.True(t, allowed.IsSet(cpu), "%q", lists)
		allowed.Clear(cpu)
	}
	assert.Zero(t, allowed.Count())
}

func TestRunManyRanks(t *testing.T) {
	t.Parallel()
	const script = `echo cmd=barrier_in >&3; read answer <&3; echo $answer`
	out := succeed(t, wrap(t, shellJob(t, 1024, script), `ulimit -n 3200; exec "$@"`))
	assert.Equal(t, strings.Repeat("cmd=barrier_out\n", 1024), out)
	e := finish(t, wrap(t, shellJob(t, 1024, script), `ulimit -n 1024; exec "$@"`))
	assert.Equal(t, ending{"", "weft run: 1024 ranks need 3104 open files, and the limit is 1024: raise it with ulimit -n\n", 1}, e)
}
