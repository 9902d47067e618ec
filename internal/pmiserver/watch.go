package pmiserver

import (
	"encoding/hex"
	"strconv"
	"strings"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A Watcher sees a value that a rank has put with package pmi, before the rank has
// its answer. It returns true for one that was meant for the launcher alone, which
// is then not kept. The calls for different ranks run concurrently.
type Watcher func(rank int, key string, value []byte) (discard bool)

// Watch sets the watcher. It must come before the first Serve.
func (s *Server) Watch(w Watcher) { s.watch = w }

// show gives the watcher the value that the piece under this key completes, if any.
// It returns the cost of what was discarded.
func (s *Server) show(rank int, lastKey string) (freed int) {
	key, pieces, value, ok := s.assemble(lastKey)
	if !ok || !s.watch(rank, key, value) {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, piece := range pieces {
		if text, ok := s.values[piece]; ok {
			freed += len(piece) + len(text) + entryCost
			delete(s.values, piece)
		}
	}
	return freed
}

// assemble joins the pieces of a value: see [pmiwire.MarkMore].
func (s *Server) assemble(lastKey string) (key string, pieces []string, value []byte, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	dot := strings.LastIndexByte(lastKey, '.')
	if dot < 0 || !strings.HasPrefix(s.values[lastKey], pmiwire.MarkLast) {
		return "", nil, nil, false
	}
	key = lastKey[:dot]
	for mark := pmiwire.MarkMore; mark == pmiwire.MarkMore; {
		piece := key + "." + strconv.Itoa(len(pieces))
		if piece == lastKey {
			mark = pmiwire.MarkLast
		}
		digits, marked := strings.CutPrefix(s.values[piece], mark)
		var err error
		if value, err = hex.AppendDecode(value, []byte(digits)); err != nil || !marked {
			return "", nil, nil, false
		}
		pieces = append(pieces, piece)
	}
	return key, pieces, value, true
}
