package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-fabric/weft/internal/cause"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/waits"
	"github.com/weft-fabric/weft/pmi"
)

// The goroutines of a rank under RunLocal bear these labels, which profiles and debuggers show.
const (
	rankLabel = "weft-rank"
	jobLabel  = "weft-job"
)

// summaryDelay is the time from the first rank's report to the summary of all.
const summaryDelay = 500 * time.Millisecond

var localJobs atomic.Uint64

// A localJob is the launcher of ranks that are goroutines.
type localJob struct {
	number uint64
	cancel context.CancelCauseFunc
	// calls is the observers' mutex. That all ranks pass through it shows the race detector
	// the order that their messages make, which it cannot see in shared memory or sockets.
	calls sync.Mutex

	mu        sync.Mutex
	values    [][]byte
	missing   int
	exchanged chan struct{}
	failure   error
	secondary bool
	reports   *waits.Collector
	summary   *time.Timer // set while one is due
}

// RunLocal is [Config.RunLocal] with the default settings.
func RunLocal(ctx context.Context, ranks int, program func(ctx context.Context, world *Comm) error) error {
	return Config{}.RunLocal(ctx, ranks, program)
}

// RunLocal runs a job whose ranks are goroutines of this process, for tests, the race detector and
// debuggers. The provider is shm, unless one is named.
//
// It returns when all ranks have. The first error, panic or [Comm.Abort] ends the others' context and
// revokes their communicators. It is the result, with its rank.
func (cfg Config) RunLocal(ctx context.Context, ranks int, program func(ctx context.Context, world *Comm) error) error {
	return cfg.runLocal(ctx, ranks, program, forever)
}

// runLocal waits for the other ranks for at most grace, once one has failed.
func (cfg Config) runLocal(ctx context.Context, ranks int, program func(context.Context, *Comm) error, grace time.Duration) error {
	if ranks < 1 || cfg.Startup != nil || cfg.Over != nil {
		return failed("run", invalid("%d ranks; want 1 or more, and a Config without Startup or Over", ranks))
	}
	cfg.Provider = cmp.Or(cfg.Provider, env.Provider.Text(), "shm")
	l := &localJob{
		number: localJobs.Add(1), values: make([][]byte, ranks), missing: ranks, exchanged: make(chan struct{}), reports: waits.New(ranks),
	}
	ctx, l.cancel = context.WithCancelCause(ctx)
	defer l.cancel(nil)
	var wg sync.WaitGroup
	for rank := range ranks {
		wg.Go(func() {
			pprof.Do(ctx, pprof.Labels(rankLabel, fmt.Sprint(rank), jobLabel, fmt.Sprint(l.number)), func(ctx context.Context) {
				l.run(ctx, cfg, rank, program)
			})
		})
	}
	returned := make(chan struct{})
	go func() {
		wg.Wait()
		close(returned)
	}()
	select {
	case <-returned:
	case <-ctx.Done():
	}
	select {
	case <-returned:
	case <-time.After(grace):
	}
	l.summarize()
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.failure
}

// runAlone is RunLocal for WEFT_GOROUTINES, which must not make a job out of each process of a larger one.
func (cfg Config) runAlone(ctx context.Context, ranks int, program func(context.Context, *Comm) error) error {
	launcher, err := pmi.Connect(ctx)
	if err == nil && launcher.Size() > 1 {
		return invalid("%s is set in a job of %d processes; want only one of the two", env.Goroutines, launcher.Size())
	} else if err == nil {
		err = launcher.Finalize(ctx)
	}
	if err != nil && !errors.Is(err, pmi.ErrNoLauncher) {
		return err
	}
	return cfg.runLocal(ctx, ranks, program, firstFailureWait) // the process's exit ends a rank that is in no call
}

func (l *localJob) run(ctx context.Context, cfg Config, rank int, program func(context.Context, *Comm) error) {
	cfg.Startup = &Startup{Rank: rank, Size: len(l.values), Exchange: func(ctx context.Context, own []byte) ([][]byte, error) {
		return l.exchange(ctx, rank, own)
	}}
	world, err := cfg.join(ctx, nil, runner{catches: true, local: l})
	if err != nil {
		l.note(rank, err)
		return
	}
	j := world.job
	j.call(ctx, program, func(err error) {
		l.fail(j, err)
		_ = j.leave() // its failure has been noted
	})
}

func (l *localJob) exchange(ctx context.Context, rank int, own []byte) ([][]byte, error) {
	l.mu.Lock()
	l.values[rank] = own
	if l.missing--; l.missing == 0 {
		close(l.exchanged)
	}
	l.mu.Unlock()
	select {
	case <-l.exchanged:
		return l.values, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// note keeps the first failure, unless it was only the result of a later one.
func (l *localJob) note(rank int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	secondary := isSecondary(err) || l.failure != nil && (errors.Is(err, context.Canceled) || errors.Is(err, errExited))
	if l.failure == nil || l.secondary && !secondary {
		l.failure, l.secondary = fmt.Errorf("rank %d: %w", rank, cause.Of(err)), secondary
	}
	l.cancel(l.failure)
}

func (l *localJob) fail(j *job, err error) {
	l.note(j.rank, err)
	for _, c := range j.slots.comms() {
		c.Revoke(err)
	}
}

func (l *localJob) abort(j *job, err abortError) {
	l.fail(j, err)
	runtime.Goexit()
}

// collect takes a rank's report.
func (l *localJob) collect(key string, value []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.reports.Add(key, value) && l.summary == nil {
		l.summary = time.AfterFunc(summaryDelay, l.summarize)
	}
}

// summarize prints the summary, if one is due.
func (l *localJob) summarize() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.summary != nil {
		l.summary.Stop()
		l.summary = nil
		fmt.Fprintln(os.Stderr, "weft:", l.reports.Summary())
	}
}
