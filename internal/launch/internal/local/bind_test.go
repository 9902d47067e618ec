package local

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestShare(t *testing.T) {
	// Two sockets of two cores, whose second threads are numbered last, as on x86.
	var all []processor
	for n := range 8 {
		all = append(all, processor{socket: n % 2, core: n % 4, number: n})
	}
	for ranks, want := range map[int]string{
		1:  "[01234567]",
		2:  "[0246 1357]",
		3:  "[04 26 1357]",
		4:  "[04 26 15 37]",
		8:  "[0 4 2 6 1 5 3 7]",
		10: "[0 0 4 2 6 1 1 5 3 7]",
	} {
		got := make([]string, ranks)
		for i, set := range share(all, ranks) {
			for n := range 8 {
				if set.IsSet(n) {
					got[i] += fmt.Sprint(n)
				}
			}
		}
		assert.Equal(t, want, fmt.Sprint(got))
	}
}
