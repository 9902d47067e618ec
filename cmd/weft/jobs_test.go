package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// hydra prepares a job under MPICH's launcher. That listens on every interface,
// so it gets a network namespace of its own.
func hydra(t *testing.T, ranks int, args ...string) *exec.Cmd {
	path, err := exec.LookPath("mpiexec.hydra")
	if err != nil {
		t.Skip("mpiexec.hydra is not installed (Debian's mpich)")
	}
	isolated := func(args ...string) *exec.Cmd {
		cmd := weft(t, append([]string{"test-loopback"}, args...)...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		if os.Getuid() != 0 {
			cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
			cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		}
		return cmd
	}
	if out, err := isolated().CombinedOutput(); err != nil {
		t.Skipf("cannot make a network namespace for mpiexec.hydra: %v %s", err, out)
	}
	return isolated(append([]string{path, "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", strconv.Itoa(ranks)}, args...)...)
}

func TestHydraServesPMI(t *testing.T) {
	assert.Equal(t, perRank(5, "rank %d of 5"), sortedLines(succeed(t, hydra(t, 5, self, "test-exchange"))))
	assert.Equal(t, 42, finish(t, hydra(t, 3, self, "test-abort")).status)
}

// This launcher shows a value only after a barrier.
func TestHydraAndARankThatLeavesEarly(t *testing.T) {
	succeed(t, hydra(t, 3, self, "test-leave", "close"))
	e := finish(t, hydra(t, 3, "-disable-auto-cleanup", self, "test-leave", "exit"))
	assert.Contains(t, e.stderr, "rank 2 died, or exited without Close")
}

func buildProgram(t *testing.T, folder, pkg string) string {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("the go command is needed to build", pkg)
	}
	path := filepath.Join(folder, filepath.Base(pkg))
	succeed(t, exec.Command("go", "build", "-buildvcs=false", "-o", path, "github.com/weft-fabric/weft/"+pkg))
	return path
}

func TestHeatHasOneChecksum(t *testing.T) {
	heat := buildProgram(t, t.TempDir(), "examples/heat")
	program := []string{heat, "--size", "101", "--steps", "40"}

	alone := exec.Command(heat, program[1:]...)
	alone.Env = []string{"WEFT_INTERFACE=lo"}
	checksum := succeed(t, alone)
	require.Regexp(t, `^checksum=[0-9a-f]+\n$`, checksum)

	// A launcher may exit 0 with a rank stuck, so each rank reports its own end.
	reporting := append([]string{"sh", "-c", `"$@"; echo "rank $PMI_RANK: status $?"`, "sh"}, program...)
	launchers := map[string]func(*testing.T, int) *exec.Cmd{
		"run": func(t *testing.T, n int) *exec.Cmd {
			return weft(t, append([]string{"run", "-n", strconv.Itoa(n)}, reporting...)...)
		},
		"hydra": func(t *testing.T, n int) *exec.Cmd { return hydra(t, n, reporting...) },
	}
	for launcher, counts := range map[string][]int{"run": {1, 2, 3, 7, 64}, "hydra": {1, 2, 9}} {
		for _, provider := range []string{"sockets", "shm", "auto"} {
			for _, n := range counts {
				t.Run(fmt.Sprint(launcher, "/", provider, "/", n), func(t *testing.T) {
					cmd := launchers[launcher](t, n)
					cmd.Env = append(cmd.Env, "WEFT_PROVIDER="+provider)
					e := finish(t, cmd)
					assert.Equal(t, slices.Concat(sortedLines(checksum), perRank(n, "rank %d: status 0")), sortedLines(e.stdout))
					assert.Empty(t, e.stderr)
					assert.Zero(t, e.status)
				})
			}
		}
	}
}
