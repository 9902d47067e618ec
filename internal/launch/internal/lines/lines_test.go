package lines

import (
	"errors"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

type screen struct {
	sync.Mutex
	text strings.Builder
}

func (s *screen) Write(p []byte) (int, error) {
	s.Lock()
	defer s.Unlock()
	return s.text.Write(p)
}

func (s *screen) shows(t *testing.T, want string) {
	t.Helper()
	synctest.Wait()
	s.Lock()
	defer s.Unlock()
	assert.Equal(t, want, s.text.String())
}

func put(w *Writer, text string) { _, _ = io.WriteString(w, text) }

// withPrompt runs a test from the moment at which a's unfinished line is shown.
func withPrompt(t *testing.T, test func(t *testing.T, s *screen, a, b *Writer)) {
	synctest.Test(t, func(t *testing.T) {
		s := new(screen)
		stream := New(s, nil)
		a, b := stream.Writer("a:"), stream.Writer("b:")
		put(a, "1\n?")
		s.shows(t, "a:1\n")
		time.Sleep(showAfter)
		s.shows(t, "a:1\na:?")
		s.text.Reset()
		test(t, s, a, b)
		_, _ = a.Close(), b.Close()
		time.Sleep(time.Minute)
	})
}

func TestOthersWaitForALineToEnd(t *testing.T) {
	withPrompt(t, func(t *testing.T, s *screen, a, b *Writer) {
		put(b, "x\ny\n")
		time.Sleep(patience - showAfter)
		put(a, ".")
		s.shows(t, ".")
		put(a, "!\nnext")
		s.shows(t, ".!\nb:x\nb:y\n")
	})
}

func TestAProgressBarHoldsOthersUpOnce(t *testing.T) {
	withPrompt(t, func(t *testing.T, s *screen, a, b *Writer) {
		put(b, "x\n")
		time.Sleep(patience + showAfter)
		s.shows(t, "\nb:x\n")
		put(a, "50%\r")
		time.Sleep(showAfter)
		synctest.Wait()
		put(b, "y\n")
		s.shows(t, "\nb:x\na:50%\r\nb:y\n")
	})
}

func TestNobodyWaitsForALineThatIsOver(t *testing.T) {
	for _, end := range []func(a *Writer){func(a *Writer) { _ = a.Close() }, func(a *Writer) { a.stream.Answered() }} {
		withPrompt(t, func(t *testing.T, s *screen, a, b *Writer) {
			put(b, "last")
			_ = b.Close()
			s.shows(t, "")
			end(a)
			s.shows(t, "\nb:last")
		})
	}
}

func TestWhatWaitsIsBounded(t *testing.T) {
	withPrompt(t, func(t *testing.T, s *screen, _, b *Writer) {
		for range 20 {
			put(b, strings.Repeat("x", 1<<20)+"\n")
		}
		assert.Empty(t, b.held)
		assert.Equal(t, 21, strings.Count(s.text.String(), "\n"))
	})
}

type broken struct{}

func (broken) Write([]byte) (int, error) { return 0, errors.New("full") }

func TestAnErrorIsToldOnce(t *testing.T) {
	var told []error
	w := New(broken{}, func(err error) { told = append(told, err) }).Writer("")
	put(w, "a\n")
	put(w, "b\n")
	assert.Len(t, told, 1)
}
