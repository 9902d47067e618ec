package wire

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestKey(t *testing.T) {
	in := Key{Place: 256, ID: 7, Count: 2, Spans: [MaxSpans]Span{{Addr: 1000, Len: 10, RKey: 1}, {Addr: 50, Len: 5, RKey: 2}}}
	var k Key
	require.True(t, k.Parse(in.Append(nil)))
	require.Equal(t, in, k)
	require.Equal(t, Span{Addr: 1009, Len: 1, RKey: 1}, k.At(9))
	require.Equal(t, Span{Addr: 50, Len: 5, RKey: 2}, k.At(10))
	require.Zero(t, k.At(15))
	require.True(t, k.Holds(3, 12))
	require.False(t, k.Holds(3, 13))
	require.False(t, k.Holds(math.MaxUint64, 2))
	for _, bad := range []Span{{Addr: 1}, {Addr: math.MaxUint64, Len: 2}, {Len: math.MaxUint64}} {
		in.Spans[1] = bad
		require.False(t, k.Parse(in.Append(nil)), "%+v", bad)
	}
}

func TestHello(t *testing.T) {
	good := Hello{Version: Version, Buffer: MinBuffer}
	h, ok := ParseHello(append(good.Bytes(), 0, 0))
	require.True(t, ok && h.Usable())
	require.False(t, Hello{Version: Version + 1, Buffer: MinBuffer}.Usable())
	require.False(t, Hello{Version: Version, Buffer: MinBuffer - 1}.Usable())
	_, ok = ParseHello(make([]byte, 56))
	require.False(t, ok)
}

// A peer that knows no boards must find the bytes that it has always had.
func TestFormatsWithoutBoards(t *testing.T) {
	const old = "weft\x01\x00\x00\x10"
	require.Equal(t, old+"\x01", string(Hello{Version: 1, Buffer: 4096, Boards: true}.Bytes()))
	for _, padding := range []string{"", "\x00\x00"} {
		h, ok := ParseHello([]byte(old + padding))
		require.True(t, ok && h.Usable() && !h.Boards)
	}
	require.EqualValues(t, 1, Control{Answer: true}.Append(nil)[0])
	k := Key{ID: 1, Count: 1, Spans: [MaxSpans]Span{{Addr: 2, Len: 3, RKey: 4}}}
	require.Equal(t, []byte{1, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0}, k.Append(nil))
}

func FuzzParse(f *testing.F) {
	f.Add(Hello{Version: Version, Refusal: LocalOnly, Buffer: 4096}.Bytes(), uint64(0))
	f.Add(Control{Answer: true, Reads: 1, QP: 2, PSN: 3, BeaconKey: 4, Beacon: 5}.Append(nil), uint64(0))
	f.Add((&Key{Count: 1, Spans: [MaxSpans]Span{{Addr: 1, Len: 9}}}).Append(nil), uint64(8))
	f.Add([]byte{}, uint64(0))
	f.Fuzz(func(t *testing.T, b []byte, offset uint64) {
		if h, ok := ParseHello(b); ok {
			require.Equal(t, b[:8], h.Bytes()[:8])
		}
		if c, ok := ParseControl(b); ok {
			require.Equal(t, b, c.Append(nil))
		}
		var k Key
		if k.Parse(b) {
			require.Equal(t, b, k.Append(nil))
			require.Equal(t, k.Holds(offset, 1), k.At(offset).Len > 0)
		}
	})
}
