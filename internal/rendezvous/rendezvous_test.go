package rendezvous

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/internal/pmiwire"
	"github.com/weft-fabric/weft/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const key = "a secret of the job"

// newJob picks a loopback address that no other program uses, and a port that is free there.
func newJob(t *testing.T, size int) Config {
	host := fmt.Sprintf("127.%d.%d.%d", 1+rand.N(250), rand.N(256), 1+rand.N(250))
	l, err := net.Listen("tcp", host+":0")
	require.NoError(t, err)
	require.NoError(t, l.Close())
	return Config{Host: host, Ports: []int{l.Addr().(*net.TCPAddr).Port}, Size: size, Key: key, Timeout: 2 * testenv.Patience, Warn: func(string) {}}
}

func (cfg Config) address() string { return net.JoinHostPort(cfg.Host, fmt.Sprint(cfg.Ports[0])) }

// start joins in the background, and returns a function that waits for the result.
func (cfg Config) start(ctx context.Context, t *testing.T, rank int) func() (*Client, error) {
	cfg.Rank = rank
	result := sync.OnceValues(func() (*Client, error) { return Join(ctx, cfg) })
	go func() { _, _ = result() }()
	t.Cleanup(func() {
		if c, err := result(); err == nil {
			assert.NoError(t, c.Close())
		}
	})
	return result
}

// joinAll starts rank 0 last.
func (cfg Config) joinAll(t *testing.T) []*Client {
	results, clients := make([]func() (*Client, error), cfg.Size), make([]*Client, cfg.Size)
	for rank := cfg.Size - 1; rank >= 0; rank-- {
		results[rank] = cfg.start(t.Context(), t, rank)
	}
	for rank, result := range results {
		clients[rank] = joined(t, result)
	}
	return clients
}

// connect returns a raw connection, once rank 0 listens.
func (cfg Config) connect(t *testing.T) (conn net.Conn) {
	require.Eventually(t, func() bool {
		var err error
		conn, err = net.Dial("tcp", cfg.address())
		return err == nil
	}, testenv.Patience, time.Millisecond)
	t.Cleanup(func() { _ = conn.Close() }) // the test may have
	return conn
}

// seat returns the link of a rank that has come, and waits for the others.
func (cfg Config) seat(t *testing.T, conn net.Conn, rank int) *link {
	g, err := readGreeting(conn, cfg.Job)
	require.NoError(t, err)
	l, err := respond(conn, cfg.Key, g, rank)
	require.NoError(t, err)
	require.NoError(t, l.send(message{kind: kindArrive, number: cfg.Size}))
	require.Equal(t, kindSeated, next(t, l).kind)
	return l
}

func next(t *testing.T, l *link) message {
	m, err := l.receive()
	require.NoError(t, err)
	return m
}

func joined(t *testing.T, result func() (*Client, error)) *Client {
	c, err := result()
	require.NoError(t, err)
	return c
}

func failed(t *testing.T, want string, results ...func() (*Client, error)) {
	t.Helper()
	for _, result := range results {
		_, err := result()
		require.Error(t, err)
		assert.Regexp(t, want, err.Error())
		assert.NotContains(t, err.Error(), key)
	}
}

// exchange has each rank publish its number, under "k" and that number.
func exchange(t *testing.T, clients []*Client) {
	var all sync.WaitGroup
	for rank, c := range clients {
		all.Go(func() {
			assert.NoError(t, c.Barrier(t.Context(), pmiwire.Batch{}.Append(fmt.Sprint("k", rank), fmt.Append(nil, rank))))
		})
	}
	all.Wait()
}

func reads(t *testing.T, c *Client, rank int) {
	value, found, err := c.Get(t.Context(), fmt.Sprint("k", rank))
	require.NoError(t, err)
	require.True(t, found)
	require.Equal(t, fmt.Sprint(rank), string(value))
}

func wasAborted(t *testing.T, c *Client, rank, status int) {
	select {
	case <-c.Aborted():
	case <-time.After(testenv.Patience):
		require.Fail(t, "no abort came")
	}
	gotRank, gotStatus := c.AbortStatus()
	require.Equal(t, []int{rank, status}, []int{gotRank, gotStatus})
}

func wasSpared(t *testing.T, c *Client) {
	select {
	case <-c.Aborted():
		require.Fail(t, "the job was aborted")
	default:
	}
}

func TestCostIsLinear(t *testing.T) {
	for _, size := range []int{16, 1024} {
		if descriptorLimit() < uint64(3*size) {
			t.Skipf("both ends of %d connections need a higher ulimit -n", size)
		}
		clients := newJob(t, size).joinAll(t)
		exchange(t, clients)
		for rank := size - 1; rank >= 0; rank-- {
			reads(t, clients[rank], rank/2)
			require.NoError(t, clients[rank].Finalize(t.Context()))
			require.NoError(t, clients[rank].Close())
		}
		for _, m := range clients[0].server.members {
			require.EqualValues(t, 4, m.in.count, "messages from rank %d", m.rank)
			require.EqualValues(t, 5, m.out.count, "messages to rank %d", m.rank)
		}
	}
}

func TestRankZeroLeavesFirst(t *testing.T) {
	t.Parallel()
	c := newJob(t, 3).joinAll(t)
	exchange(t, c)
	require.NoError(t, c[0].Finalize(t.Context()))
	require.NoError(t, c[0].Close())
	for _, c := range c[1:] {
		for rank := range 3 {
			reads(t, c, rank)
		}
		_, found, err := c.Get(t.Context(), "absent")
		require.NoError(t, err)
		require.False(t, found)
		require.ErrorContains(t, c.Barrier(t.Context(), nil), "rank 0 has finalized")
		require.NoError(t, c.Finalize(t.Context()))
		wasSpared(t, c)
	}
}

func TestAbortReachesEveryRank(t *testing.T) {
	for _, culprit := range []int{0, 2} {
		for _, running := range []bool{false, true} {
			c := newJob(t, 3).joinAll(t)
			if running {
				exchange(t, c)
			}
			waiting := make(chan error)
			go func() { waiting <- c[1].Barrier(t.Context(), nil) }()
			require.NoError(t, c[culprit].Abort(t.Context(), 42))
			require.NoError(t, c[culprit].Close())
			require.ErrorContains(t, <-waiting, fmt.Sprintf("rank %d aborted the job with status 42", culprit))
			wasAborted(t, c[1], culprit, 42)
			wasAborted(t, c[2-culprit], culprit, 42)
			wasSpared(t, c[culprit])
		}
	}
}

func TestDeathAbortsOnlyWhileJoining(t *testing.T) {
	for _, victim := range []int{0, 2} {
		name := fmt.Sprint("rank ", victim)
		c := newJob(t, 3).joinAll(t)
		require.NoError(t, c[victim].Close())
		require.ErrorContains(t, c[1].Barrier(t.Context(), nil), name)
		wasAborted(t, c[1], victim, 1)
		wasAborted(t, c[2-victim], victim, 1)

		c = newJob(t, 3).joinAll(t)
		exchange(t, c)
		require.NoError(t, c[victim].Close())
		err := c[1].Barrier(t.Context(), nil)
		require.ErrorContains(t, err, name)
		if victim == 0 {
			require.ErrorIs(t, err, pmiwire.ErrLost)
		} else {
			reads(t, c[1], victim)
			require.NoError(t, c[1].Finalize(t.Context()))
		}
		wasSpared(t, c[1])
	}
}

func TestDeathWhileOthersArrive(t *testing.T) {
	t.Parallel()
	job := newJob(t, 3)
	zero := job.start(t.Context(), t, 0)
	require.NoError(t, job.seat(t, job.connect(t), 1).Close())
	failed(t, "rank 1 died", zero)
}

func TestDuplicateRank(t *testing.T) {
	t.Parallel()
	ctx, job := t.Context(), newJob(t, 3)
	zero := job.start(ctx, t, 0)
	first := job.seat(t, job.connect(t), 1)
	failed(t, "rank 1 came twice", job.start(ctx, t, 1))
	require.Contains(t, string(next(t, first).data), "rank 1 came twice")
	failed(t, "rank 1 came twice", job.start(ctx, t, 2), zero) // rank 0 stays for those who are late

	job = newJob(t, 2)
	failed(t, "rank 0 came twice", job.start(ctx, t, 0), job.start(ctx, t, 0))

	// The second takes another port, as it would the same one on another host.
	job = newJob(t, 2)
	job.Ports = append(job.Ports, newJob(t, 2).Ports[0])
	failed(t, "rank 0 came twice", job.start(ctx, t, 0), job.start(ctx, t, 0))

	job = newJob(t, 2)
	running := job.joinAll(t)
	failed(t, "rank 1 came twice", job.start(ctx, t, 1))
	exchange(t, running)
}

func TestWrongSize(t *testing.T) {
	job := newJob(t, 2)
	other := job
	other.Size = 3
	failed(t, "rank 1, from .*, says that the job has 3 ranks, and rank 0 says 2", job.start(t.Context(), t, 0), other.start(t.Context(), t, 1))
}

func TestWrongKey(t *testing.T) {
	t.Parallel()
	ctx, job := t.Context(), newJob(t, 2)
	warnings := make(chan string, 9)
	job.Warn = func(text string) { warnings <- text }
	zero := job.start(ctx, t, 0)
	for _, key := range []string{"another", ""} {
		wrong := job
		wrong.Key = key
		failed(t, "WEFT_JOB_KEY is not that of rank 0", wrong.start(ctx, t, 1))
	}
	require.Contains(t, <-warnings, "refused rank 1")
	exchange(t, []*Client{joined(t, job.start(ctx, t, 1)), joined(t, zero)})
	require.Empty(t, warnings)

	job = newJob(t, 2)
	job.KeyWait = time.Millisecond
	wrong := job
	wrong.Key = "another"
	refused := wrong.start(ctx, t, 1)
	failed(t, "^rank 1 came with another WEFT_JOB_KEY than that of rank 0$", job.start(ctx, t, 0))
	failed(t, "WEFT_JOB_KEY", refused)
}

func TestNoKeyIsWarnedOf(t *testing.T) {
	job, warnings := newJob(t, 3), make(chan string, 9)
	job.Key, job.Warn = "", func(text string) { warnings <- text }
	job.joinAll(t)
	require.Contains(t, <-warnings, "anyone who can reach "+job.address()+" may join")
	require.Empty(t, warnings)
}

func TestMissingRanksAreNamed(t *testing.T) {
	t.Parallel()
	const missing = "ranks 1, 2, 4-8 never came"
	job := newJob(t, 9)
	ctx, cancel := context.WithCancel(t.Context())
	zero := job.start(ctx, t, 0)
	three := job.seat(t, job.connect(t), 3)
	cancel()
	require.Contains(t, string(next(t, three).data), missing)
	failed(t, missing, zero)
	_, err := zero()
	require.ErrorIs(t, err, context.Canceled)

	// Another rank gives up first.
	job = newJob(t, 9)
	zero = job.start(t.Context(), t, 0)
	_, err = newClient(job.seat(t, job.connect(t), 3), nil).awaitOthers(ctx)
	require.ErrorContains(t, err, missing)
	require.ErrorIs(t, err, context.Canceled)
	failed(t, "rank 3 stopped waiting: "+missing, zero)

	s := server{size: 1000}
	require.Regexp(t, `^ranks 0, 2, .* 38 and others, 500 in all,$`, s.listRanks(func(rank int) bool { return rank%2 == 0 }))
}

func TestStrangersDisturbNobody(t *testing.T) {
	job := newJob(t, 2)
	zero := job.start(t.Context(), t, 0)
	oldest := job.connect(t)
	for range 3 * spareCallers {
		job.connect(t)
	}
	_, err := io.Copy(io.Discard, oldest)
	require.NoError(t, err, "the oldest makes way")
	for _, words := range []string{"", "weft", "GET / HTTP/1.1\r\n\r\n", string(magic[:]) + string(make([]byte, 999)), string(testenv.Pattern(1, 999))} {
		conn := job.connect(t)
		_, err := io.WriteString(conn, words)
		require.NoError(t, err)
		require.NoError(t, conn.Close())
	}
	exchange(t, []*Client{joined(t, job.start(t.Context(), t, 1)), joined(t, zero)})
}

func TestJobsThatSharePorts(t *testing.T) {
	first := newJob(t, 2)
	first.Ports = append(first.Ports, newJob(t, 2).Ports[0])
	second := first
	first.Job, second.Job = "first", "second"
	exchange(t, first.joinAll(t))
	exchange(t, second.joinAll(t))
}

// A script runs one program after another, and rank 0 is the last to finish each.
func TestNextJobOnTheSamePort(t *testing.T) {
	ctx, job := t.Context(), newJob(t, 2)
	old := job.joinAll(t)
	exchange(t, old)
	require.NoError(t, old[1].Finalize(ctx))
	job.Rank = 1
	conn, g, err := job.dial(ctx, job.address())
	require.NoError(t, err)
	_, err = job.arrive(ctx, conn, g, "")
	require.ErrorIs(t, err, errLater)
	one := job.start(ctx, t, 1)
	require.NoError(t, old[0].Finalize(ctx))
	require.NoError(t, old[0].Close())
	exchange(t, []*Client{joined(t, job.start(ctx, t, 0)), joined(t, one)})
}

func TestDescriptorLimitIsNamed(t *testing.T) {
	t.Parallel()
	if !testenv.Alone(t) {
		return
	}
	job := newJob(t, 100)
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: 64}))
	const want = `rank 0 needs a descriptor for each of \d+ ranks besides its own, and may have 64: raise "ulimit -n"`
	failed(t, want, job.start(t.Context(), t, 0), job.start(t.Context(), t, 1))

	// The limit would do, but the program has used it up.
	job = newJob(t, 3)
	zero := job.start(t.Context(), t, 0)
	one := job.seat(t, job.connect(t), 1)
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	require.NoError(t, err)
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: uint64(os.Stderr.Fd()), Max: 64}))
	require.NoError(t, syscall.Connect(socket, &syscall.SockaddrInet4{Addr: [4]byte(net.ParseIP(job.Host).To4()), Port: job.Ports[0]}))
	require.Contains(t, string(next(t, one).data), "ulimit -n")
	failed(t, "ulimit -n", zero)
}

// A tap records both directions of a connection.
type tap struct {
	net.Conn
	seen bytes.Buffer
}

func (c *tap) Read(b []byte) (int, error)  { return io.TeeReader(c.Conn, &c.seen).Read(b) }
func (c *tap) Write(b []byte) (int, error) { return io.MultiWriter(c.Conn, &c.seen).Write(b) }

func TestEavesdropperLearnsNothing(t *testing.T) {
	const secret = "the secret of an endpoint"
	job := newJob(t, 2)
	zero := job.start(t.Context(), t, 0)
	wire := &tap{Conn: job.connect(t)}
	one := job.seat(t, wire, 1)
	require.Equal(t, kindOK, next(t, one).kind)
	require.NoError(t, one.send(message{kind: kindBarrier, data: pmiwire.Batch{}.Append("k", []byte(secret))}))
	require.NoError(t, joined(t, zero).Barrier(t.Context(), nil))
	require.Equal(t, kindOK, next(t, one).kind)
	require.NoError(t, one.send(message{kind: kindGet, data: []byte("k")}))
	require.Equal(t, secret, string(next(t, one).data))
	require.NotContains(t, wire.seen.String(), secret)
	require.NotContains(t, wire.seen.String(), key)

	// What it has recorded does not admit it.
	replay := job.connect(t)
	_, err := readGreeting(replay, job.Job)
	require.NoError(t, err)
	recorded := wire.seen.Bytes()[bytes.LastIndex(wire.seen.Bytes(), magic[:]):]
	_, err = replay.Write(recorded[:60])
	require.NoError(t, err)
	verdict, err := io.ReadAll(replay)
	require.NoError(t, err)
	require.Equal(t, []byte{0}, verdict)
}

// A script is a peer that sends these bytes, and takes any.
type script struct {
	net.Conn
	bytes *bytes.Reader
}

func (s script) Read(b []byte) (int, error)  { return s.bytes.Read(b) }
func (s script) Write(b []byte) (int, error) { return len(b), nil }
func (s script) RemoteAddr() net.Addr        { return nil }
func (s script) SetDeadline(time.Time) error { return nil }

// FuzzStranger checks that no bytes pass for a proof or a message.
func FuzzStranger(f *testing.F) {
	f.Add(append(magic[:], make([]byte, 52)...))
	f.Add(append([]byte{0, 0, 0, 30}, make([]byte, 30)...))
	f.Add([]byte{255, 255, 255, 255})
	f.Fuzz(func(t *testing.T, b []byte) {
		_, _, err := challenge(script{bytes: bytes.NewReader(b)}, key, greeting{})
		require.Error(t, err)
		secret := derive(key, "", greeting{}, hello{})
		_, err = newLink(script{bytes: bytes.NewReader(b)}, secret, secret).receive()
		require.Error(t, err)
	})
}

// FuzzRequests gives the server any requests of ranks that have the key, three bytes for each.
func FuzzRequests(f *testing.F) {
	f.Add([]byte{0, 1, 2, 1, 1, 2, 0, 3, 0, 1, 3, 0, 0, 4, 1, 1, 5, 0, 0, 6, 0})
	f.Fuzz(func(t *testing.T, b []byte) {
		s, secret := newServer(Config{Size: 2}, nil), derive(key, "", greeting{}, hello{})
		defer s.running.Wait()
		s.mu.Lock()
		defer s.mu.Unlock()
		members := map[byte]*member{}
		for ; len(b) >= 3; b = b[3:] {
			request := message{kind: kind(b[1]), number: int(b[2]), data: make([]byte, b[2]/4)}
			if m := members[b[0]]; m == nil {
				members[b[0]] = s.admit(newLink(script{}, secret, secret), int(int8(b[0]))%3, request)
			} else if !s.handle(m, request) {
				s.lose(m)
			}
			require.True(t, s.active >= 0 && s.active <= s.size && len(s.waiting) < s.size)
		}
	})
}
