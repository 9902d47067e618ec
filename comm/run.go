package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
)

const (
	// firstFailureWait is the time that a rank which has failed through another's fault leaves to
	// that one, or to the launcher, for ending the job with the true cause.
	firstFailureWait = 2 * time.Second
	// abortWait bounds the time that an aborting rank spends on telling the others itself.
	abortWait = 2 * time.Second
)

// A runner is what calls a rank's program, if this package does.
type runner struct {
	catches bool      // it reports a panic
	local   *localJob // the ranks are goroutines
}

// Run is [Config.Run] with the default settings.
func Run(program func(ctx context.Context, world *Comm) error) { Config{}.Run(program) }

// Run joins the job, calls the program, and closes the world. It returns only if all that succeeds.
//
// Otherwise it prints the error or the panic, with the rank, and ends the whole job as
// [Comm.Abort] does. The status is 2 for a panic, and 1 for an error, unless that has
// a method ExitCode() int. A rank that fails because another did waits for that one to end
// the job, so the first failure is the one that is shown.
//
// If WEFT_GOROUTINES is a number, Run starts that many ranks as [Config.RunLocal] does.
func (cfg Config) Run(program func(ctx context.Context, world *Comm) error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	goroutines := 0
	err := env.Fill(&goroutines, env.Goroutines, "a number of ranks", func(s string) (int, bool) {
		n, err := strconv.Atoi(s)
		return n, err == nil && n > 0
	})
	var world *Comm
	if err == nil && goroutines > 0 {
		err = cfg.runAlone(ctx, goroutines, program)
	} else if err == nil {
		world, err = cfg.findAndJoin(ctx, runner{catches: true})
	}
	if world != nil {
		world.job.call(ctx, program, world.job.fail)
	} else if err != nil {
		if !errors.As(err, new(announcedError)) {
			fmt.Fprintln(os.Stderr, "weft:", unprefixed(err.Error()))
		}
		os.Exit(statusFor(err))
	}
}

var errExited = errors.New("its goroutine exited")

// call calls the program, and closes the world or calls fail.
func (j *job) call(ctx context.Context, program func(context.Context, *Comm) error, fail func(error)) {
	err := errExited
	defer func() {
		if value := recover(); value != nil {
			err = &panicError{value, debug.Stack()}
		}
		if err == nil {
			err = j.leave()
		}
		if err != nil {
			fail(err)
		}
	}()
	err = program(ctx, j.world)
}

// A panicError is a panic of a rank's program.
type panicError struct {
	value any // as recover gives it
	stack []byte
}

func (e *panicError) Error() string { return fmt.Sprintf("panic: %v\n\n%s", e.value, e.stack) }
func (e *panicError) ExitCode() int { return 2 }

func (e *panicError) Unwrap() error {
	err, _ := e.value.(error)
	return err
}

func statusFor(err error) int {
	var coded interface{ ExitCode() int }
	if errors.As(err, &coded) {
		return validStatus(coded.ExitCode())
	}
	return 1
}

func validStatus(status int) int {
	if status < 1 || status > 255 {
		return 1
	}
	return status
}

// isSecondary reports whether an error is only the result of another rank's failure.
func isSecondary(err error) bool {
	return errors.Is(err, fabric.ErrPeerLost) || coll.RevokedElsewhere(err)
}

func (j *job) fail(err error) {
	if isSecondary(err) {
		ctx, cancel := context.WithTimeout(context.Background(), firstFailureWait)
		defer cancel()
		if idle, err := j.ep.OpenCounter(); err == nil {
			_ = idle.Wait(ctx, 1) // for the progress, which others may need
		}
		<-ctx.Done()
	}
	j.abort(statusFor(err), err.Error())
}

// Abort prints the cause with the caller's rank, and ends all the processes of the job,
// whichever communicator c is. The job's exit status is the given one, or 1 if that is not from
// 1 to 255. Abort does not return, and deferred calls do not run.
//
// Under [RunLocal] it ends only the calling goroutine, and is that rank's failure.
func (c *Comm) Abort(status int, cause error) {
	status = validStatus(status)
	err := abortError{status, cause}
	if local := c.job.runner.local; local != nil {
		local.abort(c.job, err)
	}
	c.job.abort(status, err.Error())
}

type abortError struct {
	status int
	cause  error
}

func (e abortError) ExitCode() int { return e.status }
func (e abortError) Unwrap() error { return e.cause }

func (e abortError) Error() string {
	if e.cause == nil {
		return fmt.Sprintf("aborted the job with status %d", e.status)
	}
	return fmt.Sprintf("aborted the job with status %d: %s", e.status, unprefixed(e.cause.Error()))
}

func (j *job) abort(status int, why string) {
	j.announceFailure(why)
	if j.launcher == nil || j.abortByLauncher(status) != nil || j.launcher.Aborted() != nil { // no launcher will end the others
		ctx, cancel := context.WithTimeout(context.Background(), abortWait)
		defer cancel()
		others := slices.Concat(j.peers[:j.rank], j.peers[j.rank+1:])
		if notices, err := j.ep.tellAll(others, aborting|uint64(status)<<kindBits, fabric.Transmitted); err == nil {
			_ = notices.Await(ctx) // one that is late finds this rank lost
		}
	}
	os.Exit(status)
}

// announceFailure comes before any other rank can know. The launcher's answer shows that it knows first.
func (j *job) announceFailure(why string) {
	j.say(why)
	if j.launcher != nil {
		_ = j.putWithin(abortWait, keyOf(failingKey, j.rank), nil) // only "weft run" has a use for it
	}
}

func (j *job) abortByLauncher(status int) error {
	ctx, cancel := context.WithTimeout(context.Background(), abortWait)
	defer cancel()
	return j.launcher.Abort(ctx, status)
}

// obeyAbort ends this process for another rank, where no launcher does.
func (j *job) obeyAbort(rank, status int) {
	if rank != j.rank {
		j.say(fmt.Sprintf("ends, since rank %d aborted the job with status %d", rank, status))
		os.Exit(validStatus(status))
	}
}

// say prints a line on standard error, in one write.
func (j *job) say(text string) {
	fmt.Fprintf(os.Stderr, "weft: rank %d: %s\n", j.rank, strings.TrimRight(unprefixed(text), "\n"))
}

func unprefixed(text string) string { return strings.TrimPrefix(text, "weft: ") }
