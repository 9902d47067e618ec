package pmiwire

import (
	"encoding/binary"
	"errors"
)

// The failures that all of a job's start-up protocols share. Package pmi exports them.
var (
	ErrUnsupported = errors.New("pmi: cannot speak to this launcher")
	ErrLost        = errors.New("launcher lost")
)

// MaxBatch is the length of all the values that one rank puts, as a [Batch].
const MaxBatch = 4 << 20

// A Batch holds keys and their values, for the protocols that carry a rank's values
// in one piece. Each key and each value follows its length, which is a varint.
type Batch []byte

// Append adds a value.
func (b Batch) Append(key string, value []byte) Batch {
	b = append(binary.AppendUvarint(b, uint64(len(key))), key...)
	return append(binary.AppendUvarint(b, uint64(len(value))), value...)
}

// AddTo stores the values in a map, where they share the batch's memory. A key that
// is there already keeps its value.
func (b Batch) AddTo(values map[string][]byte) error {
	for len(b) > 0 {
		var pair [2][]byte
		for i := range pair {
			length, n := binary.Uvarint(b)
			if n <= 0 || length > uint64(len(b)-n) {
				return errors.New("a batch of values is cut short")
			}
			pair[i], b = b[n:][:length], b[n:][length:]
		}
		if _, taken := values[string(pair[0])]; !taken {
			values[string(pair[0])] = pair[1]
		}
	}
	return nil
}
