// Package pmiwire reads the lines of the PMI-1 wire protocol, for both of its
// sides. A line is a list of key=value words, such as "cmd=barrier_in".
// It also has what the other start-up protocols share with that one.
package pmiwire

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"
)

const (
	// MaxRequest is the longest request, with its line end. Launchers take a
	// request with one read of this size.
	MaxRequest = 1024
	// MaxLine is the longest line that a Reader accepts.
	MaxLine = 4096
)

// ErrTooLong reports a line of more than MaxLine bytes.
var ErrTooLong = fmt.Errorf("a line is longer than %d bytes", MaxLine)

// A Message holds the words of one line, by key.
type Message map[string]string

// Parse reads a line loosely, since launchers differ: words may come in any
// order with any white space between them, and one with no "=" is passed over.
// Of two words with one key the first counts.
func Parse(line string) Message {
	m := Message{}
	for word := range strings.FieldsFuncSeq(line, func(r rune) bool { return r <= ' ' }) {
		key, value, ok := strings.Cut(word, "=")
		if _, seen := m[key]; ok && !seen && key != "" {
			m[key] = value
		}
	}
	return m
}

// A Reader reads messages from a stream.
type Reader struct {
	lines *bufio.Reader
}

// NewReader returns a Reader of r.
func NewReader(r io.Reader) *Reader { return &Reader{bufio.NewReaderSize(r, MaxLine)} }

// Read returns the next line that is not blank. A line that the end of the
// stream cuts short is no message.
func (r *Reader) Read() (Message, error) {
	for {
		line, err := r.lines.ReadSlice('\n')
		if errors.Is(err, bufio.ErrBufferFull) {
			return nil, ErrTooLong
		} else if err != nil {
			return nil, err
		}
		if text := strings.Trim(string(line), "\x00 \t\r\n"); text != "" {
			return Parse(text), nil
		}
	}
}
