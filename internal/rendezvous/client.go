package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A Client is one rank's connection to rank 0. Abort, Aborted, AbortStatus and Close may
// come at any time, and the other calls one after another.
type Client struct {
	link    *link
	server  *server     // rank 0's own
	leaving atomic.Bool // this rank ends the connection, so its end is no news
	answers chan message

	mu       sync.Mutex
	lastPost chan struct{} // closed when it has been sent

	ended  chan struct{}     // closed when nothing more is read; the fields below are set before
	cause  error             // why
	values map[string][]byte // all of them, if rank 0 has finalized

	aborted chan struct{}
	notice  message // set before aborted is closed
}

var errFarewell = errors.New("rank 0 has finalized")

func newClient(l *link, own *server) *Client {
	c := &Client{link: l, server: own, answers: make(chan message, 2), ended: make(chan struct{}), aborted: make(chan struct{})}
	go func() {
		c.cause = c.read()
		_ = l.Close()
		close(c.ended)
	}()
	return c
}

func (c *Client) read() error {
	values := map[string][]byte{}
	welcomes := 0 // the job is joining between the first, for the arrival, and the second, for a barrier
	for {
		m, err := c.link.receive()
		if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
			err = errors.New("it died, or left without finalizing")
		}
		switch {
		case err != nil:
			if welcomes == 1 {
				c.noteAbort(message{rank: 0, number: 1})
			}
			return fmt.Errorf("%w: rank 0 serves the job, and %w", pmiwire.ErrLost, err)
		case m.kind == kindAborted:
			c.noteAbort(m)
			return errors.New(printable(m.data))
		case m.kind == kindFarewell:
			c.values = values
			return fmt.Errorf("%w: %w, and it served the job", pmiwire.ErrLost, errFarewell)
		case m.kind == kindBatch:
			if err := pmiwire.Batch(m.data).AddTo(values); err != nil {
				return fmt.Errorf("%w: %w", pmiwire.ErrLost, err)
			}
		case len(c.answers) == cap(c.answers):
			return fmt.Errorf("%w: rank 0 answers what was not asked", pmiwire.ErrLost)
		default:
			if m.kind == kindOK {
				welcomes++
			}
			c.answers <- m
		}
	}
}

func (c *Client) noteAbort(notice message) {
	if c.leaving.Load() {
		return
	}
	if c.server != nil {
		c.server.flush() // rank 0 is about to exit, and the others must hear first
	}
	c.notice = notice
	close(c.aborted)
}

// post sends in the background, since a write that is cut short would spoil the stream.
// Messages keep their order.
func (c *Client) post(m message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before, sent := c.lastPost, make(chan struct{})
	c.lastPost = sent
	go func() {
		defer close(sent)
		if before != nil {
			<-before
		}
		_ = c.link.send(m) // read sees the failure
	}()
}

func (c *Client) await(ctx context.Context) (message, error) {
	select {
	case m := <-c.answers:
		return m, nil
	case <-ctx.Done():
		return message{}, ctx.Err()
	case <-c.ended:
		if len(c.answers) > 0 {
			return <-c.answers, nil
		}
		return message{}, c.cause
	}
}

func (c *Client) call(ctx context.Context, request message) (message, error) {
	c.post(request)
	answer, err := c.await(ctx)
	if answer.kind == kindFailed {
		err = errors.New(printable(answer.data))
	}
	return answer, err
}

// Barrier publishes a batch, and waits until every rank has done so.
func (c *Client) Barrier(ctx context.Context, batch pmiwire.Batch) error {
	_, err := c.call(ctx, message{kind: kindBarrier, data: batch})
	if err == nil && c.server != nil {
		c.server.flush() // from here on, the death of rank 0 must abort nobody
	}
	return err
}

// Get returns a value that was published.
func (c *Client) Get(ctx context.Context, key string) (value []byte, found bool, err error) {
	answer, err := c.call(ctx, message{kind: kindGet, data: []byte(key)})
	if errors.Is(err, errFarewell) {
		value, found = c.values[key]
		return value, found, nil
	}
	return answer.data, answer.kind == kindOK, err
}

// Finalize says that this rank is done. On rank 0 it sees to it that the others can still Get.
func (c *Client) Finalize(ctx context.Context) error {
	_, err := c.call(ctx, message{kind: kindFinalize})
	if errors.Is(err, errFarewell) {
		return nil
	} else if err == nil && c.server != nil {
		c.server.handOver(ctx)
	}
	return err
}

// Abort returns when rank 0 has passed the news on.
func (c *Client) Abort(ctx context.Context, status int) error {
	c.leaving.Store(true)
	c.post(message{kind: kindAbort, number: status})
	select {
	case <-c.ended:
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.server != nil {
		c.server.flush()
	}
	if errors.Is(c.cause, pmiwire.ErrLost) {
		return c.cause
	}
	return nil
}

// Aborted is closed when another rank has aborted the job, or died while it was joining.
func (c *Client) Aborted() <-chan struct{} { return c.aborted }

// AbortStatus returns that rank and its status, or zeros until then.
func (c *Client) AbortStatus() (rank, status int) {
	select {
	case <-c.aborted:
		return c.notice.rank, c.notice.number
	default:
		return 0, 0
	}
}

// Close hangs up, which ends the calls in progress. On rank 0 it stops the server.
func (c *Client) Close() error {
	c.leaving.Store(true)
	if c.server != nil {
		c.server.close()
	}
	c.hangUp()
	return nil
}

func (c *Client) hangUp() {
	_ = c.link.Close() // read may have done so
	<-c.ended
}
