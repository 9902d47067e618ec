// Package waits has what a rank says when its job seems to hang, and works out from
// several such reports which rank the others wait for.
package waits

import (
	"fmt"
	"strconv"
	"strings"
)

// KeyPrefix starts the keys under which ranks give their reports to the launcher, as JSON.
const KeyPrefix = "weft-waits-"

// Key returns the key of a rank's report with this number.
func Key(rank, seq int) string { return fmt.Sprintf("%s%d-%d", KeyPrefix, rank, seq) }

// A Report is the state of one rank. All ranks in it are those of the world.
type Report struct {
	Rank int
	// Calls are the blocking calls in progress, each with its place in the source.
	Calls []string
	// Place is where the program is, if it is in no such call.
	Place     string
	Moving    bool // it has just exchanged messages, so its waits may be short
	Waits     []Wait
	Unmatched []string // messages that no receive has taken
	Notes     []string // what is left out, and why
}

// A Wait is a send, a receive or a collective that has not ended.
type Wait struct {
	What  string
	Ranks []int // that it waits for
	// Guess says that Ranks are only those that it may wait for.
	Guess bool
	// Collective is equal on the ranks that are in the same one.
	Collective string
}

// String returns the lines that the rank prints. Each names the rank, since those of others may come between.
func (r *Report) String() string {
	var b strings.Builder
	line := func(parts ...string) { fmt.Fprintf(&b, "weft: rank %d %s\n", r.Rank, strings.Join(parts, "")) }
	for _, call := range r.Calls {
		line("is in ", call)
	}
	if len(r.Calls) == 0 {
		line(r.elsewhere())
	}
	if r.Moving {
		line("is still exchanging messages")
	}
	for _, w := range r.Waits {
		line("awaits ", w.What)
	}
	for _, m := range r.Unmatched {
		line("has not received ", m)
	}
	for _, note := range r.Notes {
		line(note)
	}
	return b.String()
}

func (r *Report) elsewhere() string {
	if r.Place == "" {
		return "is in no call of comm"
	}
	return "is in no call of comm, but at " + r.Place
}

// Ranks names a rising list, such as "ranks 0-3, 7".
func Ranks(ranks []int) string {
	const maxRuns = 16
	var runs []string
	for i := 0; i < len(ranks); {
		if len(runs) == maxRuns {
			runs = append(runs, fmt.Sprintf("and %d more", len(ranks)-i))
			break
		}
		last := i
		for last+1 < len(ranks) && ranks[last+1] == ranks[last]+1 {
			last++
		}
		if last < i+2 {
			runs, i = append(runs, strconv.Itoa(ranks[i])), i+1
		} else {
			runs, i = append(runs, fmt.Sprintf("%d-%d", ranks[i], ranks[last])), last+1
		}
	}
	if len(ranks) == 1 {
		return "rank " + runs[0]
	}
	return "ranks " + strings.Join(runs, ", ")
}
