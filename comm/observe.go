package comm

import (
	"sync"
	"time"

	"github.com/weft-fabric/weft/comm/internal/profile"
	"github.com/weft-fabric/weft/fabric"
)

// An observer sees the start and the end of each public call. Most jobs have none, and a
// call then pays two tests for nil.
type observer struct {
	file string // for the profile

	mu       *sync.Mutex
	profile  *profile.Recorder // or nil
	unwarned map[*visit]bool   // the calls in progress that no report has told of
	// A program that only polls is waiting too. These are the first and last poll that found
	// nothing, since any that did, or any call.
	firstPoll, lastPoll time.Time
	pollsWarned         bool
}

// A visit is a call in progress.
type visit struct {
	observer *observer
	name     string
	start    time.Time
}

func (j *job) newObserver(cfg *Config) (*observer, error) {
	if cfg.Profile == "" && cfg.ReportAfter == 0 && j.runner.local == nil {
		return nil, nil
	}
	o := &observer{file: cfg.Profile, mu: new(sync.Mutex), unwarned: map[*visit]bool{}}
	if j.runner.local != nil {
		o.mu = &j.runner.local.calls
	}
	if cfg.Profile == "" {
		return o, nil
	}
	o.profile = profile.NewRecorder(j.rank)
	if j.rank == 0 {
		return o, checkProfileFile(cfg.Profile)
	}
	return o, nil
}

// begin returns nil if nothing observes.
func (c *Comm) begin(name string) *visit {
	if c.job.observer == nil {
		return nil
	}
	return c.job.observer.begin(name)
}

func (o *observer) begin(name string) *visit {
	v := &visit{o, name, time.Now()}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unwarned[v], o.firstPoll = true, time.Time{}
	return v
}

// end takes the bytes that the call moved for this rank.
func (v *visit) end(bytes int) {
	if v != nil {
		v.observer.end(v, bytes)
	}
}

func (o *observer) end(v *visit, bytes int) {
	took := time.Since(v.start)
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.unwarned, v)
	if o.profile != nil {
		o.profile.Add(v.name, v.start, took, bytes)
	}
}

// startObserved is startMessage. The bytes of a receive are counted when it is waited for.
func (c *Comm) startObserved(buf []byte, m message, strides []Stride) (r Request, err error) {
	name, bytes := "StartRecv", 0
	if m.op == fabric.OpSend {
		name, bytes = "StartSend", len(buf)
		if count, _ := countPicked(strides, m.elem.Count(len(buf))); len(strides) > 0 {
			bytes = count * m.elem.Size()
		}
	}
	v := c.begin(name)
	if r, err = c.startMessage(buf, m, strides); err != nil || m.rank == NoRank {
		bytes = 0
	} else if m.op == fabric.OpRecv {
		r.t.observed = true
	}
	v.end(bytes)
	return r, err
}

func (o *observer) received(bytes int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.profile != nil {
		o.profile.AddBytes("StartRecv", bytes)
	}
}

// polled follows a call that looks for something, and does not wait.
func (o *observer) polled(found bool) {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.lastPoll = time.Now()
	if found {
		o.firstPoll = time.Time{}
	} else if o.firstPoll.IsZero() {
		o.firstPoll, o.pollsWarned = o.lastPoll, false
	}
}

// overdue reports whether a wait has become longer than limit since it was last asked.
func (o *observer) overdue(limit time.Duration) (found bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for v := range o.unwarned {
		if time.Since(v.start) >= limit {
			found = true
			delete(o.unwarned, v)
		}
	}
	if !o.firstPoll.IsZero() && !o.pollsWarned && o.lastPoll.Sub(o.firstPoll) >= limit {
		found, o.pollsWarned = true, true
	}
	return found
}
