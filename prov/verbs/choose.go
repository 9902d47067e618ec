//go:build verbs && cgo

package verbs

import (
	"cmp"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A choice is the adapter that a domain uses, unless an endpoint listens on another.
type choice struct {
	index   int
	release func()
}

func choose(adapters []adapter) choice {
	var cpus unix.CPUSet
	_ = unix.SchedGetaffinity(0, &cpus) // With none, all adapters are equally near.
	equal := best(adapters, os.DirFS("/sys"), &cpus)
	if len(equal) == 1 {
		return choice{equal[0], func() {}}
	}
	turn, release := takeTurn(adapters[equal[0]].Name)
	return choice{equal[turn%len(equal)], release}
}

// best returns the indexes of the fastest adapters and, of those, the nearest to the CPUs.
// All are on the subnet of the first by name, or ranks that chose differently might have
// no way to each other.
func best(adapters []adapter, sys fs.FS, cpus *unix.CPUSet) (equal []int) {
	for i := range adapters {
		equal = append(equal, i)
	}
	keepLeast := func(cost func(*adapter) float64) {
		by := func(i, j int) int { return cmp.Compare(cost(&adapters[i]), cost(&adapters[j])) }
		least := slices.MinFunc(equal, by)
		equal = slices.DeleteFunc(equal, func(i int) bool { return by(i, least) > 0 })
	}
	keepLeast(func(a *adapter) float64 { return -a.speed(sys) })
	subnet := adapters[equal[0]].addresses[0].Prefix
	equal = slices.DeleteFunc(equal, func(i int) bool { return !subnet.Contains(adapters[i].addresses[0].Addr()) })
	keepLeast(func(a *adapter) float64 { return a.distance(sys, cpus) })
	return equal
}

// numbers returns those that a file of sysfs starts with.
func numbers(sys fs.FS, path string) (all []float64) {
	text, _ := fs.ReadFile(sys, path) // What is missing tells no adapter from another.
	for field := range strings.FieldsSeq(string(text)) {
		n, err := strconv.ParseFloat(field, 64)
		if err != nil {
			break
		}
		all = append(all, n)
	}
	return all
}

// speed is that of the fastest port in use, in Gb/s.
func (a *adapter) speed(sys fs.FS) (most float64) {
	for _, ad := range a.addresses {
		if rate := numbers(sys, fmt.Sprintf("class/infiniband/%s/ports/%d/rate", a.Name, ad.port)); len(rate) > 0 {
			most = max(most, rate[0])
		}
	}
	return most
}

// distance is from the adapter's NUMA node to the nearest that has one of the CPUs.
func (a *adapter) distance(sys fs.FS, cpus *unix.CPUSet) float64 {
	least := math.Inf(1)
	own := numbers(sys, "class/infiniband/"+a.Name+"/device/numa_node")
	if len(own) == 0 {
		return least
	}
	const folder = "devices/system/node/node"
	distances := numbers(sys, fmt.Sprintf("%s%v/distance", folder, own[0]))
	nodes := numbered(sys, folder)
	for i, node := range nodes[:min(len(nodes), len(distances))] {
		if slices.ContainsFunc(numbered(sys, fmt.Sprintf("%s%d/cpu", folder, node)), cpus.IsSet) {
			least = min(least, distances[i])
		}
	}
	return least
}

// numbered returns the numbers that follow prefix in the names of files, in order.
func numbered(sys fs.FS, prefix string) (all []int) {
	paths, _ := fs.Glob(sys, prefix+"[0-9]*")
	for _, path := range paths {
		if n, err := strconv.Atoi(path[len(prefix):]); err == nil {
			all = append(all, n)
		}
	}
	slices.Sort(all)
	return all
}

// takeTurn returns the lowest number that no other domain on this host has for the group.
// It holds the number as the name of a socket, which never listens, and which the kernel
// frees if the process dies.
func takeTurn(group string) (turn int, release func()) {
	const maxTurns = 4096
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.Getpid(), func() {}
	}
	for turn < maxTurns && unix.Bind(fd, &unix.SockaddrUnix{Name: fmt.Sprintf("@weft-verbs-%s-%d", group, turn)}) != nil {
		turn++
	}
	return turn, func() { _ = unix.Close(fd) }
}
