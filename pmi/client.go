// Package pmi joins a process to its job, whatever started it.
//
// Each process learns its rank, puts values under keys of its own, waits at a
// barrier, and then gets the others' values. Most programs use package comm,
// which does that for them.
//
// [Connect] reads the environment, and speaks one of three protocols:
//
//   - PMI-1, which "weft run", MPICH's mpiexec and "srun --mpi=pmi2" serve.
//   - PMIx, which Open MPI's mpirun and "srun --mpi=pmix" serve.
//   - A rendezvous with no launcher, where rank 0 listens on a port and serves the
//     others. WEFT_RENDEZVOUS (host:port), WEFT_RANK, WEFT_SIZE and WEFT_JOB_KEY
//     describe it. The variables of torchrun, Kubeflow, an indexed Kubernetes Job and
//     "srun --mpi=none" can stand in for the first three.
//
// docs/jobs.md says which variables count when those of several launchers are set.
package pmi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// Kinds of failure, for [errors.Is].
var (
	// ErrNoLauncher reports a process that is alone: no launcher started it, or
	// the variables show a job of one task. It may run as a job of one.
	ErrNoLauncher = errors.New("pmi: no launcher started this process")
	// ErrUnsupportedLauncher reports a launcher that serves none of the three
	// protocols, or a form of PMIx that this package does not speak. The process may
	// have siblings, and must not run as a job of one.
	ErrUnsupportedLauncher = pmiwire.ErrUnsupported
	// ErrLauncherLost reports a launcher that went away, or broke the protocol. In
	// a rendezvous, that is rank 0.
	ErrLauncherLost = pmiwire.ErrLost
	// ErrNotFound reports a key that nobody put before the last barrier.
	ErrNotFound = errors.New("no such key")
	// ErrClosed reports a call after Finalize or Close.
	ErrClosed = errors.New("client is closed")
)

// MaxValueSize is the length of the longest value, in bytes.
const MaxValueSize = 64 << 10

// abortWait bounds the wait for a launcher to confirm an abort.
const abortWait = 5 * time.Second

// A launcher is one protocol's side of a [Client]. Abort and Close may come at any time.
// The other calls take turns, and none follows one that its context ended.
type launcher interface {
	// MaxKey is the length of the longest key.
	MaxKey() int
	Put(ctx context.Context, key string, value []byte) error
	Barrier(ctx context.Context) error
	Get(ctx context.Context, key string) ([]byte, error)
	Finalize(ctx context.Context) error
	Abort(ctx context.Context, status int) error
	Close() error
}

// An abortWatch stands in for a launcher that would end the processes.
type abortWatch interface {
	Aborted() <-chan struct{}
	AbortStatus() (rank, status int)
}

// A Client is a process's connection to its launcher. It is safe for use from
// many goroutines, whose calls take turns.
//
// If a context ends while a call awaits the launcher's answer, only Abort and
// Close work afterwards: no protocol can take a request back.
type Client struct {
	rank, size int
	launcher   launcher
	aborts     abortWatch // nil under a real launcher

	closed      atomic.Bool
	turn        chan struct{} // holds a token during a call, and guards the fields below
	broken      error
	joinTimeout time.Duration // for the first barrier, unless 0
}

func newClient(l launcher, rank, size int) *Client {
	return &Client{rank: rank, size: size, launcher: l, turn: make(chan struct{}, 1)}
}

// Connect finds the launcher from the environment, and greets it. A process that is
// alone gets [ErrNoLauncher]; one whose variables show a job of several never does.
// Under a launcher, a process can connect once.
//
// In a rendezvous, Connect returns when every rank has come. If ctx ends first, or
// WEFT_JOIN_TIMEOUT passes, which is 5 minutes by default, it fails on every rank that
// came, and names those that did not.
func Connect(ctx context.Context) (*Client, error) {
	p, err := findPlacement(os.Getenv)
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, wrap("connect", err)
	}
	return p.connect(ctx)
}

// Rank is the number of this process in the job, from 0.
func (c *Client) Rank() int { return c.rank }

// Size is the number of processes in the job.
func (c *Client) Size() int { return c.size }

// Put stores a value of any bytes, for all processes to get after the next
// barrier. A key is put once in a job. It is made of ASCII letters, digits and
// "-_./:", and has at most 57 of them under the usual launchers.
//
// End a key with the rank that puts it. PMIx finds values by rank, and for any
// other key [Client.Get] may have to ask for those of every rank.
func (c *Client) Put(ctx context.Context, key string, value []byte) error {
	err := c.checkKey(key)
	if err == nil && len(value) > MaxValueSize {
		err = fmt.Errorf("the value has %d bytes; the limit is %d", len(value), MaxValueSize)
	}
	if err == nil {
		err = c.call(ctx, func() error { return c.launcher.Put(ctx, key, value) })
	}
	return wrap(fmt.Sprintf("put %.64q", key), err)
}

// Get returns the value that some process put before the last barrier, or
// [ErrNotFound]. It never waits for a value to be put.
func (c *Client) Get(ctx context.Context, key string) (value []byte, err error) {
	if err = c.checkKey(key); err == nil {
		err = c.call(ctx, func() (err error) {
			value, err = c.launcher.Get(ctx, key)
			return err
		})
	}
	return value, wrap(fmt.Sprintf("get %.64q", key), err)
}

func (c *Client) checkKey(key string) error {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_./:"
	if longest := c.launcher.MaxKey(); key == "" || len(key) > longest || strings.Trim(key, allowed) != "" {
		return fmt.Errorf(`bad key: want 1 to %d ASCII letters, digits and "-_./:"`, longest)
	}
	return nil
}

// Barrier waits until every process of the job has called it. What they put
// before can then be got. Under a launcher, WEFT_JOIN_TIMEOUT bounds the first if it is set.
func (c *Client) Barrier(ctx context.Context) error {
	return wrap("barrier", c.call(ctx, func() error {
		limit := c.joinTimeout
		c.joinTimeout = 0
		if limit == 0 {
			return c.launcher.Barrier(ctx)
		}
		bounded, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		err := c.launcher.Barrier(bounded)
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			c.broken = errGaveUp
			return fmt.Errorf("rank %d: WEFT_JOIN_TIMEOUT (%v) has passed, and not every rank has come; the launcher does not say which", c.rank, limit)
		}
		return err
	}))
}

// Finalize tells the launcher that this process is done with it, and closes the
// client. A launcher may take a process that exits without it for a failure.
//
// Rank 0 of a rendezvous waits for the others to finalize, until none has for a second.
// It then gives the rest all values, so that they can still Get and Finalize.
func (c *Client) Finalize(ctx context.Context) error {
	err := c.call(ctx, func() error { return c.launcher.Finalize(ctx) })
	_ = c.Close()
	return wrap("finalize", err)
}

// Abort asks the launcher to end the whole job with this exit status. It returns when
// the request is on its way, whatever this process does next, or fails after 5 seconds.
// It does not wait for the job to end, nor for its turn: the caller should exit.
func (c *Client) Abort(ctx context.Context, status int) error {
	if err := ctx.Err(); err != nil {
		return wrap("abort", err)
	} else if c.closed.Load() {
		return wrap("abort", ErrClosed)
	}
	ctx, cancel := context.WithTimeout(ctx, abortWait)
	defer cancel()
	return wrap("abort", c.launcher.Abort(ctx, status))
}

// Aborted returns a channel that is closed when another process has aborted the
// job, and no launcher is there to end this one: the caller should exit. A process that
// dies before the first barrier has ended aborts the job with status 1. One that dies
// later does not. The channel is never closed under a launcher that ends the processes itself.
func (c *Client) Aborted() <-chan struct{} {
	if c.aborts == nil {
		return nil
	}
	return c.aborts.Aborted()
}

// AbortStatus returns the rank that aborted the job, and the exit status that it
// gave. They mean nothing until [Client.Aborted] is closed.
func (c *Client) AbortStatus() (rank, status int) {
	if c.aborts == nil {
		return 0, 0
	}
	return c.aborts.AbortStatus()
}

// Close drops the connection without Finalize, which tells the launcher that
// this process failed. Calls in progress end. A second Close does nothing.
func (c *Client) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	return wrap("close", c.launcher.Close())
}

var errGaveUp = errors.New("an earlier call gave up waiting for the launcher's answer")

// call runs a request in its turn.
func (c *Client) call(ctx context.Context, request func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.closed.Load() {
		return ErrClosed
	} else if c.broken != nil {
		return c.broken
	}
	err := request()
	switch {
	case err == nil:
	case c.closed.Load():
		return ErrClosed
	case errors.Is(err, ctx.Err()):
		c.broken = errGaveUp
	}
	return err
}

func wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("pmi: %s: %w", op, err)
}
