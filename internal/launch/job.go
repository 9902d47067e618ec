// Package launch runs the ranks of a job on this machine, for "weft run".
//
// It takes over the process: its signals, its standard streams, and the waiting
// for all its children.
package launch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/pmiserver"
)

// MaxRanks is the size of the largest job.
const MaxRanks = 4096

const (
	// failureGrace is the time from SIGTERM to SIGKILL, after a rank has failed.
	failureGrace = 2 * time.Second
	// interruptGrace is the time that ranks get to act on a signal passed on.
	interruptGrace = 5 * time.Second
)

// A Failure says why a job ended early.
type Failure struct {
	Status int // to exit with, from 1 to 255
	reason string
	rank   int // the one to blame, or -1
}

func (f *Failure) Error() string { return f.reason }

// A job belongs to the goroutine in Run. Others reach it through its channels.
type job struct {
	size   int
	keeper *keeper
	server *pmiserver.Server
	live   map[int]int // ranks that were not reaped yet, by process id

	signals, children chan os.Signal
	served            chan served // the end of each rank's talk with the server
	outputFailed      chan error
	copiers           sync.WaitGroup // all that serve a rank's descriptors

	failure     *Failure
	dying       map[int]bool // processes that were exiting when the first failure was seen
	stranded    *Failure     // takes effect if the missing rank gives no better reason
	interrupted bool
	quitters    []int        // ranks that exited with 0 before any failure, in that order
	unfinished  map[int]bool // ranks that joined, and did not finalize
	deadline    <-chan time.Time
}

type served struct {
	rank int
	err  error
}

// Run runs size copies of a command to their end. The error is a *Failure if the
// job failed or could not start. The program must call [ServeKeeper] first.
func Run(size int, command []string) error {
	path, err := exec.LookPath(command[0])
	if err != nil {
		return cannotStart(command[0], err)
	}
	// A child's parent-death signal is tied to the thread that started it.
	runtime.LockOSThread()
	// Orphans become our children, so that none can slip away.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	j := &job{
		size: size, server: pmiserver.New("weft_"+strconv.Itoa(os.Getpid()), size), live: map[int]int{}, unfinished: map[int]bool{},
		signals: make(chan os.Signal, 8), children: make(chan os.Signal, 1),
		served: make(chan served, size), outputFailed: make(chan error, 2),
	}
	signal.Notify(j.children, unix.SIGCHLD)
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE) // a closed output is then an error
	for _, s := range passedOn {
		if s != unix.SIGHUP || !signal.Ignored(s) { // as nohup leaves it
			signal.Notify(j.signals, s)
		}
	}
	if j.keeper, err = startKeeper(); err != nil {
		return fmt.Errorf("start the job's keeper: %w", err)
	}

	stdout, stderr := openSinks(j.outputFailed)
	for rank := 0; rank < size && j.failure == nil; rank++ {
		if err := j.start(rank, path, command, stdout, stderr); err != nil {
			j.fail(cannotStart(command[0], err))
		}
		j.reap()
		if len(j.signals) > 0 {
			j.passOn((<-j.signals).(syscall.Signal))
		}
	}
	j.supervise()
	j.finish()
	if j.failure == nil {
		return nil
	}
	j.nameQuitter()
	stderr.endLine()
	return j.failure
}

// cannotStart uses the statuses that a shell would.
func cannotStart(program string, err error) *Failure {
	f := &Failure{Status: 126, rank: -1}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		f.Status = 127
	}
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	f.reason = fmt.Sprintf("cannot start %q: %v", program, err)
	if st, err := os.Stat(program); err == nil && !st.IsDir() && !strings.Contains(program, "/") {
		f.reason += "; for the one in this directory, write ./" + program
	}
	return f
}

func (j *job) supervise() {
	for len(j.live) > 0 {
		select {
		case <-j.children:
			j.reap()
		case s := <-j.signals:
			if !j.passOn(s.(syscall.Signal)) {
				return
			}
		case s := <-j.served:
			j.judge(s)
		case err := <-j.outputFailed:
			j.fail(outputFailure(err))
		case <-j.deadline:
			if j.failure != nil {
				return
			}
			j.fail(j.stranded)
		}
	}
}

// finish ends what is left of the job, and waits for the last of its output.
func (j *job) finish() {
	j.keeper.signal(unix.SIGKILL)
	survivors := killDescendants(j.children)
	j.keeper.close()
	clear(j.live)
	j.server.Leave(0)
	if survivors != nil {
		j.fail(&Failure{1, survivors.Error(), -1})
	}
	j.deadline = time.After(failureGrace)
	copied := make(chan struct{})
	go func() {
		j.copiers.Wait()
		close(copied)
	}()
	for done := false; !done || len(j.served)+len(j.outputFailed)+len(j.signals) > 0; {
		select {
		case <-copied:
			done, copied = true, nil
		case s := <-j.served:
			j.judge(s)
		case err := <-j.outputFailed:
			j.fail(outputFailure(err))
		case s := <-j.signals:
			if !j.passOn(s.(syscall.Signal)) {
				return
			}
		case <-j.deadline:
			// A slow reader is waited for, but not a survivor that holds a pipe.
			if j.interrupted || survivors != nil {
				return
			}
		}
	}
}

// fail ends the job, unless it is ending already.
func (j *job) fail(f *Failure) {
	if j.failure != nil {
		return
	}
	j.failure, j.dying = f, map[int]bool{}
	for pid := range j.live {
		j.dying[pid] = readStat(pid).exiting
	}
	j.signal(unix.SIGTERM)
	j.signal(unix.SIGCONT)
	j.deadline = time.After(failureGrace)
}

func outputFailure(err error) *Failure {
	f := &Failure{1, "cannot write the job's output: " + err.Error(), -1}
	if errors.Is(err, unix.EPIPE) {
		f.Status = 128 + int(unix.SIGPIPE)
	}
	return f
}

func (j *job) reap() {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if err != nil || pid == 0 {
			return
		}
		if pid == j.keeper.pid {
			j.keeper.pid = 0
			j.fail(&Failure{1, "the job's keeper process was killed", -1})
		} else if rank, ok := j.live[pid]; ok {
			delete(j.live, pid)
			j.server.Leave(rank)
			j.exited(rank, pid, status)
		}
	}
}

func (j *job) exited(rank, pid int, status unix.WaitStatus) {
	f := &Failure{status.ExitStatus(), fmt.Sprintf("rank %d exited with status %d", rank, status.ExitStatus()), rank}
	if status.Signaled() {
		f = &Failure{128 + int(status.Signal()), fmt.Sprintf("rank %d was killed by %s", rank, unix.SignalName(status.Signal())), rank}
	}
	switch {
	case f.Status == 0:
		if j.failure == nil || j.dying[pid] {
			j.quitters = append(j.quitters, rank)
		}
		if j.stranded != nil && j.stranded.rank == rank {
			j.fail(j.stranded)
		}
	case j.failure == nil:
		j.fail(f)
	case j.dying[pid] && j.failure.rank >= 0 && j.failure.Status == 1 && f.Status != 1:
		// A dying process closes its links before it can be reaped, so a rank that
		// gives up on seeing that may overtake it. The less common status is the cause.
		j.failure = f
	}
}

// nameQuitter adds, to the failure of a rank, an earlier one that exited with 0 and
// did not finalize. Alone that is no failure, since no rank may have needed it any
// more. But any that did has got an error for it.
func (j *job) nameQuitter() {
	for _, rank := range j.quitters {
		if j.failure.rank >= 0 && j.unfinished[rank] {
			j.failure.reason += fmt.Sprintf(", after rank %d exited without closing the world (no PMI finalize)", rank)
			return
		}
	}
}

// judge takes the end of a rank's talk with the server.
func (j *job) judge(s served) {
	var abort *pmiserver.AbortError
	var stranded *pmiserver.StrandedError
	f := &Failure{1, fmt.Sprintf("rank %d %v", s.rank, s.err), s.rank}
	switch {
	case s.err == nil: // its exit status will tell
	case errors.Is(s.err, pmiserver.ErrUnfinished):
		j.unfinished[s.rank] = true
	case errors.As(s.err, &abort):
		f.Status = max(int(uint8(abort.Status)), 1)
		if j.failure != nil && j.failure.rank == s.rank {
			j.failure = f // its exit overtook its request
		}
		j.fail(f)
	case errors.As(s.err, &stranded):
		f.rank = stranded.Missing
		if !j.isLive(f.rank) {
			j.fail(f)
		} else if j.failure == nil && j.stranded == nil {
			j.stranded, j.deadline = f, time.After(failureGrace)
		}
	default:
		j.fail(f)
	}
}

func (j *job) isLive(rank int) bool {
	for _, r := range j.live {
		if r == rank {
			return true
		}
	}
	return false
}
