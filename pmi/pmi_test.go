package pmi

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/pmiserver"
	"github.com/weft-fabric/weft/internal/pmiwire"
)

// serving runs serve on one end of a socket, and returns the other.
func serving(t *testing.T, serve func(*os.File)) int {
	// With packets, a read shows what one write held.
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	var served sync.WaitGroup
	served.Go(func() {
		conn := os.NewFile(uintptr(fds[1]), "launcher")
		serve(conn)
		assert.NoError(t, conn.Close())
	})
	t.Cleanup(func() {
		assert.NoError(t, unix.Shutdown(fds[0], unix.SHUT_RDWR))
		served.Wait()
		assert.NoError(t, unix.Close(fds[0]))
	})
	return fds[0]
}

// scripted is a launcher with the manners of none in particular. A reply in
// special replaces its own: "" for silence, or "EOF" to hang up.
func scripted(t *testing.T, special map[string]string) int {
	return serving(t, func(conn *os.File) {
		values := map[string]string{}
		buf := make([]byte, 2*pmiwire.MaxRequest)
		for n, err := conn.Read(buf); err == nil; n, err = conn.Read(buf) {
			assert.LessOrEqual(t, n, pmiwire.MaxRequest)
			assert.Equal(t, n-1, bytes.IndexByte(buf[:n], '\n'), "one whole request in each write")
			m := pmiwire.Parse(string(buf[:n]))
			if m["cmd"] == "put" {
				values[m["key"]] = m["value"]
				if most := pmiwire.Parse(special["get_maxes"])["vallen_max"]; most != "" {
					assert.LessOrEqual(t, len(m["value"]), limit(most, 0))
				}
			}
			reply, ok := special[m["cmd"]]
			if !ok {
				reply = map[string]string{
					"init":           "rc=0  cmd=response_to_init pmi_version=1 extra",
					"get_maxes":      "cmd=maxes",
					"get_my_kvsname": "\ncmd=my_kvsname rc=0 kvsname=" + strings.Repeat("j", 255),
					"put":            "cmd=put_result",
					"get":            "value=" + values[m["key"]] + "\tcmd=get_result",
					"barrier_in":     "cmd=barrier_out rc=0",
				}[m["cmd"]]
			}
			if reply == "EOF" {
				return
			}
			for piece := range slices.Chunk([]byte(reply+" \r\n"), 100) {
				_, _ = conn.Write(piece) // the client may have gone
			}
		}
	})
}

func connect(ctx context.Context, fd, rank, size int) (*Client, error) {
	return connectWith(ctx, fmt.Sprintf("PMI_FD=%d PMI_RANK=%d PMI_SIZE=%d", fd, rank, size))
}

func join(t *testing.T, fd, rank, size int) *Client {
	c, err := connect(t.Context(), fd, rank, size)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

func noise(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(b)
	return b
}

func TestConnectChecksTheDescriptor(t *testing.T) {
	file, err := os.Create(t.TempDir() + "/file")
	require.NoError(t, err)
	defer func() { assert.NoError(t, file.Close()) }()
	t.Setenv("PMI_RANK", "1")
	t.Setenv("PMI_SIZE", "3")
	for _, fd := range []int{int(file.Fd()), 1 << 20} {
		t.Setenv("PMI_FD", strconv.Itoa(fd))
		_, err = Connect(t.Context())
		require.ErrorContains(t, err, "not an open socket")
	}

	t.Setenv("PMI_FD", strconv.Itoa(scripted(t, nil)))
	c, err := Connect(t.Context())
	require.NoError(t, err)
	require.Equal(t, []int{1, 3}, []int{c.Rank(), c.Size()})
	_, err = Connect(t.Context())
	require.ErrorContains(t, err, "joins its job once")
	require.NoError(t, c.Barrier(t.Context()))
	require.NoError(t, c.Close())
}

func TestJobExchangesValues(t *testing.T) {
	sizes := []int{0, 1, 479, 5000, MaxValueSize}
	server := pmiserver.New("job", len(sizes))
	var ranks sync.WaitGroup
	for rank, size := range sizes {
		c := join(t, serving(t, func(conn *os.File) { assert.NoError(t, server.Serve(rank, conn)) }), rank, len(sizes))
		ranks.Go(func() {
			ctx := t.Context()
			assert.NoError(t, c.Put(ctx, fmt.Sprint("k", rank), noise(rank, size)))
			assert.NoError(t, c.Barrier(ctx))
			for other, size := range sizes {
				got, err := c.Get(ctx, fmt.Sprint("k", other))
				assert.NoError(t, err)
				assert.Equal(t, noise(other, size), got)
			}
			_, err := c.Get(ctx, "absent")
			assert.ErrorIs(t, err, ErrNotFound)
			assert.ErrorContains(t, c.Put(ctx, "k0", nil), "duplicate")
			assert.NoError(t, c.Finalize(ctx))
			assert.ErrorIs(t, c.Barrier(ctx), ErrClosed)
		})
	}
	ranks.Wait()
}

func TestValuesFitTheLaunchersLimits(t *testing.T) {
	for _, most := range []int{4, 17, 1024, 1 << 20} {
		c := join(t, scripted(t, map[string]string{"get_maxes": fmt.Sprint("cmd=maxes keylen_max=64 vallen_max=", most)}), 0, 1)
		key, value := strings.Repeat("k", 57), noise(most, 1500)
		require.NoError(t, c.Put(t.Context(), key, value))
		got, err := c.Get(t.Context(), key)
		require.NoError(t, err)
		require.Equal(t, value, got)

		for _, key := range []string{"", key + "k", "a b", "a=b", "a\ncmd=abort", "é"} {
			require.ErrorContains(t, c.Put(t.Context(), key, nil), "bad key")
		}
		require.ErrorContains(t, c.Put(t.Context(), "big", make([]byte, MaxValueSize+1)), "limit")
	}
}

func TestLauncherMisbehaves(t *testing.T) {
	for _, request := range []string{"init", "get_maxes", "get_my_kvsname", "put", "barrier_in", "get", "finalize"} {
		for _, reply := range []string{"EOF", "cmd=something_else", strings.Repeat("x", 5000)} {
			ctx := t.Context()
			c, err := connect(ctx, scripted(t, map[string]string{request: reply}), 0, 1)
			if err == nil {
				err = errors.Join(c.Put(ctx, "k", nil), c.Barrier(ctx))
				_, getErr := c.Get(ctx, "k")
				err = cmp.Or(err, getErr, c.Finalize(ctx))
			}
			assert.ErrorIs(t, err, ErrLauncherLost, "%s: %.20s", request, reply)
		}
	}
	_, err := connect(t.Context(), scripted(t, map[string]string{"init": "cmd=response_to_init rc=-1 pmi_version=2"}), 0, 1)
	require.ErrorIs(t, err, ErrUnsupportedLauncher)

	endless := join(t, scripted(t, map[string]string{"get": "cmd=get_result value=m" + strings.Repeat("00", 400)}), 0, 1)
	_, err = endless.Get(t.Context(), "k")
	require.ErrorContains(t, err, "did not write")
}

func TestWaitCanBeEnded(t *testing.T) {
	// stuck returns a client whose barrier never ends, and calls then once it is in it.
	stuck := func(then func(*Client)) (*Client, <-chan error) {
		clients, ending := make(chan *Client, 1), make(chan error, 1)
		c := join(t, serving(t, func(conn *os.File) {
			requests := pmiwire.NewReader(conn)
			for _, reply := range []string{"response_to_init", "maxes", "my_kvsname kvsname=j", ""} {
				if _, err := requests.Read(); assert.NoError(t, err) && reply != "" {
					fmt.Fprintln(conn, "cmd="+reply)
				}
			}
			then(<-clients)
			ending <- pmiserver.New("j", 2).Serve(0, conn)
		}), 0, 2)
		clients <- c
		return c, ending
	}

	ctx, cancel := context.WithCancel(t.Context())
	c, ending := stuck(func(*Client) { cancel() })
	require.ErrorIs(t, c.Barrier(ctx), context.Canceled)
	require.ErrorContains(t, c.Barrier(t.Context()), "an earlier call")
	require.NoError(t, c.Abort(t.Context(), 9))
	require.Equal(t, &pmiserver.AbortError{Status: 9}, <-ending)

	c, _ = stuck(func(c *Client) { assert.NoError(t, c.Close()) })
	require.ErrorIs(t, c.Barrier(t.Context()), ErrClosed)
}

// Slurm takes a socket that is only closed for no failure.
func TestFailedConnectAborts(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	ending := make(chan error, 1)
	_, err := connect(ctx, serving(t, func(conn *os.File) {
		_, err := pmiwire.NewReader(conn).Read()
		assert.NoError(t, err)
		cancel()
		ending <- pmiserver.New("j", 2).Serve(1, conn)
	}), 1, 2)
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorContains(t, err, "rank 1")
	require.Equal(t, &pmiserver.AbortError{Status: 1}, <-ending)

	t.Setenv("WEFT_JOIN_TIMEOUT", "soon")
	_, err = connect(t.Context(), serving(t, func(conn *os.File) { ending <- pmiserver.New("j", 2).Serve(1, conn) }), 1, 2)
	require.ErrorContains(t, err, `WEFT_JOIN_TIMEOUT="soon"`)
	require.Equal(t, &pmiserver.AbortError{Status: 1}, <-ending)
}

func TestJoinTimeoutUnderALauncher(t *testing.T) {
	t.Setenv("WEFT_JOIN_TIMEOUT", "10ms")
	c := join(t, scripted(t, map[string]string{"barrier_in": ""}), 1, 2)
	require.ErrorContains(t, c.Barrier(t.Context()), "rank 1: WEFT_JOIN_TIMEOUT (10ms) has passed")
	require.ErrorContains(t, c.Barrier(t.Context()), "an earlier call")
}

func TestShellOfAStepRunsASecondProgram(t *testing.T) {
	usedUp := func() string {
		return fmt.Sprint("PMI_RANK=0 PMI_SIZE=1 PMI_FD=", scripted(t, map[string]string{"init": "EOF"}))
	}
	_, err := connectWith(t.Context(), usedUp()+" SLURM_STEP_NUM_TASKS=1")
	require.ErrorIs(t, err, ErrNoLauncher)
	_, err = connectWith(t.Context(), usedUp())
	require.ErrorIs(t, err, ErrLauncherLost)
}

// FuzzAppendPiece checks that a piece is accepted only as Put would write it.
func FuzzAppendPiece(f *testing.F) {
	for _, piece := range []string{"", "m", "z", "m00ff", "z0", "unknown"} {
		f.Add(piece)
	}
	f.Fuzz(func(t *testing.T, piece string) {
		value, more, err := appendPiece(nil, piece)
		if err == nil {
			require.Equal(t, strings.ToLower(piece[1:]), fmt.Sprintf("%x", value))
			require.Equal(t, piece[:1] == pmiwire.MarkMore, more)
			require.False(t, more && len(value) == 0)
		}
	})
}
