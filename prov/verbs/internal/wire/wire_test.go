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
	good := Hello{Version: Version, Buffer: SmallBuffer, Scopes: [2]uint32{1, 2}, BeaconKey: 3, Beacon: 4}
	h, ok := ParseHello(append(good.Bytes(), 0, 0))
	require.True(t, ok && h.Usable() && h == good)
	require.False(t, Hello{Version: Version + 1, Buffer: SmallBuffer}.Usable())
	require.False(t, Hello{Version: Version, Buffer: SmallBuffer - 1}.Usable())
	_, ok = ParseHello(make([]byte, 56))
	require.False(t, ok)
}

// Each version must find the other's number and refusal, to say what is wrong.
func TestHelloOfVersion1(t *testing.T) {
	h, ok := ParseHello([]byte("weft\x01\x01\x00\x10"))
	require.True(t, ok && !h.Usable())
	require.Equal(t, Hello{Version: 1, Refusal: WrongVersion, Buffer: 4096}, h)
	require.Equal(t, "weft\x02\x01", string(Hello{Version: Version, Refusal: WrongVersion}.Bytes()[:6]))
}

func TestHeader(t *testing.T) {
	for h, valid := range map[Header]bool{
		{Flags: Hungry | Invite, Credits: MaxCredits, Large: 0x8001}: true,
		{Credits: MaxCredits + 1}:                                    false, {Credits: 1, Large: 2}: false, {Flags: Invite << 1}: false,
	} {
		b := make([]byte, HeaderSize)
		h.Put(b)
		got, ok := ParseHeader(b)
		require.Equal(t, h, got)
		require.Equal(t, valid, ok, "%+v", h)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(Hello{Version: Version, Refusal: LocalOnly, Buffer: 4096}.Bytes(), uint64(0))
	f.Add(Control{Step: Answer, Reads: 1, QP: 2, PSN: 3, BoardKey: 4, Board: 5}.Append(nil), uint64(0))
	f.Add((&Key{Count: 1, Spans: [MaxSpans]Span{{Addr: 1, Len: 9}}}).Append(nil), uint64(8))
	f.Add([]byte{}, uint64(0))
	f.Fuzz(func(t *testing.T, b []byte, offset uint64) {
		if h, ok := ParseHello(b); ok {
			require.Equal(t, b[:8], h.Bytes()[:8])
		}
		if h, ok := ParseHeader(b); ok {
			var again [HeaderSize]byte
			h.Put(again[:])
			require.Equal(t, b[:HeaderSize], again[:])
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
