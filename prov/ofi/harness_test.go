//go:build ofi && cgo

package ofi

import (
	"testing"
	"unsafe" // for a system call that package unix lacks

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// These tests run over libfabric's tcp. scripts/test-ofi runs the conformance suite, over others too.

const mib = 1 << 20

var overTCP = Config{Provider: "tcp"}

// pair returns a node, and one that answers its pings.
func pair(t *testing.T, cfg Config) (a, b *testenv.Node, toB fabric.Peer) {
	a, b = testenv.Open(t, New(cfg), testenv.NodeConfig{}), testenv.Open(t, New(cfg), testenv.NodeConfig{})
	b.ServeEcho()
	return a, b, a.Insert(b.Name())
}

// manualPair returns two linked nodes that make progress only while one of them waits. After
// a node's Others is cleared, the other is as good as stopped while that one waits.
func manualPair(t *testing.T) (a, b *testenv.Node, toB, toA fabric.Peer) {
	cfg := testenv.NodeConfig{CQ: fabric.CQConfig{ManualProgress: true}}
	a, b = testenv.Open(t, New(overTCP), cfg), testenv.Open(t, New(overTCP), cfg)
	a.Others, b.Others = []*testenv.Node{b}, []*testenv.Node{a}
	toB, toA = a.Insert(b.Name()), b.Insert(a.Name())
	a.Finish(a.StartSend(toB, 0, nil))
	b.Finish(b.StartRecv(toA, 0, nil))
	return a, b, toB, toA
}

// handlers returns the kernel's record of each signal's handler.
func handlers(t *testing.T) (all [32]uint64) {
	for s := 1; s < len(all); s++ {
		var action [4]uint64
		_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s), 0, uintptr(unsafe.Pointer(&action)), 8, 0, 0)
		require.Zero(t, errno)
		all[s] = action[0]
	}
	return all
}
