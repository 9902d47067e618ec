//go:build verbs && cgo

package verbs

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine"
)

const hangLimit = time.Minute

func needDevice(t testing.TB) fabric.Info {
	t.Helper()
	info, err := fabric.Query(Provider(), fabric.Hints{})
	if err != nil {
		t.Skipf("needs an RDMA device; run scripts/test-verbs: %v", err)
	}
	return info
}

// inGuest reports whether the test runs under scripts/softroce, where it may change the network.
func inGuest() bool { return os.Getenv("SOFTROCE_GUEST") != "" }

// rounds shortens a loop for -short.
func rounds(n int) int {
	if testing.Short() {
		return max(n/20, 2)
	}
	return n
}

type setup struct {
	Config
	domain   fabric.DomainConfig
	endpoint fabric.EndpointConfig
	manual   bool
	// asShipped keeps the defaults. Otherwise a link has its lanes from the start and
	// copies little, so that a test can count what the device does.
	asShipped bool
}

// A node is an endpoint with a domain of its own.
type node struct {
	fabric.Endpoint
	t      testing.TB
	domain fabric.Domain
	cq     fabric.CQ
	av     fabric.AddressVector
	port   *port // to be touched only under manual progress
	peer   fabric.Peer
	done   [1]fabric.Completion
}

// A spy is the transport, and notes the port that it opens.
type spy struct {
	engine.Transport
	n *node
}

type spyDevice struct {
	engine.Device
	n *node
}

func (s spy) Open(cfg fabric.DomainConfig) (engine.Device, error) {
	d, err := s.Transport.Open(cfg)
	return spyDevice{d, s.n}, err
}

func (s spyDevice) OpenPort(host *engine.Host) (engine.Port, error) {
	p, err := s.Device.OpenPort(host)
	s.n.port, _ = p.(*port)
	return p, err
}

func (s spyDevice) Register(buf []byte, access fabric.Access) (engine.Registration, error) {
	return s.Device.(engine.Registrar).Register(buf, access)
}

func (s setup) try(t testing.TB) (*node, error) {
	n := &node{t: t}
	if !s.asShipped {
		s.Preconnect, s.CopyLimit = true, 1
	}
	info, err := fabric.Query(engine.NewProvider(name, priority, spy{Transport(s.Config), n}), fabric.Hints{Config: s.domain})
	if err != nil {
		return nil, err
	}
	if n.domain, err = info.Open(); err != nil {
		return nil, err
	}
	t.Cleanup(func() { _ = n.domain.Close() }) // Many tests leave a peer that cannot be reached.
	return n, s.open(n)
}

// sibling opens another endpoint in n's domain.
func (s setup) sibling(n *node) *node {
	other := &node{t: n.t, domain: n.domain}
	defer func(own *port) { other.port, n.port = n.port, own }(n.port)
	require.NoError(n.t, s.open(other))
	return other
}

func (s setup) open(n *node) (err error) {
	t := n.t
	n.cq, err = n.domain.OpenCQ(fabric.CQConfig{ManualProgress: s.manual})
	require.NoError(t, err)
	n.av, err = n.domain.OpenAddressVector()
	require.NoError(t, err)
	s.endpoint.CQ, s.endpoint.Addresses = n.cq, n.av
	n.Endpoint, err = n.domain.OpenEndpoint(s.endpoint)
	return err
}

func (s setup) node(t testing.TB) *node {
	t.Helper()
	needDevice(t)
	n, err := s.try(t)
	require.NoError(t, err)
	return n
}

func (s setup) pair(t testing.TB) (a, b *node) {
	t.Helper()
	return introduce(s.node(t), s.node(t))
}

func introduce(a, b *node) (_, _ *node) {
	a.peer, b.peer = a.insert(b.Name()), b.insert(a.Name())
	return a, b
}

func (n *node) insert(name fabric.Name) fabric.Peer {
	peer, err := n.av.Insert(name)
	require.NoError(n.t, err)
	return peer
}

func (n *node) insertText(text string) fabric.Peer {
	name, err := fabric.ParseName(text)
	require.NoError(n.t, err)
	return n.insert(name)
}

// next waits for a completion.
func (n *node) next() fabric.Completion {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), hangLimit)
	defer cancel()
	_, err := n.cq.Wait(ctx, n.done[:])
	require.NoError(n.t, err)
	return n.done[0]
}

// result waits for the one operation whose post returned posted.
func (n *node) result(posted error) error {
	n.t.Helper()
	require.NoError(n.t, posted)
	return n.next().Err
}

func (n *node) must(posted error) {
	n.t.Helper()
	require.NoError(n.t, n.result(posted))
}

// stat returns one of the transport's counts.
func (n *node) stat(key string) int {
	n.t.Helper()
	value, ok := n.Stats().Transport["verbs."+key]
	require.True(n.t, ok, "no count is named %s", key)
	return int(value)
}

func (n *node) region(buf []byte, access fabric.Access) fabric.Region {
	n.t.Helper()
	r, err := n.Register(buf, fabric.RegionConfig{Access: access})
	require.NoError(n.t, err)
	return r
}

// carry sends out from a to b, into in, and checks what arrived.
func carry(a, b *node, out, in []byte) {
	a.t.Helper()
	require.NoError(a.t, b.Recv(in, fabric.RecvOp{}))
	a.must(a.Send(out, fabric.SendOp{To: a.peer}))
	require.NoError(a.t, b.next().Err)
	require.True(a.t, bytes.Equal(out, in[:len(out)]), "wrong bytes arrived")
}

// fill writes a pattern that depends on the seed and on the position, and is
// quick to make in an emulator.
func fill(buf []byte, seed int) []byte {
	const period = 251
	for i := range min(len(buf), period) {
		buf[i] = byte(i + seed)
	}
	for n := period; n < len(buf); n *= 2 {
		copy(buf[n:], buf[:n])
	}
	for at := 0; at+8 <= len(buf); at += 4096 {
		binary.LittleEndian.PutUint64(buf[at:], uint64(seed)<<32|uint64(at))
	}
	return buf
}

func pattern(size, seed int) []byte { return fill(make([]byte, size), seed) }

// again returns a command that runs the test t in another process.
func again(t *testing.T, env ...string) *exec.Cmd {
	levels := strings.Split(t.Name(), "/")
	for i, level := range levels {
		levels[i] = "^" + regexp.QuoteMeta(level) + "$"
	}
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.timeout=3m", "-test.run="+strings.Join(levels, "/"))
	if testing.Short() {
		cmd.Args = append(cmd.Args, "-test.short")
	}
	cmd.Env = append(append(os.Environ(), "VERBS_TEST_CHILD=1"), env...)
	return cmd
}

func inChild() bool { return os.Getenv("VERBS_TEST_CHILD") != "" }

// isolate runs body in a process of its own.
func isolate(t *testing.T, body func(), env ...string) {
	t.Helper()
	runChild(t, again(t, env...), body)
}

// unprivileged is isolate for a process that limits apply to.
func unprivileged(t *testing.T, body func()) {
	t.Helper()
	cmd := again(t)
	if os.Geteuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	runChild(t, cmd, body)
}

func runChild(t *testing.T, cmd *exec.Cmd, body func()) {
	t.Helper()
	if inChild() {
		body()
		return
	}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
}

func descriptors(t *testing.T) int {
	list, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(list)
}

// status returns a field of /proc/self/status.
func status(t *testing.T, field string) string {
	text, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	return cmp.Or(regexp.MustCompile(field+`:.*`).FindString(string(text)), "missing")
}

// leaksNothing fails t if it ends with more descriptors or pinned pages than it has now.
func leaksNothing(t *testing.T) {
	setup{}.node(t).shut() // librdmacm and the runtime open some for good.
	fds, pinned := descriptors(t), status(t, "VmPin")
	t.Cleanup(func() {
		require.LessOrEqual(t, descriptors(t), fds, "descriptors")
		require.Equal(t, pinned, status(t, "VmPin"))
	})
}

func (n *node) shut() { require.NoError(n.t, n.domain.Close()) }
