package rendezvous

import (
	"container/list"
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A server runs in rank 0's process. A job passes through three stages:
//
//	arriving  until every rank has come; any trouble fails every rank's Join
//	joining   until the first barrier ends; a rank that dies aborts the job
//	running   a rank that dies fails only the later barriers
type server struct {
	size     int
	key      string
	greeting greeting
	warn     func(string)
	keyWait  time.Duration
	listener net.Listener
	running  sync.WaitGroup

	mu       sync.Mutex
	changed  chan struct{}        // closed and replaced, if somebody awaits a change
	callers  list.List            // of *caller, the oldest first
	links    map[*member]struct{} // all that are served, with those that are being turned away
	members  map[int]*member
	came     map[int]bool   // the ranks that proved the key, admitted or not
	wrongKey map[int]string // for a rank that has not come, from where somebody claimed to be it
	keyTimer *time.Timer
	complete bool     // every rank has come
	ending   *message // what every rank is told, once the job has failed or was aborted
	closed   bool
	unsent   int // messages in the members' queues

	barriers  int             // that have ended
	waiting   []*member       // at the barrier
	gone      string          // why no barrier can end
	active    int             // members that have not left
	batches   []pmiwire.Batch // those after published await the end of the barrier
	published int
	values    map[string][]byte
}

// A member is a rank's connection. The server's lock guards its fields.
type member struct {
	*link
	rank      int
	stored    int // bytes
	atBarrier bool
	left      bool      // it has finalized or died, or was turned away
	queue     []message // nobody waits for a slow rank but its own writer
	writing   bool
}

func newServer(cfg Config, listener net.Listener) *server {
	s := &server{
		size: cfg.Size, key: cfg.Key, warn: cfg.Warn, keyWait: cfg.KeyWait, listener: listener,
		greeting: greeting{Magic: magic, Job: jobDigest(cfg.Job)},
		links:    map[*member]struct{}{}, members: map[int]*member{}, came: map[int]bool{},
		wrongKey: map[int]string{}, values: map[string][]byte{},
	}
	rand.Read(s.greeting.Server[:])
	if descriptorLimit() < uint64(s.size+spareDescriptors) {
		s.fail(outOfDescriptors(s.size))
	}
	return s
}

// serve reads a member's requests until it hangs up.
func (s *server) serve(m *member) {
	for ok := true; ok; {
		request, err := m.receive()
		s.mu.Lock()
		if ok = err == nil && s.handle(m, request); !ok {
			delete(s.links, m)
			s.lose(m)
			s.announce()
		}
		s.mu.Unlock()
	}
}

// maxQueue is above what a rank can have queued if it waits for each answer.
const maxQueue = 8

// handle returns false for a request that breaks the protocol.
func (s *server) handle(m *member, request message) bool {
	switch {
	case m.left: // its request crossed our last word
	case s.ending != nil: // which every member was told
	case request.kind == kindGiveUp:
		if !s.complete {
			s.fail(fmt.Sprintf("rank %d stopped waiting: %s", m.rank, s.missing()))
		}
	case !s.complete || len(m.queue) > maxQueue:
		return false
	case request.kind == kindAbort:
		s.abort(m.rank, request.number, fmt.Sprintf("rank %d aborted the job with status %d", m.rank, request.number))
	case m.atBarrier:
		return false
	case request.kind == kindBarrier:
		return s.enterBarrier(m, request.data)
	case request.kind == kindGet:
		if value, found := s.values[string(request.data)]; found {
			s.tell(m, message{kind: kindOK, data: value})
		} else {
			s.tell(m, message{kind: kindAbsent})
		}
	case request.kind == kindFinalize:
		s.tell(m, message{kind: kindOK})
		s.leave(m, "has finalized")
	default:
		return false
	}
	return true
}

func (s *server) enterBarrier(m *member, batch pmiwire.Batch) bool {
	if m.stored += len(batch); m.stored > pmiwire.MaxBatch || batch.AddTo(map[string][]byte{}) != nil {
		return false
	}
	if s.gone != "" {
		s.tell(m, failure(s.gone))
		return true
	}
	if len(batch) > 0 {
		s.batches = append(s.batches, batch)
	}
	m.atBarrier = true
	if s.waiting = append(s.waiting, m); len(s.waiting) == s.size {
		for _, batch := range s.batches[s.published:] {
			_ = batch.AddTo(s.values) // checked above
		}
		s.published = len(s.batches)
		s.barriers++
		s.endBarrier(message{kind: kindOK})
	}
	return true
}

func (s *server) endBarrier(answer message) {
	for _, m := range s.waiting {
		m.atBarrier = false
		s.tell(m, answer)
	}
	s.waiting = nil
}

// lose is for a member whose connection has ended.
func (s *server) lose(m *member) {
	switch {
	case m.left || s.closed:
		return
	case !s.complete:
		s.fail(fmt.Sprintf("rank %d died, or hung up, before all had come", m.rank))
	case s.barriers == 0:
		s.abort(m.rank, 1, fmt.Sprintf("rank %d died, or left without finalizing, while the job was joining", m.rank))
	}
	s.leave(m, "died, or left without finalizing")
}

func (s *server) leave(m *member, how string) {
	m.left = true
	s.active--
	if s.gone == "" {
		s.gone = fmt.Sprintf("rank %d %s, so the barrier cannot end", m.rank, how)
	}
	if s.ending == nil {
		s.endBarrier(failure(s.gone))
	}
	s.announce()
}

func failure(why string) message { return message{kind: kindFailed, data: []byte(why)} }

// fail ends a job whose ranks are still arriving.
func (s *server) fail(why string) { s.end(failure(why)) }

func (s *server) abort(rank, status int, why string) {
	s.end(message{kind: kindAborted, rank: rank, number: status, data: []byte(why)})
}

func (s *server) end(ending message) {
	if s.ending != nil {
		return
	}
	s.ending = &ending
	for _, m := range s.members {
		if !m.left {
			s.tell(m, ending)
		}
	}
	s.announce()
}

// tell queues messages, and starts a writer if the member has none.
func (s *server) tell(m *member, messages ...message) {
	m.queue = append(m.queue, messages...)
	s.unsent += len(messages)
	if m.writing {
		return
	}
	m.writing = true
	s.running.Go(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for len(m.queue) > 0 {
			next := m.queue[0]
			m.queue = m.queue[1:]
			s.mu.Unlock()
			_ = m.send(next) // serve sees the failure
			s.mu.Lock()
			if s.unsent--; s.unsent == 0 {
				s.announce()
			}
		}
		m.writing = false
	})
}

func (s *server) announce() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// await waits for a condition, which it calls with the lock held, and reports whether it came true.
func (s *server) await(ctx context.Context, limit time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	for !done() && !s.closed && ctx.Err() == nil {
		if s.changed == nil {
			s.changed = make(chan struct{})
		}
		changed := s.changed
		s.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	return done()
}

// flush waits until the kernel has all that the ranks were told, so that rank 0 may exit.
func (s *server) flush() {
	s.await(context.Background(), shortWait, func() bool { return s.unsent == 0 })
}

// handOver lets rank 0 finalize without stranding the others. It stays for as long as they
// keep finalizing too. Those that do not are then given all the values.
func (s *server) handOver(ctx context.Context) {
	stay := ctx
	if deadline, ok := ctx.Deadline(); ok { // half of the time is kept for the values
		var cancel context.CancelFunc
		stay, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	s.mu.Lock()
	for active := s.size + 1; 0 < s.active && s.active < active; {
		active = s.active
		s.mu.Unlock()
		s.await(stay, stayTime, func() bool { return s.active < active })
		s.mu.Lock()
	}
	var words []message
	for _, batch := range s.batches[:s.published] {
		words = append(words, message{kind: kindBatch, data: batch})
	}
	words = append(words, message{kind: kindFarewell})
	var told []*member
	for _, m := range s.members {
		if !m.left {
			m.left = true
			s.tell(m, words...)
			told = append(told, m)
		}
	}
	s.active = 0
	s.mu.Unlock()
	// They hang up when they have it all. To close first might discard what they have not read.
	for _, m := range told {
		if !s.await(ctx, handOverTime, func() bool { _, open := s.links[m]; return !open }) {
			return
		}
	}
}

func (s *server) close() {
	s.flush()
	_ = s.listener.Close()
	s.mu.Lock()
	s.closed = true
	s.announce()
	if s.keyTimer != nil {
		s.keyTimer.Stop()
	}
	for s.callers.Len() > 0 {
		s.dropOldestCaller()
	}
	for m := range s.links {
		_ = m.Close()
	}
	s.mu.Unlock()
	s.running.Wait()
}
