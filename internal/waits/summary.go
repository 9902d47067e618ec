package waits

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"
)

// A report is forgotten when another comes this much later. Its rank may have gone on since.
const freshFor = 3 * time.Second

// maxShown bounds the ranks that a summary describes one by one.
const maxShown = 8

// A Collector keeps each rank's latest report. It is for one goroutine at a time.
type Collector struct {
	size    int
	reports map[int]*Report
	times   map[int]time.Time
	latest  time.Time
}

// New returns the collector for a job of so many ranks.
func New(size int) *Collector {
	return &Collector{size: size, reports: map[int]*Report{}, times: map[int]time.Time{}}
}

// Add takes a value that some rank has put, and reports whether it was a report.
func (c *Collector) Add(key string, value []byte) bool {
	r := new(Report)
	if !strings.HasPrefix(key, KeyPrefix) || json.Unmarshal(value, r) != nil || !c.isRank(r.Rank) {
		return false
	}
	c.latest = time.Now()
	c.reports[r.Rank], c.times[r.Rank] = r, c.latest
	return true
}

func (c *Collector) isRank(rank int) bool { return rank >= 0 && rank < c.size }

// Summary says who waits for whom, in one or more lines with no line end after the last.
func (c *Collector) Summary() string {
	maps.DeleteFunc(c.reports, func(rank int, _ *Report) bool { return c.latest.Sub(c.times[rank]) > freshFor })
	var blocked []int
	for _, rank := range slices.Sorted(maps.Keys(c.reports)) {
		if c.blocked(rank) {
			blocked = append(blocked, rank)
		}
	}
	if len(blocked) == 0 {
		return "no rank that reported is waiting in comm"
	}
	lines := c.culprits(blocked, false)
	if lines == nil {
		lines = c.deadlock(blocked, false)
	}
	if lines == nil {
		lines = c.culprits(blocked, true)
	}
	if lines == nil {
		lines = c.deadlock(blocked, true)
	}
	if lines == nil {
		lines = []string{Ranks(blocked) + " " + verb(blocked) + " in comm, and no report says for whom"}
	}
	for i, line := range lines { // the text is the ranks' own
		lines[i] = strings.Map(func(r rune) rune {
			if unicode.IsControl(r) {
				return ' '
			}
			return r
		}, line)
	}
	return strings.Join(lines, "\n")
}

func verb(ranks []int) string {
	if len(ranks) == 1 {
		return "waits"
	}
	return "wait"
}

func (c *Collector) blocked(rank int) bool {
	return c.reports[rank] != nil && len(c.reports[rank].Calls) > 0
}

// An edge is one rank's wait for another.
type edge struct {
	to   int
	what string
}

// edges returns the waits of a rank that is blocked. A guess never points at a rank that has
// come to the same collective.
func (c *Collector) edges(rank int, guesses bool) (edges []edge) {
	if !c.blocked(rank) {
		return nil
	}
	for _, w := range c.reports[rank].Waits {
		for _, to := range w.Ranks {
			if c.isRank(to) && (!w.Guess || guesses && !c.isIn(to, w.Collective)) {
				edges = append(edges, edge{to, w.What})
			}
		}
	}
	return edges
}

func (c *Collector) isIn(rank int, collective string) bool {
	return collective != "" && c.reports[rank] != nil &&
		slices.ContainsFunc(c.reports[rank].Waits, func(w Wait) bool { return w.Collective == collective })
}

// culprits describes the ranks that are awaited and do not wait themselves.
func (c *Collector) culprits(blocked []int, guesses bool) (lines []string) {
	waiters := map[int][]int{}
	for _, rank := range blocked {
		for _, e := range c.edges(rank, guesses) {
			waiters[e.to] = append(waiters[e.to], rank)
		}
	}
	culprits := slices.DeleteFunc(slices.Sorted(maps.Keys(waiters)), c.blocked)
	for _, culprit := range culprits[:min(len(culprits), maxShown)] {
		behind, seen := []int{culprit}, map[int]bool{culprit: true}
		for i := 0; i < len(behind); i++ {
			for _, rank := range waiters[behind[i]] {
				if !seen[rank] {
					behind, seen[rank] = append(behind, rank), true
				}
			}
		}
		behind = behind[1:]
		slices.Sort(behind)
		state := "gave no report: it may be stopped, have left, or make no progress"
		if r := c.reports[culprit]; r != nil {
			state = r.elsewhere()
		}
		lines = append(lines, fmt.Sprintf("%s %s for rank %d, which %s", Ranks(behind), verb(behind), culprit, state))
	}
	if len(culprits) > maxShown {
		lines = append(lines, "also awaited: "+Ranks(culprits[maxShown:]))
	}
	return lines
}

// deadlock describes ranks that wait for each other in a circle.
func (c *Collector) deadlock(blocked []int, guesses bool) []string {
	var path []edge // each leads to the next rank on the way
	place, visited := map[int]int{}, map[int]bool{}
	var search func(rank int) []edge
	search = func(rank int) []edge {
		if at, onPath := place[rank]; onPath {
			return path[at:]
		} else if visited[rank] {
			return nil
		}
		place[rank], visited[rank] = len(path), true
		for _, e := range c.edges(rank, guesses) {
			path = append(path, e)
			if circle := search(e.to); circle != nil {
				return circle
			}
			path = path[:len(path)-1]
		}
		delete(place, rank)
		return nil
	}
	for _, rank := range blocked {
		if circle := search(rank); circle != nil {
			return c.describe(circle)
		}
	}
	return nil
}

func (c *Collector) describe(circle []edge) []string {
	var ranks []int
	lines := []string{""}
	for i, e := range circle {
		rank := circle[(i+len(circle)-1)%len(circle)].to
		ranks = append(ranks, rank)
		if i < maxShown {
			lines = append(lines, fmt.Sprintf("rank %d waits for rank %d, in %s: %s", rank, e.to, c.reports[rank].Calls[0], e.what))
		}
	}
	slices.Sort(ranks)
	lines[0] = Ranks(ranks) + " wait for each other"
	if len(ranks) == 1 {
		lines[0] = Ranks(ranks) + " waits for itself"
	}
	if slices.ContainsFunc(ranks, func(rank int) bool { return c.reports[rank].Moving }) {
		lines[0] += " at this moment, but messages still move"
	} else {
		lines[0] = "deadlock: " + lines[0]
	}
	return lines
}
