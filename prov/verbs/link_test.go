//go:build verbs && cgo

package verbs

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/cqpool"
)

const impatience = time.Second

var impatient = setup{domain: fabric.DomainConfig{PeerTimeout: impatience, ConnectTimeout: impatience}}

// echo starts a process that returns each message to its sender, and makes it
// the peer of a new node. In that process it does not return.
func echo(t *testing.T, s setup) (*node, *exec.Cmd) {
	n := s.node(t)
	if inChild() {
		text, err := n.Name().MarshalText()
		require.NoError(t, err)
		fmt.Printf("name %s\n", text)
		for buf := make([]byte, 1<<20); ; {
			require.NoError(t, n.Recv(buf, fabric.RecvOp{}))
			c := n.next()
			n.must(n.Send(buf[:c.Len], fabric.SendOp{To: c.Peer, Tag: c.Tag}))
		}
	}
	cmd := again(t)
	cmd.Stderr = os.Stderr
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The test's context has killed it.
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if text, ok := strings.CutPrefix(lines.Text(), "name "); ok {
			n.peer = n.insertText(text)
			return n, cmd
		}
	}
	require.FailNow(t, "the child gave no name")
	return nil, nil
}

func stop(t *testing.T, cmd *exec.Cmd) {
	require.NoError(t, cmd.Process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
	require.NoError(t, err)
}

// silent checks that nothing completes for a time.
func (n *node) silent(d time.Duration) {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	_, err := n.cq.Wait(ctx, n.done[:])
	require.ErrorIs(n.t, err, context.DeadlineExceeded, "%+v", n.done[0])
}

func TestKilledPeer(t *testing.T) {
	leaksNothing(t)
	a, child := echo(t, setup{domain: fabric.DomainConfig{PeerTimeout: time.Hour}, endpoint: fabric.EndpointConfig{ReportLoss: true}})
	require.NoError(t, a.Send(pattern(large, 1), fabric.SendOp{To: a.peer, Flags: fabric.Quiet}))
	a.must(a.Recv(make([]byte, large), fabric.RecvOp{}))
	require.NoError(t, child.Process.Kill())
	c := a.next()
	require.Equal(t, fabric.OpPeerLost, c.Op)
	require.ErrorIs(t, c.Err, syscall.ECONNRESET)
	require.ErrorContains(t, c.Err, "its process ended")
}

func TestStoppedPeerIsOnlySlow(t *testing.T) {
	for _, when := range []string{"dialed", "connected"} {
		t.Run(when, func(t *testing.T) {
			s := impatient
			s.ReceiveBuffers, s.endpoint.Depth = 4, 4 // so that the credits run out
			a, child := echo(t, s)
			const count, size = 20, 10_000
			if when == "connected" {
				require.NoError(t, a.Send(nil, fabric.SendOp{To: a.peer, Flags: fabric.Quiet}))
				a.must(a.Recv(nil, fabric.RecvOp{}))
			}
			stop(t, child)
			var in [count][size]byte
			for i := range count {
				require.NoError(t, a.Send(pattern(size, i), fabric.SendOp{To: a.peer, Flags: fabric.Quiet}))
				require.NoError(t, a.Recv(in[i][:], fabric.RecvOp{From: a.peer}))
			}
			a.silent(3 * impatience)
			require.Positive(t, a.stat("probes"))

			other := s.node(t)
			a.peer = a.insert(other.Name())
			carry(a, other, pattern(size, 1), make([]byte, size))
			carry(a, other, pattern(large, 2), make([]byte, large))

			require.NoError(t, child.Process.Signal(syscall.SIGCONT))
			for range count {
				require.NoError(t, a.next().Err)
			}
			for i := range count {
				require.True(t, bytes.Equal(pattern(size, i), in[i][:]))
			}
		})
	}
}

func TestPeerKilledWhileDialed(t *testing.T) {
	a, child := echo(t, impatient)
	stop(t, child)
	require.NoError(t, a.Send(nil, fabric.SendOp{To: a.peer}))
	a.silent(impatience / 2)
	require.NoError(t, child.Process.Kill())
	require.ErrorIs(t, a.next().Err, syscall.ECONNREFUSED)
}

// onlyLink returns the link of a node with manual progress.
func (n *node) onlyLink() (l *link) {
	require.Len(n.t, n.port.links, 1)
	for l = range n.port.links {
	}
	return l
}

func TestSilentDevice(t *testing.T) {
	leaksNothing(t)
	for name, post := range map[string]func(a *node, r fabric.Region) error{
		"recv": func(a *node, _ fabric.Region) error { return a.Recv(nil, fabric.RecvOp{From: a.peer}) },
		"send": func(a *node, _ fabric.Region) error { return a.Send(make([]byte, large), fabric.SendOp{To: a.peer}) },
		"read": func(a *node, r fabric.Region) error {
			return a.Read(make([]byte, large), fabric.RMAOp{Peer: a.peer, Region: r.Handle()})
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := introduce(impatient.node(t), setup{manual: true}.node(t))
			connect(a, b)
			r := b.region(make([]byte, large), fabric.RemoteRead)
			// Halted queue pairs drop every packet, as a host without power does.
			require.NoError(t, b.onlyLink().qp.Halt())
			require.NoError(t, b.onlyLink().target.qp.Halt())
			start := time.Now()
			err := a.result(post(a, r))
			require.Greater(t, time.Since(start), impatience)
			require.ErrorIs(t, err, fabric.ErrPeerLost)
			require.ErrorIs(t, err, syscall.ETIMEDOUT)
		})
	}
}

func TestRefusedConnection(t *testing.T) {
	leaksNothing(t)
	a, b := setup{}.pair(t)
	b.shut()
	for range 3 {
		err := a.result(a.Send(nil, fabric.SendOp{To: a.peer}))
		require.ErrorIs(t, err, fabric.ErrPeerLost)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "nothing listens")
	}
}

func TestWellKnownAddress(t *testing.T) {
	own := needDevice(t).Devices[0].Addresses[0]
	for _, host := range []string{own, "127.0.0.1", ""} {
		t.Run("host "+host, func(t *testing.T) {
			listen := net.JoinHostPort(host, "0")
			for range 2 { // The second takes the port of the first.
				a, b := setup{}.node(t), setup{endpoint: fabric.EndpointConfig{Listen: listen}}.node(t)
				listen = b.Name().String()
				a.peer = a.insertText(listen)
				carry(a, b, pattern(large, 1), make([]byte, large))
				_, err := setup{endpoint: fabric.EndpointConfig{Listen: listen}}.try(t)
				require.Error(t, err)
				b.shut()
			}
		})
	}
}

func TestNoAccessBeforeAdmission(t *testing.T) {
	a := setup{}.node(t)
	b := setup{manual: true, endpoint: fabric.EndpointConfig{Listen: "127.0.0.1:0", Key: "right"}}.node(t)
	a.peer = a.insert(b.Name().WithKey("wrong"))
	require.NoError(t, a.Send(nil, fabric.SendOp{To: a.peer}))
	seen := false
	for n := 0; n == 0; {
		require.NoError(t, b.Progress())
		for l := range b.port.links {
			seen = true
			require.Nil(t, l.target.qp)
		}
		var err error
		n, err = a.cq.Read(a.done[:])
		require.NoError(t, err)
	}
	require.True(t, seen)
	require.ErrorIs(t, a.done[0].Err, fabric.ErrNotAdmitted)
}

func TestMalformedControlCostsOneLink(t *testing.T) {
	for name, data := range map[string][]byte{"short": {1, 2, 3}, "unasked": wire.Control{Step: wire.Answer, Reads: 1}.Append(nil)} {
		t.Run(name, func(t *testing.T) {
			a, b := introduce(setup{}.node(t), setup{manual: true}.node(t))
			connect(a, b)
			require.NoError(t, a.Recv(nil, fabric.RecvOp{From: a.peer}))
			require.Equal(t, len(data), b.onlyLink().transmit(wire.IsControl, [][]byte{data}, len(data)))
			require.ErrorIs(t, a.next().Err, fabric.ErrProtocol)
			c := setup{}.node(t)
			a.peer = a.insert(c.Name())
			carry(a, c, pattern(100, 1), make([]byte, 100))
		})
	}
}

// With one receive buffer and links that end in mid-stream, a buffer that is lost is a hang.
func TestLinksComeAndGo(t *testing.T) {
	leaksNothing(t)
	a, b := setup{Config: Config{ReceiveBuffers: 1}}.pair(t)
	for i := range rounds(40) {
		carry(a, b, pattern(large, i), make([]byte, large))
		require.NoError(t, b.Recv(nil, fabric.RecvOp{From: b.peer, Tag: 2}))
		require.NoError(t, b.Send(make([]byte, 10_000), fabric.SendOp{To: b.peer, Tag: 1}))
		require.NoError(t, a.Disconnect(a.peer))
		b.next()
		if err := b.Cancel(0); err != nil {
			require.ErrorIs(t, err, fabric.ErrNotFound)
		}
		b.next()
		require.NoError(t, b.Disconnect(b.peer))
	}
	// Only the port's own lease stays.
	vector := fmt.Sprintf("vector.%d.leases", a.port.lease.Vector())
	require.Eventually(t, func() bool {
		return a.stat(vector) == 1 && a.stat("send_buffers_in_use")+a.stat("receive_buffers") == 0
	}, hangLimit, time.Millisecond)
}

func TestCompletionVectors(t *testing.T) {
	leases := func(n *node, vector int) int {
		return int(n.Stats().Transport[fmt.Sprintf("verbs.vector.%d.leases", vector)])
	}
	used := func(nodes ...*node) (vectors []int) {
		for v := range nodes[0].port.adapter.Vectors {
			if slices.ContainsFunc(nodes, func(n *node) bool { return leases(n, v) > 0 }) {
				vectors = append(vectors, v)
			}
		}
		return vectors
	}
	for name, c := range map[string]struct {
		Config
		each, both int
	}{
		"least loaded": {Config{}, 1, 2},
		"round robin":  {Config{VectorPolicy: cqpool.RoundRobin}, 1, 2},
		"fixed":        {Config{VectorPolicy: cqpool.Fixed, Vector: 1}, 1, 1},
		"near a CPU":   {Config{VectorPolicy: cqpool.NearCPU, CPU: 1}, 1, 1},
		"own":          {Config{VectorPolicy: cqpool.Fixed, Vector: 1, OwnCQ: true}, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := setup{Config: c.Config}.pair(t)
			carry(a, b, pattern(large, 1), make([]byte, large))
			require.Len(t, used(a), c.each)
			if require.Len(t, used(a, b), c.both); c.both == 1 {
				require.Equal(t, map[bool]int{false: 3, true: 2}[c.OwnCQ], leases(a, 1))
			}
			require.Equal(t, c.OwnCQ, a.stat("cqs") == 2)
			require.Positive(t, b.stat("notifications"))
		})
	}
	_, err := setup{Config: Config{VectorPolicy: cqpool.Fixed, Vector: 1 << 20}}.try(t)
	require.ErrorContains(t, err, "vector 1048576")
}

// More peers than the first CQ has room for.
func TestManyPeers(t *testing.T) {
	hub := setup{}.node(t)
	const peers = 24
	for i := range peers {
		spoke, _ := introduce(setup{endpoint: fabric.EndpointConfig{Depth: 2}}.node(t), hub)
		carry(spoke, hub, pattern(large, i), make([]byte, large))
		carry(hub, spoke, pattern(10_000, i), make([]byte, large))
	}
	require.Equal(t, peers, hub.Stats().Links)
	require.Equal(t, 2, hub.stat("cqs"))
	require.Equal(t, card.SlabBytes/maxChunk, hub.stat("send_buffers"))
}

func TestSizesFitTheDevice(t *testing.T) {
	small := &ibv.Device{MaxRequests: 11, MaxCQ: 100, Ports: []ibv.Port{{MaxTransfer: 5000}}}
	require.Equal(t, sizes{chunk: maxChunk, transfer: 5000, credits: 10, sends: 10, accesses: 10, receiveBuffers: 63, sendBuffers: 31, lanes: 8},
		sizesFor(small, fabric.EndpointConfig{Depth: 256, Window: 1 << 20}, Config{}, 8<<20))

	a, b := setup{endpoint: fabric.EndpointConfig{Depth: 1 << 20}}.node(t), setup{}.node(t)
	introduce(a, b)
	carry(a, b, pattern(large, 1), make([]byte, large))
}
