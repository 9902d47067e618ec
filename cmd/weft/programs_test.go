package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/comm"
	"github.com/weft-fabric/weft/fabric"
)

// These tests are of what programs on comm show when they fail, hang or are profiled.

func init() {
	helpers["test-fail"], helpers["test-defer"], helpers["test-hang"] = failUnderRun, panicUnderClose, hang
	helpers["test-late"] = late
}

type exitCode int

func (c exitCode) Error() string { return "the real cause" }
func (c exitCode) ExitCode() int { return int(c) }

// slowCleanUp gives the other ranks time to fail first.
func slowCleanUp() { time.Sleep(200 * time.Millisecond) }

// sumUntilFailure calls fail on rank 2, while the others are in a collective.
func sumUntilFailure(ctx context.Context, c *comm.Comm, fail func() error) error {
	for step := 0; ; step++ {
		if step == 3 && c.Rank() == 2 {
			return fail()
		} else if _, err := comm.AllreduceValue(ctx, c, 1, comm.Sum); err != nil {
			return err
		}
	}
}

func failUnderRun(args []string) error {
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		if args[0] == "busy" && world.Rank() != 2 {
			time.Sleep(time.Hour)
		} else if args[0] == "busy" {
			return exitCode(7)
		}
		return sumUntilFailure(ctx, world, func() error {
			defer slowCleanUp()
			switch args[0] {
			case "panic":
				defer func() { _ = world.Close() }()
				panic("the real cause")
			case "abort":
				world.Abort(42, exitCode(0))
			case "revoke":
				world.Revoke(errors.New("trouble"))
			}
			return exitCode(7)
		})
	})
	return nil
}

func panicUnderClose(args []string) (err error) {
	ctx := context.Background()
	if args[0] == "recover" {
		defer func() { _ = recover() }()
	}
	defer slowCleanUp()
	world, err := comm.Join(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, world.Close()) }()
	c, err := world.Dup(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	if args[0] == "recover" {
		panic("nothing serious")
	}
	log.Fatal(sumUntilFailure(ctx, c, func() error { panic("the real cause") }))
	return nil
}

var starters = map[string]func(t *testing.T, ranks int, args ...string) *exec.Cmd{
	"run": func(t *testing.T, ranks int, args ...string) *exec.Cmd {
		return weft(t, append([]string{"run", "-n", fmt.Sprint(ranks), self}, args...)...)
	},
	"hydra": func(t *testing.T, ranks int, args ...string) *exec.Cmd {
		return hydra(t, ranks, append([]string{self}, args...)...)
	},
	"goroutines": func(t *testing.T, ranks int, args ...string) *exec.Cmd {
		return weft(t, append([]string{fmt.Sprint("WEFT_GOROUTINES=", ranks)}, args...)...)
	},
}

func TestRunShowsTheFirstFailure(t *testing.T) {
	for name, starter := range starters {
		for way, status := range map[string]int{"error": 7, "busy": 7, "revoke": 7, "panic": 2, "abort": 42} {
			t.Run(name+"/"+way, func(t *testing.T) {
				e := finish(t, starter(t, 4, "test-fail", way))
				assert.Equal(t, status, e.status, e.stderr)
				assert.Regexp(t, `(?m)^weft: rank 2: .*the real cause$`, e.stderr)
				assert.Equal(t, 1, strings.Count(e.stderr, "weft: rank"), e.stderr)
				assert.Equal(t, way == "panic", strings.Contains(e.stderr, "programs_test.go:"), e.stderr)
			})
		}
	}
}

func TestAPanicUnderADeferredCloseIsShown(t *testing.T) {
	for _, name := range []string{"run", "hydra"} {
		t.Run(name, func(t *testing.T) {
			e := finish(t, starters[name](t, 4, "test-defer", "die"))
			assert.NotZero(t, e.status)
			assert.Regexp(t, `(?s)^weft: rank 2: it panicked at \S+programs_test.go:\d+\n.*panic: the real cause`, e.stderr)
			if name == "run" {
				assert.Contains(t, e.stderr, "weft run: rank 2 exited with status 2")
			}
			succeed(t, starters[name](t, 3, "test-defer", "recover"))
		})
	}
}

// hang has rank 2 keep the others waiting, until standard input ends.
func hang(args []string) error {
	comm.Run(func(ctx context.Context, world *comm.Comm) error {
		switch world.Rank() {
		case 0:
			go func() {
				_, _ = os.Stdin.Read(make([]byte, 1))
				world.Abort(9, nil)
			}()
			return comm.Barrier(ctx, world)
		case 2:
			if err := comm.Send(ctx, world, []float32{1, 2, 3}, 1, 41); err != nil {
				return err
			} else if args[0] == "deadlock" {
				fmt.Println("ready")
				_, err = comm.Probe(ctx, world, 1, 43)
				return err
			}
			<-ctx.Done()
			return nil
		}
		_, err := comm.Recv(ctx, world, make([]float32, 3), 2, 42)
		return err
	})
	return nil
}

// readUntil returns a job's standard error, up to a line with this text. It calls poke meanwhile.
func readUntil(t *testing.T, cmd *exec.Cmd, text string, poke func()) string {
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	cmd.Args, cmd.Path = append([]string{"sh", "-c", `exec "$@" 2>&1`, "sh"}, cmd.Args...), "/bin/sh"
	r := start(t, cmd)
	var seen []string
	for line := ""; !strings.Contains(line, text); seen = append(seen, line) {
		if line = r.line(); line == "ready" {
			poke()
		}
	}
	require.NoError(t, in.Close())
	seen = append(seen, r.wait().stdout)
	return strings.Join(seen, "\n")
}

func TestAJobThatHangsSaysWhy(t *testing.T) {
	for name, summary := range map[string]string{"run": "weft run: ", "goroutines": "weft: "} {
		t.Run(name, func(t *testing.T) {
			cmd := starters[name](t, 3, "test-hang", "busy")
			cmd.Env = append(cmd.Env, "WEFT_REPORT_AFTER=300ms")
			out := readUntil(t, cmd, summary+"ranks 0, 1 wait for rank 2, which is in no call of comm, but at ", func() {})
			assert.Regexp(t, `rank 0 is in comm.Barrier at \S+programs_test.go:\d+`, out)
			assert.Regexp(t, `rank 1 is in comm.Recv at \S+programs_test.go:\d+`, out)
			assert.Contains(t, out, "rank 1 awaits a recv of 3 float32 from rank 2 with tag 42")
			assert.Contains(t, out, "rank 1 has not received 3 float32 from rank 2 with tag 41")
			assert.NotContains(t, out, "rank 2 is in comm")
		})
	}
}

// late has rank 0 wait for the end of its standard input, before it joins or before it closes.
func late(args []string) error {
	pause := func(before string) {
		if args[0] == before && os.Getenv("PMI_RANK") == "0" {
			_, _ = os.Stdin.Read(make([]byte, 1))
		}
	}
	pause("join")
	comm.Config{CQ: fabric.CQConfig{ManualProgress: true}}.Run(func(context.Context, *comm.Comm) error {
		pause("close")
		return nil
	})
	return nil
}

func TestAJobThatHangsAtEitherEndSaysWhy(t *testing.T) {
	for before, want := range map[string][]string{
		"join":  {"rank 1 is in comm.Join", "rank 1 awaits the ranks that have not joined"},
		"close": {"rank 1 is in comm.Close at the end of Run", "weft run: rank 1 waits for rank 0"},
	} {
		cmd := starters["run"](t, 2, "test-late", before)
		cmd.Env = append(cmd.Env, "WEFT_REPORT_AFTER=300ms", "WEFT_PROFILE="+filepath.Join(t.TempDir(), "profile.json"))
		assert.Contains(t, readUntil(t, cmd, want[1], func() {}), want[0])
	}
}

func TestASignalShowsADeadlock(t *testing.T) {
	cmd := starters["run"](t, 3, "test-hang", "deadlock")
	done := make(chan struct{})
	defer close(done)
	out := readUntil(t, cmd, "weft run: deadlock: ranks 1, 2 wait for each other", func() {
		go func() { // until all ranks have come as far as their waits
			for tick := time.Tick(1500 * time.Millisecond); cmd.Process.Signal(syscall.SIGUSR1) == nil; {
				select {
				case <-tick:
				case <-done:
					return
				}
			}
		}()
	})
	assert.Contains(t, out, "rank 2 awaits a message from rank 1 with tag 43")
}

func buildExample(t *testing.T, name string) string {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("the go command is needed to build the example")
	}
	path := filepath.Join(t.TempDir(), name)
	succeed(t, exec.Command("go", "build", "-buildvcs=false", "-o", path, "github.com/weft-fabric/weft/examples/"+name))
	return path
}

func TestProfileOfAJob(t *testing.T) {
	file := filepath.Join(t.TempDir(), "profile.json")
	e := finish(t, weft(t, "WEFT_PROFILE="+file, "run", "-n", "3", buildExample(t, "heat"), "--size", "10", "--steps", "5"))
	require.Zero(t, e.status, e.stderr)
	for rank, bytes := range []int{800, 1600, 800} {
		assert.Regexp(t, fmt.Sprintf(`Sendrecv +%d +10 +%d `, rank, bytes), e.stderr)
	}
	timeline, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Equal(t, 30, strings.Count(string(timeline), `"Sendrecv"`))
}

func TestWorkersSurviveADeath(t *testing.T) {
	program := []string{buildExample(t, "workers"), "--below", "500000", "--kill", "1"}
	for _, provider := range []string{"auto", "sockets"} {
		for _, ranks := range []string{"2", "3"} {
			e := finish(t, weft(t, append([]string{"WEFT_PROVIDER=" + provider, "run", "--keep-going", "-n", ranks}, program...)...))
			assert.Equal(t, "41538 primes below 500000\n", e.stdout, e.stderr)
			assert.Contains(t, e.stderr, "rank 1 was killed by SIGKILL")
			assert.Zero(t, e.status)
		}
	}
}

func TestKeepGoingStillFails(t *testing.T) {
	e := finish(t, weft(t, "run", "--keep-going", "-n", "3", "sh", "-c", `[ $PMI_RANK != 1 ] || exit 5; echo done`))
	assert.Equal(t, ending{"done\ndone\n", e.stderr, 5}, e, "no rank closed a world")
	assert.Equal(t, 42, finish(t, weft(t, "run", "--keep-going", "-n", "4", self, "test-fail", "abort")).status)
}
