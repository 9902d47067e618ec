// Package rendezvous starts a job that has no launcher. Rank 0 listens on a port that
// all know, and does a launcher's work: it checks who comes, keeps the values, counts the
// ranks at a barrier, and passes on an abort. Every rank, 0 too, is its client.
package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"time"
)

// MaxSize is the number of ranks in the largest job.
const MaxSize = 1 << 20

const (
	// maxPause is the longest time between two attempts to reach rank 0.
	maxPause = time.Second
	// shortWait bounds what a failing rank does to tell the others. It is above maxPause,
	// so that those who were dialing hear.
	shortWait = 2 * time.Second
	// stayTime is how long rank 0, when it finalizes, waits for the next rank to do so.
	stayTime = time.Second
	// handOverTime is how long it then waits for each to take the values.
	handOverTime = 5 * time.Second
)

// Config says which job to join, and as whom.
type Config struct {
	Host string
	// Ports are those that rank 0 may listen on. It takes the first that is free.
	Ports []int
	// Job tells apart jobs that may have the same ports. It is no secret.
	Job        string
	Rank, Size int
	Key        string
	// Timeout bounds the wait for the other ranks.
	Timeout time.Duration
	// KeyWait, unless 0, bounds it from the time that all who are missing have come with a wrong key.
	KeyWait time.Duration
	// Warn gets rank 0's warnings.
	Warn func(string)
}

// Join returns when every rank has come.
func Join(ctx context.Context, cfg Config) (*Client, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, cfg.Timeout, timeout(cfg.Timeout))
	defer cancel()
	return cfg.join(ctx, "")
}

type timeout time.Duration

func (t timeout) Error() string {
	return fmt.Sprintf("WEFT_JOIN_TIMEOUT (%v) has passed", time.Duration(t))
}

func whyEnded(ctx context.Context) error {
	if cause := context.Cause(ctx); errors.As(cause, new(timeout)) {
		return cause
	}
	return ctx.Err()
}

// Withdraw makes a short attempt to tell the others that this process cannot join, and
// why, so that they do not wait for it. Rank may be -1, and Size 0, if they are not known.
func Withdraw(ctx context.Context, cfg Config, why error) {
	ctx, cancel := context.WithTimeout(ctx, shortWait)
	defer cancel()
	if cfg.Size < 1 {
		cfg.Size = 2
	}
	cfg.Warn = func(string) {}
	_, _ = cfg.join(ctx, why.Error()) // which fails
}

func (cfg Config) join(ctx context.Context, excuse string) (*Client, error) {
	if cfg.Rank != 0 {
		return cfg.call(ctx, excuse, nil)
	}
	listener, err := listen(cfg.Host, cfg.Ports)
	if err != nil {
		// Another rank 0 may have the port, and its job should hear of this one.
		ctx, cancel := context.WithTimeout(ctx, shortWait)
		defer cancel()
		if _, refused := cfg.call(ctx, excuse, nil); errors.As(refused, new(refusal)) {
			return nil, refused
		}
		return nil, fmt.Errorf("%w; choose another port in WEFT_RENDEZVOUS, unless two processes have rank 0", err)
	}
	if cfg.Key == "" {
		cfg.Warn(fmt.Sprintf("WEFT_JOB_KEY is not set, so anyone who can reach %s may join this job; set it to one secret for all ranks", listener.Addr()))
	}
	s := newServer(cfg, listener)
	c, err := cfg.host(ctx, s, excuse)
	if err != nil {
		// Ranks that are still dialing should hear why, and not wait for a rank 0 that has gone.
		s.await(ctx, shortWait, func() bool { return len(s.came) == s.size && excuse == "" })
		s.close()
		return nil, err
	}
	s.flush()
	return c, nil
}

// host starts the server, and joins it as rank 0.
func (cfg Config) host(ctx context.Context, s *server, excuse string) (*Client, error) {
	ours, theirs := net.Pipe()
	s.mu.Lock()
	s.answer(theirs, 0)
	s.mu.Unlock()
	g, _ := readGreeting(ours, cfg.Job) // nothing can go wrong on this pipe
	l, _ := respond(ours, cfg.Key, g, 0)
	c := newClient(l, s)
	c.post(message{kind: kindArrive, number: cfg.Size, data: []byte(excuse)})
	s.await(context.Background(), forever, func() bool { return s.came[0] })
	s.running.Go(s.accept)

	// The address may lead to another process that has rank 0, on another host or port.
	var rival sync.WaitGroup
	defer rival.Wait()
	search, stop := context.WithCancel(ctx)
	defer stop()
	rival.Go(func() {
		if _, err := cfg.call(search, excuse, s); errors.As(err, new(refusal)) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if !s.complete {
				s.fail(err.Error())
			}
		}
	})
	return c.awaitOthers(ctx)
}

const forever = 100 * 365 * 24 * time.Hour

var errLater = errors.New("an earlier job still has the port")

// call finds rank 0 and joins it. It passes over the port of own, which may be nil.
func (cfg Config) call(ctx context.Context, excuse string, own *server) (*Client, error) {
	var dialers sync.WaitGroup
	search, stop := context.WithCancel(ctx)
	defer stop()
	var turn sync.Mutex // one port at a time may hear from us; it guards the results
	var joined *Client
	var refused error
	causes := make([]error, len(cfg.Ports))
	for i, port := range cfg.Ports {
		address := net.JoinHostPort(cfg.Host, strconv.Itoa(port))
		attempt := func() error {
			conn, g, err := cfg.dial(search, address)
			if err != nil {
				return err
			}
			turn.Lock()
			defer turn.Unlock()
			if search.Err() != nil || own != nil && g.Server == own.greeting.Server {
				return conn.Close()
			}
			c, err := cfg.arrive(ctx, conn, g, excuse)
			if err == nil || errors.As(err, new(refusal)) {
				joined, refused = c, err
				stop()
			}
			return err
		}
		dialers.Go(func() {
			// The first port is the usual one, so the others are mostly left alone.
			wait := time.Duration(i) * maxPause / 4
			for pause := 10 * time.Millisecond; sleep(search, wait); pause = min(2*pause, maxPause) {
				err := attempt()
				if err == nil {
					return
				} else if search.Err() == nil && (causes[i] == nil || !errors.Is(err, context.DeadlineExceeded)) {
					causes[i] = err
				}
				wait = pause/2 + rand.N(pause/2)
			}
		})
	}
	dialers.Wait()
	if joined != nil || refused != nil {
		return joined, refused
	}
	last := "no answer"
	if causes[0] != nil {
		last = causes[0].Error()
	}
	return nil, fmt.Errorf("rank 0 never came, or cannot be reached (%s): %w", last, whyEnded(ctx))
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// dial returns a connection that has greeted us as this job's rank 0.
func (cfg Config) dial(ctx context.Context, address string) (net.Conn, greeting, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTime)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, greeting{}, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	g, err := readGreeting(conn, cfg.Job)
	if !stop() {
		return nil, g, errors.New("what listens there gave no greeting")
	} else if err != nil {
		_ = conn.Close()
	}
	return conn, g, err
}

// arrive returns a refusal if another attempt is of no use.
func (cfg Config) arrive(ctx context.Context, conn net.Conn, g greeting, excuse string) (*Client, error) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	l, err := respond(conn, cfg.Key, g, cfg.Rank)
	stop()
	if err != nil {
		_ = conn.Close()
		if errors.Is(err, errWrongKey) {
			err = refusal{errors.New("its WEFT_JOB_KEY is not that of rank 0")}
		}
		return nil, err
	}
	c := newClient(l, nil)
	c.post(message{kind: kindArrive, number: cfg.Size, data: []byte(excuse)})
	return c.awaitOthers(ctx)
}

// A refusal ends the attempts to join.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// awaitOthers waits for the answer to an arrival. It hangs up if that is no welcome.
func (c *Client) awaitOthers(ctx context.Context) (_ *Client, err error) {
	defer func() {
		if err != nil {
			c.hangUp()
		}
	}()
	seated := false
	next := func(ctx context.Context) (m message, err error) {
		for m, err = c.await(ctx); m.kind == kindSeated; m, err = c.await(ctx) {
			seated = true
		}
		return m, err
	}
	answer, err := next(ctx)
	if err != nil && ctx.Err() != nil {
		// Only rank 0 knows who is missing.
		c.post(message{kind: kindGiveUp})
		brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), shortWait)
		defer cancel()
		if answer, err = next(brief); err != nil {
			return nil, refusal{fmt.Errorf("rank 0 does not answer: %w", whyEnded(ctx))}
		} else if answer.kind == kindFailed {
			return nil, refusal{fmt.Errorf("%s: %w", printable(answer.data), whyEnded(ctx))}
		}
	}
	switch {
	case err != nil && !seated: // we were slow, and had to make way
		return nil, err
	case err != nil:
		return nil, refusal{err}
	case answer.kind == kindLater:
		return nil, errLater
	case answer.kind != kindOK:
		return nil, refusal{errors.New(printable(answer.data))}
	}
	return c, nil
}
