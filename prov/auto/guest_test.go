package auto

import (
	"os"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/shm"
	"github.com/weft-fabric/weft/prov/sockets"
)

// These tests are of a process that has one thread, and keeps it busy.

const (
	greetingTag = iota
	wakingTag
	payloadTag
)

func onEachTransport(t *testing.T, test func(*testing.T, fabric.Provider)) {
	for _, p := range []fabric.Provider{sockets.Provider(), shm.Provider()} {
		t.Run(p.Name(), func(t *testing.T) { test(t, p) })
	}
}

// linkAcross opens a node, and links it to the one that the other process opens.
func linkAcross(t *testing.T, p fabric.Provider, other *testenv.Pipe) (*testenv.Node, fabric.Peer) {
	n := testenv.Open(t, p, testenv.NodeConfig{})
	other.Say(n.Name())
	peer := n.Insert(testenv.Hear[fabric.Name](other))
	n.Finish(n.StartSend(peer, greetingTag, nil), n.StartRecv(peer, greetingTag, nil))
	return n, peer
}

func newRequest(t *testing.T, ch fabric.Channel) fabric.Request {
	req, err := ch.NewRequest()
	require.NoError(t, err)
	return req
}

// computeUntil neither yields nor makes a system call. It reports whether done came true.
func computeUntil(done func() bool) bool {
	for start := time.Now(); !done(); {
		if time.Since(start) > testenv.Patience/3 {
			return false
		}
	}
	return true
}

// waysToSleep each wait for a message with wakingTag, on channel 0.
var waysToSleep = map[string]func(*testing.T, *testenv.Node){
	"CQ.Wait": func(_ *testing.T, n *testenv.Node) { n.Finish(n.StartRecv(fabric.AnyPeer, wakingTag, nil)) },
	"Request.Wait": func(t *testing.T, n *testenv.Node) {
		req := newRequest(t, n.Endpoint)
		require.NoError(t, n.Recv(nil, fabric.RecvOp{Tag: wakingTag, Request: req}))
		_, err := req.Wait(t.Context())
		require.NoError(t, err)
	},
	"background": func(t *testing.T, n *testenv.Node) {
		handled := make(chan error, 1)
		ch, err := n.OpenChannel(fabric.ChannelConfig{Handler: func(c fabric.Completion) { handled <- c.Err }})
		require.NoError(t, err)
		require.NoError(t, ch.Recv(nil, fabric.RecvOp{Tag: wakingTag}))
		require.NoError(t, <-handled)
	},
}

func TestComputingAfterASleepIsPreempted(t *testing.T) {
	const size, asleepAfter = 1 << 20, 100 * time.Millisecond
	onEachTransport(t, func(t *testing.T, p fabric.Provider) {
		for name, sleep := range waysToSleep {
			t.Run(name, func(t *testing.T) {
				if testenv.Role(t, "sleeper", func(parent *testenv.Pipe) {
					runtime.GOMAXPROCS(1)
					debug.SetGCPercent(-1) // a collection would wake the runtime's monitor
					n, _ := linkAcross(t, p, parent)
					in, req := make([]byte, size), newRequest(t, n.Endpoint)
					require.NoError(t, n.Recv(in, fabric.RecvOp{Tag: payloadTag, Request: req}))
					parent.Meet()
					sleep(t, n)

					var fired atomic.Bool
					time.AfterFunc(time.Millisecond, func() { fired.Store(true) })
					require.True(t, computeUntil(fired.Load), "the timer does not fire")
					require.True(t, computeUntil(req.Done), "the message does not arrive")
					testenv.Same(t, testenv.Pattern(1, size), in)
				}) {
					return
				}
				sleeper := testenv.Start(t, "sleeper")
				n, peer := linkAcross(t, p, sleeper.Pipe)
				sleeper.Meet()
				time.Sleep(asleepAfter)
				n.Finish(n.StartSend(peer, wakingTag, nil))
				time.Sleep(asleepAfter) // so that the wait does not take the payload too
				n.StartSend(peer, payloadTag, testenv.Pattern(1, size))
				sleeper.Wait()
			})
		}
	})
}

// The sender's process stops as its last post returns, so what it held would never come.
func TestOneThreadHoldsNoPartOfABurst(t *testing.T) {
	const count = 25
	onEachTransport(t, func(t *testing.T, p fabric.Provider) {
		for name, flags := range map[string]fabric.Flags{"injects": fabric.Inject, "sends": 0} {
			t.Run(name, func(t *testing.T) {
				if testenv.Role(t, "sender", func(parent *testenv.Pipe) {
					runtime.GOMAXPROCS(1)
					n, peer := linkAcross(t, p, parent)
					pid, out := os.Getpid(), testenv.Pattern(1, 8)
					parent.Say(pid)
					for range count {
						require.NoError(t, n.Send(out, fabric.SendOp{To: peer, Tag: payloadTag, Flags: flags}))
					}
					// A raw call, to this very thread, lets no goroutine run first.
					_, _, errno := unix.RawSyscall(unix.SYS_TGKILL, uintptr(pid), uintptr(unix.Gettid()), uintptr(unix.SIGSTOP))
					require.Zero(t, errno)
				}) {
					return
				}
				sender := testenv.Start(t, "sender")
				n, peer := linkAcross(t, p, sender.Pipe)
				var status unix.WaitStatus
				_, err := unix.Wait4(testenv.Hear[int](sender.Pipe), &status, unix.WUNTRACED, nil)
				require.NoError(t, err)
				require.True(t, status.Stopped())
				for range count {
					in := make([]byte, 8)
					n.Finish(n.StartRecv(peer, payloadTag, in))
					testenv.Same(t, testenv.Pattern(1, 8), in)
				}
				sender.Wait()
			})
		}
	})
}
