// Package profile records a rank's calls, and shows those of all ranks as a table and as a timeline.
package profile

import (
	"bytes"
	"encoding/gob"
	"errors"
	"slices"
	"time"
)

const (
	// MaxEvents is the number of a rank's calls that the timeline shows. The totals count all.
	MaxEvents = 1 << 17
	// MaxSize bounds the encoding of a Rank.
	MaxSize = 64 * MaxEvents
)

// A Rank is the profile of one.
type Rank struct {
	Rank   int
	Start  int64 // by its host's clock, in nanoseconds
	Took   time.Duration
	Totals []Total
	Events []Event // in the order of their ends
}

// A Total adds up the calls of one function.
type Total struct {
	Name         string
	Calls, Bytes int64
	Took         time.Duration
}

// An Event is one call.
type Event struct {
	Total       int           // its index
	Start, Took time.Duration // Start is from the Rank's
	Bytes       int
}

// A Recorder is for one goroutine at a time.
type Recorder struct {
	rank  Rank
	start time.Time
	index map[string]int
}

// NewRecorder starts the profile of a rank.
func NewRecorder(rank int) *Recorder {
	now := time.Now()
	return &Recorder{Rank{Rank: rank, Start: now.UnixNano()}, now, map[string]int{}}
}

// Add records a call.
func (r *Recorder) Add(name string, start time.Time, took time.Duration, bytes int) {
	r.AddBytes(name, bytes)
	i := r.index[name]
	r.rank.Totals[i].Calls++
	r.rank.Totals[i].Took += took
	if len(r.rank.Events) < MaxEvents {
		r.rank.Events = append(r.rank.Events, Event{i, start.Sub(r.start), took, bytes})
	}
}

// AddBytes adds to the total of a function.
func (r *Recorder) AddBytes(name string, bytes int) {
	i, known := r.index[name]
	if !known {
		i = len(r.rank.Totals)
		r.index[name], r.rank.Totals = i, append(r.rank.Totals, Total{Name: name})
	}
	r.rank.Totals[i].Bytes += int64(bytes)
}

// Finish returns the profile so far.
func (r *Recorder) Finish() Rank {
	rank := r.rank
	rank.Took, rank.Totals = time.Since(r.start), slices.Clone(rank.Totals)
	return rank
}

// Encode returns the bytes for Decode.
func (r Rank) Encode() []byte {
	var b bytes.Buffer
	_ = gob.NewEncoder(&b).Encode(r) // it has only types that gob takes
	return b.Bytes()
}

// Decode undoes Encode.
func Decode(b []byte) (r Rank, err error) {
	if err := gob.NewDecoder(bytes.NewReader(b)).Decode(&r); err != nil {
		return Rank{}, err
	}
	if slices.ContainsFunc(r.Events, func(e Event) bool { return e.Total < 0 || e.Total >= len(r.Totals) }) {
		return Rank{}, errors.New("it has a call of no function")
	}
	return r, nil
}
