package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
)

// This file ends the whole job for a rank that has failed.

const (
	// firstFailureWait is the time that a rank which has failed through another's fault leaves to
	// that one, or to the launcher, for ending the job with the true cause.
	firstFailureWait = 2 * time.Second
	// abortWait bounds the time that an aborting rank spends on telling the others itself.
	abortWait = 2 * time.Second
)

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
