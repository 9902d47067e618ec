//go:build verbs && cgo

package verbs

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// notReady returns the device's counts of sends that found no receive buffer.
func notReady(t *testing.T, n *node) (counts string) {
	for _, name := range []string{"send_rnr_err", "out_of_buffer"} { // rxe's and mlx5's
		files, _ := filepath.Glob("/sys/class/infiniband/" + n.port.adapter.Name + "/ports/*/hw_counters/" + name)
		for _, file := range files {
			text, err := os.ReadFile(file)
			require.NoError(t, err)
			counts += string(text)
		}
	}
	require.False(t, counts == "" && os.Getenv("SOFTROCE_GUEST") == "rxe")
	return counts
}

func TestBusyReceiverIsNeverOverrun(t *testing.T) {
	const peers, each, size = 64, 2, 16 << 10
	patient := fabric.DomainConfig{PeerTimeout: time.Hour} // or probes would fill a slow guest
	hub, first := setup{asShipped: true, manual: true, domain: patient}.node(t), setup{asShipped: true, domain: patient}.node(t)
	var spokes []*node
	for range peers {
		spoke, _ := introduce(shipped.sibling(first), hub)
		connect(spoke, hub)
		spokes = append(spokes, spoke)
	}
	require.Equal(t, []int{peers, 1}, []int{hub.stat("queue_pairs"), hub.stat("cqs")})
	before, out := notReady(t, hub), pattern(size, 1)
	for _, spoke := range spokes {
		for range each {
			require.NoError(t, spoke.Send(out, fabric.SendOp{To: spoke.peer, Flags: fabric.Quiet}))
		}
	}
	last := spokes[peers-1]
	require.Eventually(t, func() bool { return last.stat("credit_stalls") > 0 }, hangLimit, time.Millisecond)
	in := make([]byte, size)
	for range peers * each {
		clear(in)
		hub.must(hub.Recv(in, fabric.RecvOp{}))
		require.True(t, bytes.Equal(out, in))
	}
	require.Equal(t, before, notReady(t, hub))
	require.LessOrEqual(t, hub.stat("receive_buffers"), defaultReceiveBuffers)
}

// sendsFor returns the number of sends that a takes for an eager message of the largest size.
func sendsFor(a, b *node) int {
	before := a.stat("sends")
	carry(a, b, pattern(16<<10, 1), make([]byte, 16<<10))
	return a.stat("sends") - before
}

func TestLargeBuffersGoToTheBusyLink(t *testing.T) {
	leaksNothing(t)
	hub := setup{asShipped: true, Config: Config{ReceiveBuffers: wire.FirstCredits}}.node(t)
	for range 2 { // The first takes them all, and falls idle.
		spoke, _ := introduce(shipped.node(t), hub)
		for start := time.Now(); sendsFor(spoke, hub) > 1; {
			require.Less(t, time.Since(start), hangLimit)
		}
	}
	require.Positive(t, hub.stat("recalls"))
}

func TestFewSendsAreSignalled(t *testing.T) {
	r := newRally(t, 8)
	before := r.a.stat("signalled_sends")
	for range 120 {
		r.message()
	}
	require.LessOrEqual(t, r.a.stat("signalled_sends")-before, 120/(maxSends/2)+2)
}

func TestMalformedSendCostsOneLink(t *testing.T) {
	a, b := introduce(setup{}.node(t), setup{manual: true}.node(t))
	connect(a, b)
	require.NoError(t, a.Recv(nil, fabric.RecvOp{From: a.peer}))
	require.Equal(t, 1, b.onlyLink().transmit(wire.Invite<<1, [][]byte{{1}}, 1))
	require.ErrorIs(t, a.next().Err, fabric.ErrProtocol)
	greet(a, setup{}.node(t))
}
