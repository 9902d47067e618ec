package profile

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"
)

// WriteTotals writes a table with a row for each function and rank, the function that took longest first.
func WriteTotals(w io.Writer, ranks []Rank) error {
	type row struct {
		Total
		of *Rank
	}
	var rows []row
	var text bytes.Buffer
	took := map[string]time.Duration{}
	fmt.Fprintln(&text, "weft: the profile:")
	for i, r := range ranks {
		calls := int64(0)
		for _, t := range r.Totals {
			rows = append(rows, row{t, &ranks[i]})
			took[t.Name] += t.Took
			calls += t.Calls
		}
		if calls > int64(len(r.Events)) {
			fmt.Fprintf(&text, "the timeline has only the first %d of the %d calls of rank %d\n", len(r.Events), calls, r.Rank)
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int {
		return cmp.Or(cmp.Compare(took[b.Name], took[a.Name]), cmp.Compare(a.Name, b.Name))
	})
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "operation\trank\tcalls\tbytes\tseconds\tof its time\t")
	for _, r := range rows {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%.6f\t%.1f%%\t\n", r.Name, r.of.Rank, r.Calls, r.Bytes, r.Took.Seconds(), 100*float64(r.Took)/float64(max(r.of.Took, 1)))
	}
	_ = table.Flush() // a Buffer does not fail
	_, err := text.WriteTo(w)
	return err
}

// A traceEvent is an entry of the Trace Event Format, which Perfetto opens. Times are in microseconds.
type traceEvent struct {
	Name    string    `json:"name"`
	Phase   string    `json:"ph"`
	Process int       `json:"pid"`
	Thread  int       `json:"tid"`
	Start   float64   `json:"ts"`
	Took    float64   `json:"dur"`
	Args    traceArgs `json:"args"`
}

type traceArgs struct {
	Name  string `json:"name,omitempty"`
	Bytes int    `json:"bytes,omitempty"`
}

// WriteTimeline shows each rank as a process. Calls that overlap go to different threads of it.
func WriteTimeline(w io.Writer, ranks []Rank) error {
	out := bufio.NewWriter(w) // which keeps its first error for Flush
	separator := "{\"traceEvents\":[\n"
	put := func(e traceEvent) {
		line, _ := json.Marshal(e) // its numbers are finite
		fmt.Fprintf(out, "%s%s", separator, line)
		separator = ",\n"
	}
	origin := slices.MinFunc(ranks, func(a, b Rank) int { return cmp.Compare(a.Start, b.Start) }).Start
	micros := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	for _, r := range ranks {
		process := r.Rank + 1 // viewers take 0 for the kernel
		put(traceEvent{Name: "process_name", Phase: "M", Process: process, Args: traceArgs{Name: fmt.Sprint("rank ", r.Rank)}})
		var busyUntil []time.Duration // by thread
		for _, e := range slices.SortedStableFunc(slices.Values(r.Events), func(a, b Event) int { return cmp.Compare(a.Start, b.Start) }) {
			thread := slices.IndexFunc(busyUntil, func(end time.Duration) bool { return end <= e.Start })
			if thread < 0 {
				thread, busyUntil = len(busyUntil), append(busyUntil, 0)
			}
			busyUntil[thread] = e.Start + e.Took
			put(traceEvent{
				Name: r.Totals[e.Total].Name, Phase: "X", Process: process, Thread: process + thread*(ranks[len(ranks)-1].Rank+1),
				Start: micros(time.Duration(r.Start-origin) + e.Start), Took: micros(e.Took), Args: traceArgs{Bytes: e.Bytes},
			})
		}
	}
	fmt.Fprint(out, "\n]}\n")
	return out.Flush()
}
