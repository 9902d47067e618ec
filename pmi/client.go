// Package pmi is a client of a job's launcher, by the PMI-1 wire protocol, which
// "weft run", MPICH's mpiexec and "srun --mpi=pmi2" serve.
//
// Each process learns its rank, puts values under keys of its own, waits at a
// barrier, and then gets the others' values. Most programs use package comm,
// which does that for them.
package pmi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// Kinds of failure, for [errors.Is].
var (
	// ErrNoLauncher reports a process that no launcher started. It may run as a
	// job of one.
	ErrNoLauncher = errors.New("pmi: no launcher started this process")
	// ErrUnsupportedLauncher reports a launcher that does not serve PMI-1 on a
	// descriptor. The process has siblings, and must not run as a job of one.
	ErrUnsupportedLauncher = errors.New("pmi: cannot speak to this launcher")
	// ErrLauncherLost reports a launcher that went away, or broke the protocol.
	ErrLauncherLost = errors.New("launcher lost")
	// ErrNotFound reports a key that nobody put before the last barrier.
	ErrNotFound = errors.New("no such key")
	// ErrClosed reports a call after Finalize or Close.
	ErrClosed = errors.New("client is closed")
)

// A Client is a process's connection to its launcher. It is safe for use from
// many goroutines, whose calls take turns.
//
// If a context ends while a call awaits the launcher's answer, only Abort and
// Close work afterwards: the protocol cannot take a request back.
type Client struct {
	rank, size       int
	job              string
	maxKey, maxValue int // the launcher's limits, in characters

	socket  *os.File
	closed  atomic.Bool
	turn    chan struct{} // holds a token during a call, and guards the fields below
	replies *pmiwire.Reader
	broken  error
}

// Connect finds the launcher from PMI_FD, PMI_RANK and PMI_SIZE, and greets it.
// Without those it returns [ErrNoLauncher] or [ErrUnsupportedLauncher].
// A process can connect once.
func Connect(ctx context.Context) (*Client, error) {
	p, err := findLauncher(os.Getenv)
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, fmt.Errorf("pmi: connect: %w", err)
	}
	return connect(ctx, p)
}

func connect(ctx context.Context, p placement) (*Client, error) {
	socket, err := claim(p.fd)
	if err != nil {
		return nil, err
	}
	c := &Client{rank: p.rank, size: p.size, socket: socket, turn: make(chan struct{}, 1), replies: pmiwire.NewReader(socket)}
	if err := c.greet(ctx); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Client) greet(ctx context.Context) error {
	m, err := c.call(ctx, "cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")
	if errors.As(err, new(refusal)) || err == nil && m["pmi_version"] != "" && m["pmi_version"] != "1" {
		return fmt.Errorf("%w: it refused PMI version 1, and offers %q", ErrUnsupportedLauncher, m["pmi_version"])
	} else if err != nil {
		return wrap("connect", err)
	}
	if m, err = c.call(ctx, "cmd=get_maxes", "maxes"); err != nil {
		return wrap("connect", err)
	}
	c.maxKey, c.maxValue = limit(m["keylen_max"], 32), limit(m["vallen_max"], 256)
	if m, err = c.call(ctx, "cmd=get_my_kvsname", "my_kvsname"); err != nil {
		return wrap("connect", err)
	}
	if c.job = m["kvsname"]; c.job == "" {
		return wrap("connect", fmt.Errorf("%w: it gave the job no name", ErrLauncherLost))
	}
	return nil
}

// limit reads one of the launcher's limits, which count C's final NUL.
func limit(text string, otherwise int) int {
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		n = otherwise
	}
	return n - 1
}

// Rank is the number of this process in the job, from 0.
func (c *Client) Rank() int { return c.rank }

// Size is the number of processes in the job.
func (c *Client) Size() int { return c.size }

// Barrier waits until every process of the job has called it. What they put
// before can then be got.
func (c *Client) Barrier(ctx context.Context) error {
	_, err := c.call(ctx, "cmd=barrier_in", "barrier_out")
	return wrap("barrier", err)
}

// Finalize tells the launcher that this process is done with it, and closes the
// client. A launcher may take a process that exits without it for a failure.
func (c *Client) Finalize(ctx context.Context) error {
	_, err := c.call(ctx, "cmd=finalize", "finalize_ack")
	_ = c.Close()
	return wrap("finalize", err)
}

// Abort asks the launcher to end the whole job with this exit status. It does
// not wait for that, nor for its turn: the caller should exit.
func (c *Client) Abort(ctx context.Context, status int) error {
	if err := ctx.Err(); err != nil {
		return wrap("abort", err)
	}
	return wrap("abort", c.send("cmd=abort exitcode="+strconv.Itoa(status)))
}

// Aborted returns a channel that is closed when another process has aborted the
// job, and no launcher is there to end this one: the caller should exit. It is
// never closed under a launcher that ends the processes itself.
func (c *Client) Aborted() <-chan struct{} { return nil }

// AbortStatus returns the rank that aborted the job, and the exit status that it
// gave. They mean nothing until [Client.Aborted] is closed.
func (c *Client) AbortStatus() (rank, status int) { return 0, 0 }

// Close drops the connection without Finalize, which tells the launcher that
// this process failed. Calls in progress end. A second Close does nothing.
func (c *Client) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	// PMI_FD itself stays open, so closing our copy would not show.
	_ = c.control(func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) })
	return wrap("close", c.socket.Close())
}

// A refusal is an answer whose return code is not zero.
type refusal string

func (r refusal) Error() string { return "the launcher refused: " + string(r) }

// call sends one request, and returns the answer, which must be of the kind want.
func (c *Client) call(ctx context.Context, request, want string) (pmiwire.Message, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c.closed.Load() {
		return nil, ErrClosed
	} else if c.broken != nil {
		return nil, c.broken
	}
	m, err := c.exchange(ctx, request)
	switch {
	case err != nil && errors.Is(err, ctx.Err()):
		c.broken = errors.New("an earlier call gave up waiting for the launcher's answer")
		return nil, err
	case err != nil:
		c.broken = err
	case m["cmd"] != want:
		c.broken = fmt.Errorf("%w: it answered %.40q in place of %q", ErrLauncherLost, m["cmd"], want)
	case m["rc"] != "" && m["rc"] != "0":
		return m, refusal(fmt.Sprintf("code %.12s %.100s", m["rc"], m["msg"]))
	}
	return m, c.broken
}

func (c *Client) exchange(ctx context.Context, request string) (pmiwire.Message, error) {
	if err := c.send(request); err != nil {
		return nil, err
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = c.socket.SetReadDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	m, err := c.replies.Read()
	if !stop() {
		<-interrupted
		_ = c.socket.SetReadDeadline(time.Time{})
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, ctx.Err()
	}
	return m, c.lost(err)
}

// send writes a request in one piece. It never waits: with one request at a
// time, only a launcher that does not read can let the socket fill.
func (c *Client) send(request string) error {
	line := []byte(request + "\n")
	if len(line) > pmiwire.MaxRequest {
		return fmt.Errorf("a request of %d bytes is above the limit of %d", len(line), pmiwire.MaxRequest)
	}
	return c.lost(c.control(func(fd int) error {
		n, err := unix.SendmsgN(fd, line, nil, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
		if err == nil && n < len(line) {
			return io.ErrShortWrite
		}
		return err
	}))
}

func (c *Client) control(f func(fd int) error) error {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

// lost classifies an error of the socket.
func (c *Client) lost(err error) error {
	switch {
	case err == nil:
		return nil
	case c.closed.Load():
		return ErrClosed
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%w: it closed the connection", ErrLauncherLost)
	}
	return fmt.Errorf("%w: %w", ErrLauncherLost, err)
}

func wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("pmi: %s: %w", op, err)
}
