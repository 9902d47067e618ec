package dispatch_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/dispatch"
)

// BenchmarkPingPong times a round trip of 8 bytes between two processes over
// sockets: by posts and CQ.Wait, and by blocking calls.
func BenchmarkPingPong(b *testing.B) {
	for _, way := range []string{"raw", "dispatch"} {
		b.Run(way, func(b *testing.B) {
			_, ping := startPingPong(b, way)
			b.ReportAllocs()
			for b.Loop() {
				ping()
			}
		})
	}
}

// BenchmarkBesideIdleCallers is that round trip, while other goroutines wait in Recv
// for messages that never come. They must not slow it.
func BenchmarkBesideIdleCallers(b *testing.B) {
	for _, idle := range []int{0, 2, 100} {
		b.Run(fmt.Sprint(idle), func(b *testing.B) {
			m, ping := startPingPong(b, "dispatch")
			ctx, cancel := context.WithCancel(b.Context())
			var callers sync.WaitGroup
			for i := range uint64(idle) {
				callers.Go(func() {
					_, err := m.Recv(ctx, nil, fabric.RecvOp{Tag: 1 + i})
					assert.ErrorIs(b, err, context.Canceled)
				})
			}
			b.ReportAllocs()
			for b.Loop() {
				ping()
			}
			cancel()
			callers.Wait()
		})
	}
}

// A messenger is the part of a Dispatcher that a ping-pong needs.
type messenger interface {
	Send(context.Context, []byte, fabric.SendOp) error
	Recv(context.Context, []byte, fabric.RecvOp) (fabric.Completion, error)
}

func newMessenger(n *node, way string) (messenger, error) {
	if way == "raw" {
		return &raw{node: n}, nil
	}
	return dispatch.New(n.ep, dispatch.Config{})
}

// raw is the quickest use of the endpoint itself: it does not wait for sends.
type raw struct {
	*node
	done [1]fabric.Completion
}

func (r *raw) Send(_ context.Context, buf []byte, op fabric.SendOp) error {
	op.Flags = fabric.Inject
	return r.ep.Send(buf, op)
}

func (r *raw) Recv(ctx context.Context, buf []byte, op fabric.RecvOp) (fabric.Completion, error) {
	err := r.ep.Recv(buf, op)
	if err == nil {
		_, err = r.cq.Wait(ctx, r.done[:])
	}
	if err == nil {
		err = r.done[0].Err
	}
	return r.done[0], err
}

func echo(n *node, way string) error {
	m, err := newMessenger(n, way)
	if err != nil {
		return err
	}
	name, err := n.ep.Name().MarshalText()
	fmt.Println(string(name))
	for ctx, buf := context.Background(), make([]byte, 8); err == nil; {
		var c fabric.Completion
		if c, err = m.Recv(ctx, buf, fabric.RecvOp{}); err == nil {
			err = m.Send(ctx, buf, fabric.SendOp{To: c.Peer})
		}
	}
	return err
}

// startPingPong starts a peer, and returns this end and a function that makes one round trip.
func startPingPong(t testing.TB, way string) (messenger, func()) {
	n := newNode(t, sockets.Provider(), fabric.CQConfig{}, fabric.EndpointConfig{})
	cmd := childCommand(t, way)
	cmd.Stderr = os.Stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	text, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	name, err := fabric.ParseName(text)
	require.NoError(t, err)
	peer, err := n.av.Insert(name)
	require.NoError(t, err)
	m, err := newMessenger(n, way)
	require.NoError(t, err)

	ctx, out, in := t.Context(), make([]uint64, 1), make([]uint64, 1)
	ping := func() {
		out[0]++
		err := m.Send(ctx, fabric.Bytes(out), fabric.SendOp{To: peer})
		if err == nil {
			_, err = m.Recv(ctx, fabric.Bytes(in), fabric.RecvOp{From: peer})
		}
		if err != nil || in[0] != out[0] {
			t.Fatalf("sent %d, got %d, error %v", out[0], in[0], err)
		}
	}
	ping() // makes the link
	return m, ping
}
