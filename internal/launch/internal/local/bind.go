package local

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A processor is one hardware thread.
type processor struct{ socket, core, number int }

// shareProcessors returns a set for each rank, and then the set that we may use.
func shareProcessors(ranks int) ([]unix.CPUSet, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, err
	}
	var all []processor
	for n := 0; len(all) < allowed.Count(); n++ {
		if allowed.IsSet(n) {
			all = append(all, processor{topology(n, "physical_package_id"), topology(n, "thread_siblings_list"), n})
		}
	}
	return append(share(all, ranks), allowed), nil
}

// topology returns the first number in one of a processor's files, or else the processor's own.
func topology(n int, name string) int {
	text, _ := os.ReadFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/topology/%s", n, name))
	first, _, _ := strings.Cut(strings.NewReplacer("-", ",", "\n", ",").Replace(string(text)), ",")
	if number, err := strconv.Atoi(first); err == nil {
		return number
	}
	return n
}

// share cuts the processors into even runs, so that neighbouring ranks are close.
// A core's threads stay together while there is a core for each rank.
func share(all []processor, ranks int) []unix.CPUSet {
	slices.SortFunc(all, func(a, b processor) int { return cmp.Or(a.socket-b.socket, a.core-b.core, a.number-b.number) })
	var units [][]processor
	for i, p := range all {
		if i == 0 || p.socket != all[i-1].socket || p.core != all[i-1].core {
			units = append(units, nil)
		}
		units[len(units)-1] = append(units[len(units)-1], p)
	}
	if len(units) < ranks {
		units = slices.Collect(slices.Chunk(all, 1))
	}
	sets := make([]unix.CPUSet, ranks)
	for i := range sets {
		from := i * len(units) / ranks
		for _, p := range slices.Concat(units[from:max(from+1, (i+1)*len(units)/ranks)]...) {
			sets[i].Set(p.number)
		}
	}
	return sets
}
