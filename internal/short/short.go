// Package short copies payloads that may be so short that a call would cost more
// than the copy.
package short

import "unsafe" // to check the bounds once, and not for each word

// Copy copies src to the start of dst, which must have room for it. One or two
// words need no call.
func Copy(dst, src []byte) {
	if last := len(src) - 8; uint(last) <= 8 && len(src) <= len(dst) {
		to, from := unsafe.Pointer(unsafe.SliceData(dst)), unsafe.Pointer(unsafe.SliceData(src))
		*(*[8]byte)(unsafe.Add(to, last)) = *(*[8]byte)(unsafe.Add(from, last))
		*(*[8]byte)(to) = *(*[8]byte)(from)
	} else {
		copy(dst, src)
	}
}
