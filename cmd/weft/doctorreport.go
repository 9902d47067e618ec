package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
)

// maxListed is the number of pairs up to which a table lists all.
const maxListed = 28

type pairRow struct {
	Type      string  `json:"type"`
	From      int     `json:"from"`
	To        int     `json:"to"`
	FromHost  string  `json:"from_host"`
	ToHost    string  `json:"to_host"`
	Path      string  `json:"path"`
	Reason    string  `json:"reason"`
	Detail    string  `json:"detail"`
	Encrypted bool    `json:"encrypted"`
	Latency   float64 `json:"latency_us"`
	Bandwidth float64 `json:"bandwidth_mb_s"`
	Error     string  `json:"error"`
}

type summaryRow struct {
	Type     string `json:"type"`
	Ranks    int    `json:"ranks"`
	Pairs    int    `json:"pairs"`
	Failed   int    `json:"failed"`
	Problems int    `json:"problems"`
	Warnings int    `json:"warnings"`
}

func (d *diagnosis) summary() summaryRow {
	s := summaryRow{Type: "summary", Ranks: len(d.reports), Pairs: len(d.pairs)}
	for _, p := range d.pairs {
		if p.Failure != "" {
			s.Failed++
		}
	}
	for _, f := range d.findings {
		switch f.Severity {
		case problem:
			s.Problems++
		case warning:
			s.Warnings++
		default:
		}
	}
	return s
}

// verdict follows print, which has given the reasons.
func (d *diagnosis) verdict() error {
	if d.summary().Problems > 0 {
		return statusError{status: 1}
	}
	return nil
}

// byPath groups the pairs that were measured.
func (d *diagnosis) byPath() (groups [][]pairResult) {
	paths := map[string][]pairResult{}
	for _, p := range d.pairs {
		if p.Failure == "" {
			paths[p.Path] = append(paths[p.Path], p)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(paths)) {
		groups = append(groups, paths[path])
	}
	return groups
}

func byLatency(a, b pairResult) int   { return cmp.Compare(a.Latency, b.Latency) }
func byBandwidth(a, b pairResult) int { return cmp.Compare(a.Bandwidth, b.Bandwidth) }

func medians(group []pairResult) (latency, bandwidth float64) {
	middle := len(group) / 2
	return slices.SortedFunc(slices.Values(group), byLatency)[middle].Latency, slices.SortedFunc(slices.Values(group), byBandwidth)[middle].Bandwidth
}

// sortedFindings has the worst first, each with its ranks and hosts once.
func (d *diagnosis) sortedFindings() []finding {
	order := []severity{problem, warning, notice}
	all := slices.SortedStableFunc(slices.Values(d.findings), func(a, b finding) int { return slices.Index(order, a.Severity) - slices.Index(order, b.Severity) })
	for i := range all {
		f := &all[i]
		f.Type, f.Ranks = "finding", slices.Compact(slices.Sorted(slices.Values(f.Ranks)))
		for _, rank := range f.Ranks {
			f.Hosts = append(f.Hosts, d.reports[rank].Host.Name)
		}
		slices.Sort(f.Hosts)
		f.Hosts = slices.Compact(f.Hosts)
	}
	return all
}

func (d *diagnosis) print(asJSON, all bool) (err error) {
	if !asJSON {
		return printf("%s", d.text(all))
	}
	for _, p := range d.pairs {
		err = cmp.Or(err, printJSON(pairRow{
			"pair", p.From, p.To, d.reports[p.From].Host.Name, d.reports[p.To].Host.Name, p.Path, p.Reason, p.Detail, p.Encrypted,
			math.Round(p.Latency*100) / 100, math.Round(p.Bandwidth*100) / 100, p.Failure,
		}))
	}
	for _, f := range d.sortedFindings() {
		err = cmp.Or(err, printJSON(f))
	}
	return cmp.Or(err, printJSON(d.summary()))
}

// listed returns the pairs for the table. Of many, those are the first that failed, and each path's worst.
func (d *diagnosis) listed(all bool) []pairResult {
	if all || len(d.pairs) <= maxListed {
		return d.pairs
	}
	list := slices.DeleteFunc(slices.Clone(d.pairs), func(p pairResult) bool { return p.Failure == "" })
	list = list[:min(len(list), maxListed)]
	for _, group := range d.byPath() {
		list = append(list, slices.MaxFunc(group, byLatency), slices.MinFunc(group, byBandwidth))
	}
	return slices.Compact(list)
}

func (d *diagnosis) text(all bool) string {
	var b strings.Builder
	s, list := d.summary(), d.listed(all)
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i := range cells {
			cells[i] = printable(cells[i])
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	end := func(rank int) string { return fmt.Sprint(rank, " ", d.reports[rank].Host.Name) }
	latency := func(us float64) string { return fmt.Sprintf("%.2f us", us) }
	bandwidth := func(rate float64) string { return fmt.Sprintf("%.1f MB/s", rate) }
	if len(list) > 0 {
		row("FROM", "TO", "PATH", "LATENCY", "BANDWIDTH", "WHY")
	}
	for _, p := range list {
		if p.Encrypted {
			p.Path += "+tls"
		}
		if p.Failure != "" {
			row(end(p.From), end(p.To), cmp.Or(p.Path, "none"), "-", "-", p.Failure)
		} else {
			row(end(p.From), end(p.To), p.Path, latency(p.Latency), bandwidth(p.Bandwidth), p.Reason+" ("+p.Detail+")")
		}
	}
	if len(list) < len(d.pairs) {
		for _, group := range d.byPath() {
			us, rate := medians(group)
			row("median", "of "+strconv.Itoa(len(group)), group[0].Path, latency(us), bandwidth(rate), "the worst are above; --json lists all")
		}
	}
	_ = table.Flush() // it writes to memory

	for _, f := range d.sortedFindings() {
		fmt.Fprintf(&b, "\n%s: %s\n", f.Severity, printable(f.Text))
		if len(f.Ranks) > 1 && !d.withServer {
			fmt.Fprintf(&b, "  ranks: %s\n", rankRanges(f.Ranks))
		}
		fmt.Fprintf(&b, "  remedy: %s\n", f.Remedy)
	}
	tried := strconv.Itoa(s.Pairs)
	if possible := s.Ranks * (s.Ranks - 1) / 2; s.Pairs > 0 && s.Pairs < possible {
		tried += fmt.Sprintf(" of %d (see --all)", possible)
	}
	fmt.Fprintf(&b, "\npairs tried: %s, failed: %d, problems: %d, warnings: %d\n", tried, s.Failed, s.Problems, s.Warnings)
	return strings.TrimPrefix(b.String(), "\n")
}

// rankRanges writes sorted ranks like 0-3,8.
func rankRanges(ranks []int) string {
	var parts []string
	for i := 0; i < len(ranks); i++ {
		first := i
		for i+1 < len(ranks) && ranks[i+1] == ranks[i]+1 {
			i++
		}
		parts = append(parts, strconv.Itoa(ranks[first]))
		if i > first {
			parts[len(parts)-1] += "-" + strconv.Itoa(ranks[i])
		}
	}
	return strings.Join(parts, ",")
}

// printable keeps text from another host on one line, and from commanding the terminal.
func printable(text string) string {
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " ")
}
