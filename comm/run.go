package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strconv"

	"github.com/weft-fabric/weft/internal/env"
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
