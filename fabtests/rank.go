package fabtests

import (
	"context"
	"fmt"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// A rank is one participant in a case: a goroutine or a process, as the variant
// says. Every rank runs the same body, with variables of its own. It is also
// the body's TestingT.
type rank struct {
	*node // the rank's own endpoint; nil in a bare case, and in a spawned rank
	variant

	id, size int
	peers    []fabric.Peer // by rank, this one included
	names    []fabric.Name
	other    fabric.Peer // rank 1 for rank 0, and rank 0 for the rest
	siblings []*node     // those in the rank's domain that have a queue of their own

	ctx      context.Context
	provider fabric.Provider
	info     fabric.Info
	spec     *spec
	job      job

	inbox   <-chan letter
	held    []letter // taken from the inbox while listening to another rank
	mail    func(letter)
	world   *world       // nil in another process
	gone    map[int]bool // ranks that rank 0 no longer waits for
	still   bool         // waiting for a letter makes no progress
	exiting bool         // the process exits as soon as the body ends

	mu       sync.Mutex
	ended    bool
	cleanups []func()
}

func newRank(ctx context.Context, p fabric.Provider, c Case, j job, inbox <-chan letter, mail func(letter), w *world) *rank {
	return &rank{
		variant: c.variant, id: j.Rank, size: c.spec.size(), ctx: ctx, provider: p, spec: c.spec, job: j,
		inbox: inbox, mail: mail, world: w, gone: map[int]bool{},
	}
}

// play runs the rank from start to end, and gives exactly one verdict.
func (r *rank) play() {
	defer r.end(Pass, "")
	defer r.cleanUp()
	defer r.catch()
	var err error
	r.info, err = fabric.Query(r.provider, fabric.Hints{Config: r.job.Config})
	require.NoError(r, err)
	if r.id >= r.size {
		r.spec.body(r)
		return
	}
	if !r.spec.bare {
		r.join(nil)
	}
	r.spec.body(r)
	r.meet()
	if r.node != nil && !r.closed {
		r.quiet() // so every case checks that nothing ended twice
		r.shut()
	}
}

// join opens the rank's endpoint, and inserts those of all ranks.
func (r *rank) join(tune func(*settings)) {
	r.node, r.siblings = r.open(tune), nil
	r.introduce()
}

// introduce inserts the present endpoints of all ranks.
func (r *rank) introduce() {
	r.names = nil
	for id := range r.size {
		r.names = append(r.names, share(r, id, r.ep.Name()))
	}
	var err error
	r.peers, err = r.av.InsertAll(r.names)
	require.NoError(r, err)
	require.Len(r, r.peers, r.size)
	r.other = r.peers[0]
	if r.id == 0 && r.size > 1 {
		r.other = r.peers[1]
	}
}

// rejoin replaces every rank's endpoint.
func (r *rank) rejoin(tune func(*settings)) {
	r.meet()
	r.shut()
	r.join(tune)
}

func (r *rank) end(o Outcome, detail string) {
	r.mu.Lock()
	first := !r.ended
	r.ended = true
	r.mu.Unlock()
	if first {
		r.mail(letter{From: r.id, Outcome: o, Detail: detail, Exiting: r.exiting && r.world == nil})
	}
}

var (
	directories = regexp.MustCompile(`\S*/(\w+\.(go|s):\d+)`)
	plumbing    = regexp.MustCompile(`(rank|world|child|waitgroup|asm_\w+)\.(go|s):\d+`)
)

// Errorf fails the case. It folds testify's report into one line.
func (r *rank) Errorf(format string, args ...any) { // any: as in fmt
	const longest = 2000
	text := plumbing.ReplaceAllString(directories.ReplaceAllString(fmt.Sprintf(format, args...), "$1"), "")
	text = strings.Replace(strings.Join(strings.Fields(text), " "), "Error Trace:", "at", 1)
	if r.ctx.Err() == context.DeadlineExceeded {
		text = fmt.Sprintf("hung for %v %s", r.job.Timeout, text)
	}
	r.end(Fail, text[:min(len(text), longest)])
}

// FailNow ends the calling goroutine.
func (r *rank) FailNow() {
	r.end(Fail, "failed")
	runtime.Goexit()
}

func (r *rank) skip(reason string) {
	r.end(Skip, reason)
	runtime.Goexit()
}

func (r *rank) catch() {
	if p := recover(); p != nil {
		r.Errorf("panic: %v %s", p, debug.Stack())
	}
}

// cleanup runs f when the rank ends, before those that were added earlier.
func (r *rank) cleanup(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cleanups = append(r.cleanups, f)
}

func (r *rank) cleanUp() {
	defer r.catch()
	r.mu.Lock()
	cleanups := r.cleanups
	r.mu.Unlock()
	for _, f := range slices.Backward(cleanups) {
		f()
	}
}

// together runs f(0) to f(n-1) in goroutines that may assert, and waits for them.
func (r *rank) together(n int, f func(i int)) {
	var group sync.WaitGroup
	for i := range n {
		group.Go(func() {
			defer r.catch()
			f(i)
		})
	}
	group.Wait()
	r.mu.Lock()
	failed := r.ended
	r.mu.Unlock()
	if failed {
		runtime.Goexit()
	}
}

// count is the length of a loop. It is the same on every rank.
func (r *rank) count(quick, full int) int {
	n := quick
	if r.job.Full {
		n = full
	} else if r.minimum {
		n /= 4
	}
	return max(n/r.job.Slowdown, min(quick, 6))
}

// bulk is the size of a long transfer. The smallest buffers and a slow machine
// get less, which is still many times the largest piece that they move at once.
func (r *rank) bulk(size int) int {
	if !r.job.Full && (r.minimum || r.job.Slowdown > 1) {
		return size / 4
	}
	return size
}

// limit stretches a time limit for a slow machine.
func (r *rank) limit(d time.Duration) time.Duration {
	return d + d*time.Duration(r.job.Slowdown-1)/4
}

// moment is how long a case watches for something that must not happen.
func (r *rank) moment() time.Duration {
	if r.job.Full {
		return r.limit(500 * time.Millisecond)
	}
	return r.limit(5 * time.Millisecond)
}

// within returns a context that ends after d, or with the case.
func (r *rank) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(r.ctx, d)
	r.cleanup(cancel)
	return ctx
}
