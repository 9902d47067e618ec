package engine

import (
	"container/heap"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A triggered operation rests in opArmed, while its trigger passes through two places:
//
//	its counter's heap --> its endpoint's due list --> the operation starts, or fails
//
// Counting only moves a trigger, and a job of the loop works through the list. So a chain of
// any length takes no stack, and a domain's counter needs no loop's lock. triggered.go has the posts.

// A trigger lasts as long as its operation.
type trigger struct {
	op      *operation
	owner   *triggers
	counter counter
	hasRoom bool // it counts against its channel's TriggerQueue

	// These are guarded like the counter.
	threshold, order uint64
	index            int // in the heap, or -1

	// These are guarded by owner.mu.
	inDue container.Node[trigger]
	due   bool
	err   error // why the operation is not to start

	atomic wire.AtomicBody // in the caller's buffers
	amount uint64          // of an AddAfter
}

// A triggerHeap has a counter's triggers, by threshold and then by age. It implements [heap.Interface].
type triggerHeap []*trigger

func (h triggerHeap) Len() int { return len(h) }

func (h triggerHeap) Less(i, j int) bool {
	a, b := h[i], h[j]
	return a.threshold < b.threshold || a.threshold == b.threshold && a.order < b.order
}

func (h triggerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *triggerHeap) Push(x any) { // any: as in heap
	t := x.(*trigger)
	t.index, *h = len(*h), append(*h, t)
}

func (h *triggerHeap) Pop() any { // any: as in heap
	last := len(*h) - 1
	t := (*h)[last]
	t.index, (*h)[last], *h = -1, nil, (*h)[:last]
	if last == 0 && cap(*h) > container.Kept {
		*h = nil
	}
	return t
}

func (t *tally) push(tr *trigger) {
	t.armed++
	tr.order = t.armed
	heap.Push(&t.triggers, tr)
}

func (t *tally) pull(tr *trigger) {
	if tr.index >= 0 {
		heap.Remove(&t.triggers, tr.index)
	}
}

// setOff hands the triggers whose wait is over to their endpoints. Locked says that the
// caller holds the lock of their loop.
func (t *tally) setOff(locked bool) {
	for len(t.triggers) > 0 && (t.closed || t.reached(t.triggers[0].threshold)) {
		tr := heap.Pop(&t.triggers).(*trigger)
		var err error
		switch {
		case t.successes >= tr.threshold:
		case t.reached(tr.threshold):
			err = notStarted(t.latest)
		default:
			err = errCounterClosed
		}
		tr.owner.put(tr, err, locked)
	}
}

var errCounterClosed = &notStartedError{failure("counter", fabric.ErrClosed)}

// A notStartedError holds the failure at the head of a chain of triggers.
type notStartedError struct{ cause error }

func (e *notStartedError) Error() string {
	return fabric.ErrNotStarted.Error() + ": " + e.cause.Error()
}
func (e *notStartedError) Unwrap() []error { return []error{fabric.ErrNotStarted, e.cause} }

// notStarted wraps a cause once, so that errors do not grow along a chain.
func notStarted(cause error) error {
	var e *notStartedError
	if errors.As(cause, &e) {
		return e
	}
	return &notStartedError{cause}
}

// triggers are those of one endpoint. Once a domain's counter has any of them, this is also
// a [progress.Source], through which other loops and goroutines reach the endpoint's own.
type triggers struct {
	ep        *endpoint
	spare     container.Pool[trigger]
	unlinked  container.List[operation] // armed additions and datagrams; the others are in their links
	job       func()                    // startDue
	scheduled bool                      // it is among the loop's jobs, or running
	polled    bool                      // it is among the loop's sources

	rung   atomic.Bool // due has grown, without the loop's lock
	mu     sync.Mutex
	due    container.List[trigger]
	asleep bool // the loop may be
}

func (s *triggers) put(t *trigger, err error, locked bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t.due, t.err = true, err
	s.due.Push(&t.inDue)
	if locked {
		s.schedule()
		return
	}
	s.rung.Store(true)
	if s.asleep {
		s.asleep = false
		s.ep.loop.Poller().Raise()
	}
}

func (s *triggers) schedule() {
	if !s.scheduled {
		s.scheduled = true
		s.ep.loop.Later(s.job)
	}
}

// bePolled has the loop look for triggers that were set off without its lock.
func (s *triggers) bePolled() {
	if !s.polled {
		s.polled, s.asleep = true, true
		s.ep.loop.Add(s)
	}
}

// Poll implements [progress.Source].
func (s *triggers) Poll(bool) bool {
	if !s.rung.Load() {
		return false
	}
	s.schedule()
	return true
}

// Arm implements [progress.Source].
func (s *triggers) Arm() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.asleep = true
	return s.due.Empty()
}

func (s *triggers) startDue() {
	for t := s.takeDue(); t != nil; t = s.takeDue() {
		t.start()
	}
	s.scheduled = false
}

func (s *triggers) takeDue() *trigger {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.due.First()
	if t == nil {
		s.rung.Store(false)
		return nil
	}
	t.due = false
	s.due.Remove(&t.inDue)
	return t
}

// disarm takes a trigger from wherever it waits.
func (t *trigger) disarm() {
	t.counter.disarm(t) // first, since until then the counter may make it due
	s := t.owner
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.due {
		t.due = false
		s.due.Remove(&t.inDue)
	}
}

// free follows the end of the trigger's operation.
func (t *trigger) free() {
	s := t.owner
	if t.hasRoom {
		t.op.ch.triggered--
	}
	*t = trigger{}
	s.spare.Put(t)
}

// catchUp starts what is due, for a call that must count that as posted.
func (s *triggers) catchUp() {
	if s.Poll(true) {
		s.ep.loop.Settle()
	}
}

// close leaves the armed operations to the caller.
func (s *triggers) close() {
	s.catchUp()
	s.ep.loop.Remove(s)
}
