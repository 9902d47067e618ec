package coll

import (
	"context"
	"encoding/binary"
	"errors"
	"strings"

	"github.com/weft-fabric/weft/fabric"
)

// A notice holds the rank that failed, one bit for each of knownCauses, and the
// text of the cause.
const (
	noticeHeader = 5
	noticeSize   = 256
)

var knownCauses = [...]error{
	ErrMismatch, fabric.ErrPeerLost, fabric.ErrInvalid, fabric.ErrClosed, context.Canceled, context.DeadlineExceeded,
}

// A remoteCause is another member's error, as far as a notice carries it.
type remoteCause struct {
	text  string
	kinds []error
}

func (e *remoteCause) Error() string   { return e.text }
func (e *remoteCause) Unwrap() []error { return e.kinds }

func encodeNotice(e *revokedError) []byte {
	var kinds byte
	for i, kind := range knownCauses {
		if errors.Is(e.cause, kind) {
			kinds |= 1 << i
		}
	}
	b := binary.LittleEndian.AppendUint32(nil, uint32(e.rank))
	b = append(append(b, kinds), e.cause.Error()...)
	return b[:min(len(b), noticeSize)]
}

func decodeNotice(b []byte, size int) (*revokedError, bool) {
	if len(b) < noticeHeader || binary.LittleEndian.Uint32(b) >= uint32(size) {
		return nil, false
	}
	cause := &remoteCause{text: strings.ToValidUTF8(string(b[noticeHeader:]), "")}
	for i, kind := range knownCauses {
		if b[noticeHeader-1]&(1<<i) != 0 {
			cause.kinds = append(cause.kinds, kind)
		}
	}
	return &revokedError{rank: int(binary.LittleEndian.Uint32(b)), cause: cause}, true
}
