// Package launch runs the ranks of a job, for "weft run".
//
// One process decides everything and serves PMI to all ranks. It runs them itself
// on this machine, or has an agent on each host do so. Both use package local.
//
// It takes over the process: its signals, its standard streams, and the waiting
// for all its children.
package launch

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/hostfile"
	"github.com/weft-fabric/weft/internal/launch/internal/keeper"
	"github.com/weft-fabric/weft/internal/launch/internal/lines"
	"github.com/weft-fabric/weft/internal/launch/internal/local"
	"github.com/weft-fabric/weft/internal/pmiserver"
	"github.com/weft-fabric/weft/internal/waits"
)

// MaxRanks is the size of the largest job.
const MaxRanks = 4096

// Config describes a job.
type Config struct {
	Command   []string
	Size      int
	Hosts     []hostfile.Host // with all the ranks among them; nil for this machine
	RSH       string          // the command that reaches a host; "" for ssh, and none for this machine
	Shared    bool            // the hosts have weft and the program at the same paths
	Label     bool            // put the rank before each line
	Bind      bool            // give each rank its share of the processors
	KeepGoing bool            // a rank that fails, or a host that is lost, does not end the job
	Timeout   time.Duration   // for the whole job, unless it is 0
	Grace     time.Duration   // from a signal that ends the job to SIGKILL; 0 for the defaults
}

// The defaults of Config.Grace.
const (
	failureGrace   = 2 * time.Second // after a failure
	interruptGrace = 5 * time.Second // after a signal or the timeout, and for a rank that panics
)

const messagePrefix = "weft run: "

// filterTime is the least that filters get, after a job that went well.
const filterTime = 10 * time.Second

// A job belongs to the goroutine in Run. Others reach it through post.
type job struct {
	Config
	server         *pmiserver.Server
	stdout, stderr *lines.Stream
	events         chan func()
	ranks          []rank
	hosts          []*host
	remotes        *remotes // nil without a list of hosts

	unready, busy, unfinished int // hosts that are not ready yet; not idle; not finished
	connections               int // to hosts
	copiers                   int // goroutines with output or a verdict still to deliver
	finishing                 bool
	abandoned                 bool // we wait for output no longer

	blame
	interruption
	reports
}

// A host is where some of the ranks run.
type host struct {
	name                  string // "" without a list of hosts
	orders                chan local.Order
	hangUp                func() // nil unless it has an agent
	ready, idle, finished bool
	paused                bool
}

// Serve returns at once, unless [Run] started this process to help it.
func Serve() {
	keeper.Serve()
	serveAgent()
}

// Run runs a job to its end, and returns the status to exit with. If that is
// not 0 it has said why. The program must call [Serve] first.
func Run(cfg Config) int {
	j := &job{
		Config: cfg, server: pmiserver.New("weft_"+strconv.Itoa(os.Getpid()), cfg.Size),
		events: make(chan func(), 256), ranks: make([]rank, cfg.Size), reports: reports{collector: waits.New(cfg.Size)},
	}
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE) // a closed output is then an error
	if inputIsTerminal() {
		signal.Ignore(unix.SIGTTIN) // a read from the background is then an error
	}
	j.stdout, j.stderr = openOutputs(func(err error) { j.post(func() { j.outputFailed(err) }) })
	j.server.Watch(j.watchPut)
	j.listenForSignals()
	if cfg.Timeout > 0 {
		j.after(cfg.Timeout, j.timeOut)
	}

	if cfg.Hosts == nil {
		j.startHere()
	} else if err := j.startRemotes(); err != nil {
		j.fail(&failure{status: 1, reason: err.Error(), rank: nobody})
	}
	j.serveUntil(func() bool { return j.unfinished == 0 })
	j.server.Leave(0) // frees those that wait for a rank that never started
	j.awaitOutput()
	j.stopRemotes()
	status, reason := j.verdict()
	if status != 0 {
		j.say(reason)
	}
	j.awaitOutput()
	return status
}

// post has the job's goroutine call f.
func (j *job) post(f func()) { j.events <- f }

func (j *job) after(d time.Duration, f func()) { time.AfterFunc(d, func() { j.post(f) }) }

func (j *job) serveUntil(done func() bool) {
	for !done() {
		(<-j.events)()
	}
}

// awaitOutput waits for a slow reader for any time, unless the job was told to end.
func (j *job) awaitOutput() {
	late := false
	j.after(max(j.Grace, failureGrace), func() { late = true })
	j.serveUntil(func() bool { return j.copiers == 0 || late && (j.abandoned || j.interrupted) })
}

// spawn runs a copier. Only the job's goroutine may call it.
func (j *job) spawn(copier func()) {
	j.copiers++
	go func() {
		copier()
		j.post(func() { j.copiers-- })
	}()
}

// say prints a message of ours, without waiting for the reader.
func (j *job) say(text string) {
	j.spawn(func() {
		w := j.stderr.Writer("")
		fmt.Fprintln(w, messagePrefix+text)
		_ = w.Close()
	})
}

func (j *job) addHost(name string, ranks []int) *host {
	h := &host{name: name, orders: make(chan local.Order, 256)}
	for _, number := range ranks {
		j.ranks[number].host = h
	}
	j.hosts = append(j.hosts, h)
	j.unready++
	j.busy++
	j.unfinished++
	return h
}

// startHere runs all the ranks as our own children.
func (j *job) startHere() {
	path, err := exec.LookPath(j.Command[0])
	var input *os.File
	if err == nil {
		input, err = j.openInput()
	}
	if err != nil {
		j.handle(&host{}, local.CannotStart(j.Command[0], err))
		return
	}
	plan := local.Plan{Path: path, Args: j.Command, Env: os.Environ(), Size: j.Size, Bind: j.Bind}
	for number := range j.Size {
		plan.Ranks = append(plan.Ranks, number)
	}
	h := j.addHost("", plan.Ranks)
	here := &local.Host{Plan: plan, Input: input, Orders: h.orders}
	here.Tell = func(e local.Event) { j.post(func() { j.handle(h, e) }) }
	here.Attach = func(number int, s local.Streams) { j.post(func() { j.attach(number, s) }) }
	go func() {
		clean := here.Run()
		j.post(func() { j.hostSwept(h, clean) })
	}()
}

// attach serves a rank's descriptors.
func (j *job) attach(number int, s local.Streams) {
	label := ""
	if j.Label {
		label = strconv.Itoa(number) + ": "
	}
	j.spawn(func() { drain(j.stdout.Writer(label), s.Stdout) })
	j.spawn(func() { drain(j.stderr.Writer(label), s.Stderr) })
	j.spawn(func() {
		err := j.server.Serve(number, s.PMI)
		j.post(func() { j.served(number, err) })
		// To hang up now would make the rank fail, and hide the true cause.
		_, _ = io.Copy(io.Discard, s.PMI)
		_ = s.PMI.Close()
	})
}

func (j *job) handle(h *host, e local.Event) {
	if h.name != "" {
		e.Text = "host " + h.name + ": " + e.Text
	}
	switch e.Kind {
	case local.Ready:
		// No rank starts before every host has shown that it can run its own.
		h.ready = true
		if j.unready--; j.unready == 0 && j.failure == nil {
			j.order(local.Order{Kind: local.Start})
		}
	case local.Exited:
		j.exited(e)
	case local.Failed:
		j.fail(&failure{status: max(int(uint8(e.Status)), 1), reason: e.Text, rank: nobody})
	case local.Warned:
		j.say(e.Text)
	case local.Paused:
		j.hostPaused(h)
	case local.Idle:
		j.hostIdle(h)
	}
}

func (j *job) hostIdle(h *host) {
	if !h.idle {
		h.idle = true
		if j.busy--; j.busy == 0 {
			j.finish()
		}
	}
}

func (j *job) hostSwept(h *host, clean bool) {
	j.abandoned = j.abandoned || !clean // a survivor may hold a pipe for ever
	j.hostFinished(h)
}

func (j *job) hostFinished(h *host) {
	if !h.finished {
		h.finished = true
		j.unfinished--
		j.hostIdle(h)
	}
}

// order gives every host an order. It never waits: in a flood of signals, some are dropped.
func (j *job) order(o local.Order) {
	for _, h := range j.hosts {
		switch {
		case h.finished:
		case !h.ready && h.hangUp != nil:
			if o.Kind == local.End || o.Kind == local.Finish {
				h.hangUp()
			}
		case o.Kind != local.Pass || len(h.orders) < cap(h.orders)/2:
			h.orders <- o
		}
	}
}

// finish has the hosts kill whatever is left.
func (j *job) finish() {
	if j.finishing {
		return
	}
	j.finishing = true
	linger := max(j.Grace, filterTime)
	if j.failure != nil {
		linger = max(j.Grace, failureGrace)
	}
	j.order(local.Order{Kind: local.Finish, Linger: linger})
}

func (j *job) grace(otherwise time.Duration) time.Duration { return cmp.Or(j.Grace, otherwise) }

func (j *job) outputFailed(err error) {
	f := &failure{status: 1, reason: "cannot write the job's output: " + err.Error(), rank: nobody}
	if errors.Is(err, unix.EPIPE) {
		f.status = 128 + int(unix.SIGPIPE)
	}
	j.fail(f)
}
