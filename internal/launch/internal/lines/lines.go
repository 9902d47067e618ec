// Package lines lets many writers share one stream, line by line.
//
// A whole line is passed on at once. An unfinished one, such as a prompt, is
// shown after a moment, and the other writers' text is then held for a while so
// that it may end in one piece. A line end is added only to keep two writers
// apart, so the bytes of a lone writer pass unchanged.
package lines

import (
	"bytes"
	"io"
	"sync"
	"time"
)

const (
	// maxHeld bounds an unfinished line, and all the text that waits for one to end.
	maxHeld = 16 << 20
	// showAfter is how long an unfinished line stays hidden.
	showAfter = 100 * time.Millisecond
	// patience is how long text waits for another writer's line to end.
	patience = 2 * time.Second
)

// A Stream is an output that writers share.
type Stream struct {
	failed func(error)

	mu       sync.Mutex
	to       io.Writer
	epoch    time.Time // of a clock that stands still while the reader keeps us waiting
	open     *Writer   // the one whose line is shown in part, if any
	waiting  []*Writer // for that line to end
	since    time.Duration
	backlog  int // bytes that those have written since
	labelled []byte
}

// New returns a Stream on to. After the first error, which goes to failed, it discards.
func New(to io.Writer, failed func(error)) *Stream {
	return &Stream{to: to, failed: failed, epoch: time.Now()}
}

// A Writer is one source of text. Its calls block only while the stream's reader is slow.
type Writer struct {
	stream *Stream
	label  string

	// The stream's lock guards the rest.
	held   []byte
	whole  int           // the length of the whole lines in held
	since  time.Duration // when the rest of held began
	timer  *time.Timer   // nil unless it is running
	waits  bool
	yields bool // nobody waits for its current line to end
	closed bool
}

// Writer adds a writer, whose lines begin with label.
func (s *Stream) Writer(label string) *Writer { return &Writer{stream: s, label: label} }

// Answered says that a line was typed, which on a terminal has ended the one that was shown.
func (s *Stream) Answered() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open != nil {
		s.open.yields = true
		s.resume()
	}
}

// Write never fails.
func (w *Writer) Write(text []byte) (int, error) {
	s := w.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	end := bytes.LastIndexByte(text, '\n') + 1
	if end > 0 || len(w.held) == w.whole {
		w.since = s.now()
	}
	if end > 0 {
		w.whole = len(w.held) + end
	}
	w.held = append(w.held, text...)
	if w.waits {
		s.backlog += len(text)
	}
	w.flush()
	s.resume()
	return len(text), nil
}

// Close ends the writer. What it still holds follows when the line that is shown has ended.
func (w *Writer) Close() error {
	w.stream.mu.Lock()
	defer w.stream.mu.Unlock()
	w.closed = true
	w.flush()
	w.stream.resume()
	return nil
}

func (s *Stream) now() time.Duration { return time.Since(s.epoch) }

// reserved reports whether others must wait for the line that is shown. One that
// has outlasted their patience, as a progress bar does, holds them up no more.
func (s *Stream) reserved() bool {
	if s.open != nil && len(s.waiting) > 0 && (s.now()-s.since >= patience || s.backlog > maxHeld) {
		s.open.yields = true
	}
	return s.open != nil && !s.open.yields && !s.open.closed
}

// resume lets those that wait go on, if they may.
func (s *Stream) resume() {
	for len(s.waiting) > 0 && !s.reserved() {
		w := s.waiting[0]
		s.waiting, s.since, s.backlog, w.waits = s.waiting[1:], s.now(), 0, false
		w.flush()
	}
}

// flush passes on as much as is due.
func (w *Writer) flush() {
	s, n := w.stream, w.whole
	// After a whole line, those that wait come before the start of the next.
	if w.closed || n == 0 && (s.open == w || len(w.held) > maxHeld || s.now()-w.since >= showAfter) {
		n = len(w.held)
	}
	switch {
	case n == 0 || w.waits:
	case s.open != w && s.reserved():
		if len(s.waiting) == 0 {
			s.since, s.backlog = s.now(), 0
		}
		s.waiting, w.waits = append(s.waiting, w), true
	default:
		w.emit(w.held[:n])
		w.held, w.whole = w.held[:copy(w.held, w.held[n:])], 0
	}
	if len(w.held) > 0 && w.timer == nil {
		w.timer = time.AfterFunc(showAfter, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			w.timer = nil
			s.resume()
			w.flush()
		})
	}
}

func (w *Writer) emit(text []byte) {
	s := w.stream
	if s.open != nil && s.open != w {
		s.put([]byte{'\n'})
		s.open = nil
	}
	if w.label != "" {
		s.labelled = s.labelled[:0]
		for line := range bytes.Lines(text) {
			if s.open == nil || len(s.labelled) > 0 {
				s.labelled = append(s.labelled, w.label...)
			}
			s.labelled = append(s.labelled, line...)
		}
		text = s.labelled
	}
	s.put(text)
	s.open = w
	if text[len(text)-1] == '\n' {
		s.open, w.yields = nil, false
	}
}

func (s *Stream) put(text []byte) {
	start := time.Now()
	if _, err := s.to.Write(text); err != nil {
		s.to = io.Discard
		s.failed(err)
	}
	s.epoch = s.epoch.Add(time.Since(start))
}
