// Package local runs the ranks that a job has on this machine. It decides
// nothing: it takes orders, and tells of events.
//
// It takes over the waiting for all children of the process.
package local

import (
	"io"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/keeper"
	"github.com/weft-fabric/weft/internal/launch/internal/proc"
)

// A Plan says what to run.
type Plan struct {
	Path      string
	Args, Env []string
	Ranks     []int // those on this machine
	Size      int   // of the whole job
	Bind      bool
}

// Streams are the launcher's ends of a rank's descriptors.
type Streams struct {
	Stdout, Stderr io.ReadCloser
	PMI            io.ReadWriteCloser
}

// An Order is something to do to the ranks.
type Order struct {
	Kind   OrderKind
	Signal syscall.Signal
	Ranks  []int
	Linger time.Duration
}

// An OrderKind says what an Order does.
type OrderKind int

const (
	// Start starts the ranks. It answers Ready.
	Start OrderKind = iota
	// Pass sends Signal to the ranks and their children. SIGTSTP is answered with Paused.
	Pass
	// End is Pass for a signal that ends the job. It spares Ranks, and the filters
	// that output goes through. No more ranks are started.
	End
	// Ask sends Signal to the very processes that have joined the job as Ranks, if they catch it.
	Ask
	// Finish kills all that is left, and gives filters Linger to come to their end.
	// Given again, it can shorten that time.
	Finish
)

// An Event is something that happened here.
type Event struct {
	Kind   EventKind
	Rank   int
	Status unix.WaitStatus // of Exited; of Failed, the number to exit with
	Ended  bool            // the rank was still running when an End reached it
	Text   string
}

// An EventKind says what an Event tells of.
type EventKind int

const (
	// Ready says that the ranks can be started.
	Ready EventKind = iota
	// Exited tells of a rank's end.
	Exited
	// Failed tells, in Text, why the job cannot go on here.
	Failed
	// Warned tells, in Text, what the user should know.
	Warned
	// Paused answers a SIGTSTP.
	Paused
	// Idle says that no rank runs, or will, and that nothing is still acting on an End.
	Idle
)

// A Host runs a Plan. It belongs to the goroutine in Run.
type Host struct {
	Plan
	// Input becomes the standard input of rank 0, and is then closed.
	Input *os.File
	// Folder, unless it is "", is removed if this process is killed.
	Folder string
	Orders <-chan Order
	Tell   func(Event)
	// Attach takes over a rank's streams, and must read each to its end.
	Attach func(rank int, s Streams)

	keeper    *keeper.Keeper // nil once it is reaped
	group     int            // the ranks' process group
	children  chan os.Signal
	strangers map[int]bool       // children from before the job, such as a filter of our own output
	inherited map[proc.Pipe]bool // pipes that the ranks get from us to read
	shares    []unix.CPUSet      // of the processors, with Bind

	pending []int         // ranks that are not started yet
	live    map[int]*rank // ranks that are not reaped yet, by process id
	saving  []int         // processes that caught an End, and may outlive their wrapper
	started bool
	paused  bool
	flow    flow
}

// tick is how often we look for what no signal tells of.
const tick = 20 * time.Millisecond

// Run obeys the orders, and returns when it has carried out Finish. It reports
// whether no process is left. The program must call [keeper.Serve] first.
func (h *Host) Run() (clean bool) {
	// A child's parent-death signal and processors come from the thread that starts it.
	runtime.LockOSThread()
	h.live, h.children = map[int]*rank{}, make(chan os.Signal, 1)
	signal.Notify(h.children, unix.SIGCHLD)
	if err := h.prepare(); err != nil {
		h.Tell(Event{Kind: Failed, Status: 1, Text: err.Error()})
	} else {
		h.pending = h.Ranks
		h.Tell(Event{Kind: Ready})
	}
	always := make(chan struct{})
	close(always)
	for idle := false; ; {
		var canStart <-chan struct{}
		var lookAgain <-chan time.Time
		switch {
		case len(h.pending) > 0 && h.started && !h.paused:
			canStart = always
		case idle || len(h.pending)+len(h.live) > 0:
		case h.stillSaving():
			lookAgain = time.After(tick)
		default:
			idle = true
			h.Tell(Event{Kind: Idle})
		}
		select {
		case <-canStart:
			h.startNext()
		case <-lookAgain:
		case <-h.children:
			h.reap()
		case o := <-h.Orders:
			if o.Kind == Finish {
				return h.sweep(o.Linger)
			}
			h.obey(o)
		}
	}
}

func (h *Host) stillSaving() bool {
	for ; len(h.saving) > 0; h.saving = h.saving[1:] {
		if p := proc.Read(h.saving[0]); p.PID != 0 && !p.Dead {
			return true
		}
	}
	return false
}

// reap reports whether we have any child left.
func (h *Host) reap() bool {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if err != nil || pid == 0 {
			return err == nil
		}
		delete(h.strangers, pid)
		if h.keeper != nil && pid == h.keeper.PID {
			h.keeper = nil
			h.Tell(Event{Kind: Failed, Status: 1, Text: "the job's keeper process was killed"})
		} else if r := h.live[pid]; r != nil {
			delete(h.live, pid)
			h.Tell(Event{Kind: Exited, Rank: r.number, Status: status, Ended: r.ended})
		}
	}
}
