//go:build verbs && cgo

package verbs

import (
	"fmt"
	"net/netip"
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
)

func TestBestAdapters(t *testing.T) {
	sys := fstest.MapFS{
		"devices/system/node/node0/distance": {Data: []byte("10 32\n")}, "devices/system/node/node0/cpu0": {}, "devices/system/node/node0/cpulist": {},
		"devices/system/node/node2/distance": {Data: []byte("32 10\n")}, "devices/system/node/node2/cpu1": {},
	}
	var adapters []adapter
	for i, a := range []struct{ rate, node, ip string }{
		{"25", "0", "192.0.2.1"}, {"200", "0", "192.0.2.2"}, {"200", "2", "192.0.2.3"}, {"200", "2", "192.0.2.4"}, {"200", "2", "198.51.100.1"},
	} {
		name := fmt.Sprint("mlx5_", i)
		sys["class/infiniband/"+name+"/ports/1/rate"] = &fstest.MapFile{Data: []byte(a.rate + " Gb/sec (4X HDR)\n")}
		sys["class/infiniband/"+name+"/device/numa_node"] = &fstest.MapFile{Data: []byte(a.node + "\n")}
		adapters = append(adapters, adapter{ibv.Device{Name: name}, []address{{netip.MustParsePrefix(a.ip + "/24"), 1}}})
	}
	for cpus, want := range map[unix.CPUSet][]int{{0b01}: {1}, {0b10}: {2, 3}, {0b11}: {1, 2, 3}} {
		require.Equal(t, want, best(adapters, sys, &cpus))
	}
	require.Equal(t, []int{0, 1, 2, 3}, best(adapters, fstest.MapFS{}, new(unix.CPUSet)))
}

func TestDomainsTakeTurns(t *testing.T) {
	equal := []adapter{{addresses: []address{{netip.MustParsePrefix("192.0.2.1/24"), 1}}}, {addresses: []address{{netip.MustParsePrefix("192.0.2.2/24"), 1}}}}
	equal[0].Name = fmt.Sprint("test", os.Getpid())
	first, second, third := choose(equal), choose(equal), choose(equal)
	second.release()
	fourth := choose(equal)
	require.Equal(t, []int{0, 1, 0, 1}, []int{first.index, second.index, third.index, fourth.index})
	for _, c := range []choice{first, third, fourth} {
		c.release()
	}
}
