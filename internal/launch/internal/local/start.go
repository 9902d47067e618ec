package local

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/keeper"
	"github.com/weft-fabric/weft/internal/launch/internal/proc"
)

type rank struct {
	number int
	ended  bool         // an End has reached it
	joined atomic.Int32 // the process that speaks PMI, which a wrapper may have started
}

// prepare does what comes before the first rank.
func (h *Host) prepare() (err error) {
	h.strangers, h.inherited = map[int]bool{}, map[proc.Pipe]bool{}
	if h.reap() {
		for _, p := range proc.All() {
			h.strangers[p.PID] = p.Parent == os.Getpid()
		}
	}
	for _, pipe := range proc.Inputs(os.Getpid()) {
		h.inherited[pipe] = true
	}

	const perRank, spare = 3, 32
	var limit unix.Rlimit
	if need := uint64(perRank*len(h.Ranks) + spare); unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Cur < need {
		return fmt.Errorf("%d ranks need %d open files, and the limit is %d: raise it with ulimit -n", len(h.Ranks), need, limit.Cur)
	}
	if h.Bind {
		if h.shares, err = shareProcessors(len(h.Ranks)); err != nil {
			return fmt.Errorf("bind the ranks: %w", err)
		}
	}
	// Orphans become our children, so that none can slip away.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	if h.keeper, err = keeper.Start(h.Folder); err != nil {
		return fmt.Errorf("start the job's keeper: %w", err)
	}
	h.group = h.keeper.PID

	h.Env = slices.DeleteFunc(slices.Clone(h.Env), func(v string) bool { return strings.HasPrefix(v, "PMI_") })
	setsThreads := func(v string) bool { return strings.HasPrefix(v, "GOMAXPROCS=") && v != "GOMAXPROCS=" }
	if len(h.Ranks) > runtime.GOMAXPROCS(0) && !slices.ContainsFunc(h.Env, setsThreads) {
		// The ranks take turns already, and a second thread of each would only be in the way.
		h.Env = slices.DeleteFunc(h.Env, func(v string) bool { return v == "GOMAXPROCS=" }) // Go reads the first
		h.Env = append(h.Env, "GOMAXPROCS=1")
	}
	h.Env = append(h.Env, h.keeper.Mark, "PMI_FD=3", "PMI_SIZE="+strconv.Itoa(h.Size))
	return nil
}

// CannotStart returns the event for a program that does not start, with the status
// that a shell would give.
func CannotStart(program string, err error) Event {
	e := Event{Kind: Failed, Status: 126}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		e.Status = 127
	}
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	e.Text = fmt.Sprintf("cannot start %q: %v", program, err)
	if st, err := os.Stat(program); err == nil && !st.IsDir() && !strings.Contains(program, "/") {
		e.Text += "; for the one in this directory, write ./" + program
	}
	return e
}

func (h *Host) startNext() {
	index := len(h.Ranks) - len(h.pending)
	h.pending = h.pending[1:]
	if err := h.start(index); err != nil {
		h.pending = nil
		h.Tell(CannotStart(h.Args[0], err))
	}
}

func (h *Host) start(index int) (err error) {
	r := &rank{number: h.Ranks[index]}
	input := h.Input
	if r.number > 0 {
		if input, err = os.Open(os.DevNull); err != nil {
			return err
		}
	}
	var ours []*os.File
	theirs := []uintptr{input.Fd()} // by number: the three streams, and PMI_FD
	defer func() {
		_ = input.Close()
		for i, f := range ours {
			_ = unix.Close(int(theirs[i+1]))
			if err != nil {
				_ = f.Close()
			}
		}
	}()
	for _, open := range []func() ([2]int, error){openPipe, openPipe, openSocket} {
		fds, err := open()
		if err != nil {
			return err
		}
		_ = unix.SetNonblock(fds[0], true) // without it, a read just takes a thread
		ours, theirs = append(ours, os.NewFile(uintptr(fds[0]), "rank")), append(theirs, uintptr(fds[1]))
	}

	if h.Bind {
		if err := unix.SchedSetaffinity(0, &h.shares[index]); err != nil {
			return err
		}
		defer func() { _ = unix.SchedSetaffinity(0, &h.shares[len(h.Ranks)]) }()
	}
	pid, err := syscall.ForkExec(h.Path, h.Args, &syscall.ProcAttr{
		Env: append(h.Env, "PMI_RANK="+strconv.Itoa(r.number)), Files: theirs,
		Sys: &syscall.SysProcAttr{Setpgid: true, Pgid: h.group, Pdeathsig: unix.SIGKILL},
	})
	if err != nil {
		return err
	}
	h.live[pid] = r
	h.Attach(r.number, Streams{&output{file: ours[0], flow: &h.flow}, &output{file: ours[1], flow: &h.flow}, pmiSocket{ours[2], r}})
	return nil
}

func openPipe() (fds [2]int, err error) {
	err = unix.Pipe2(fds[:], unix.O_CLOEXEC)
	return fds, err
}

func openSocket() ([2]int, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		_ = unix.SetsockoptInt(fds[0], unix.SOL_SOCKET, unix.SO_PASSCRED, 1) // without it, Ask passes the rank over
	}
	return fds, err
}
