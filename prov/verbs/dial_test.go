//go:build verbs && cgo

package verbs

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestStoppedPeerWithAFullBacklog(t *testing.T) {
	if !inGuest() {
		t.Skip("changes a setting of the kernel, which is safe only under scripts/softroce")
	}
	if !inChild() {
		const setting = "/proc/sys/net/rdma_ucm/max_backlog"
		old, err := os.ReadFile(setting)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(setting, []byte("1"), 0))
		defer func() { require.NoError(t, os.WriteFile(setting, old, 0)) }()
	}
	first, child := echo(t, impatient)
	name, err := first.av.Lookup(first.peer)
	require.NoError(t, err)
	stop(t, child)
	nodes := []*node{first, impatient.node(t), impatient.node(t)}
	for _, n := range nodes {
		require.NoError(t, n.Send(nil, fabric.SendOp{To: n.insert(name)}))
	}
	first.silent(3 * impatience)
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	for _, n := range nodes {
		require.NoError(t, n.next().Err)
	}
}

// The route goes, and not the port: after that, Soft-RoCE's connection manager stays dead.
func TestNoRouteAtFirstContact(t *testing.T) {
	if !inGuest() {
		t.Skip("changes the network, which is safe only under scripts/softroce")
	}
	if !inChild() {
		shell(t, `ip link add flap type dummy; ip link set flap up; ip addr add 198.51.100.1/24 dev flap
			rdma link add rxe2 type rxe netdev flap`)
		defer shell(t, "rdma link delete rxe2; ip link delete flap")
	}
	isolate(t, func() {
		a, b := setup{domain: fabric.DomainConfig{Interface: "rxe2"}}.pair(t)
		shell(t, "ip route replace unreachable 198.51.100.1 table local")
		require.NoError(t, a.Send(nil, fabric.SendOp{To: a.peer}))
		a.silent(2 * time.Second)
		shell(t, "ip route replace local 198.51.100.1 dev flap table local")
		require.NoError(t, a.next().Err)
		require.NoError(t, b.result(b.Recv(nil, fabric.RecvOp{})))
	})
}
