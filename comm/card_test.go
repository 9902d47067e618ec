package comm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func cardOn(t testing.TB, host byte, processors uint64) *card {
	name, err := fabric.NameParts{Host: [8]byte{host}, Addresses: []fabric.Address{{Transport: "shm", Addr: "a"}}}.Name()
	require.NoError(t, err)
	c := &card{name: name, revision: 2, host: [8]byte{host}}
	c.processors.SetUint64(processors)
	return c
}

func TestTerms(t *testing.T) {
	old := cardOn(t, 1, 0)
	old.revision = 1
	a, b, both, far := cardOn(t, 1, 0b01), cardOn(t, 1, 0b10), cardOn(t, 1, 0b11), cardOn(t, 2, 0b01)
	for name, c := range map[string]struct {
		cards              []*card
		revision, crowding int
	}{
		"each bound to its own processor": {[]*card{a, b}, 2, 1},
		"on one processor":                {[]*card{a, a, a, a}, 2, 4},
		"on two":                          {[]*card{both, both, both, both}, 2, 2},
		"on two hosts":                    {[]*card{a, far}, 2, 1},
		"one host crowded":                {[]*card{a, far, far}, 2, 2},
		"with a first release":            {[]*card{a, a, a, old}, 1, 1},
	} {
		got := termsOf(c.cards)
		require.Equal(t, [2]int{c.revision, c.crowding}, [2]int{got.revision, got.crowding}, name)
	}
	require.Equal(t, []int{0, 1, 0, 1}, termsOf([]*card{far, a, far, b}).hosts)
	a.wishes = allowsHostOrder
	require.True(t, termsOf([]*card{a, a}).hostOrder)
	require.False(t, termsOf([]*card{a, b}).hostOrder, "all must allow it")
}

func FuzzParseCard(f *testing.F) {
	own := cardOn(f, 1, 0x1ff)
	own.wishes = wantsProfile
	parsed, rest, err := parseCard(append(own.appendTo(nil), 7))
	require.NoError(f, err)
	require.Equal(f, own, parsed)
	require.Equal(f, []byte{7}, rest)

	f.Add(own.appendTo(nil))
	f.Add([]byte{2, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, b []byte) {
		if c, _, err := parseCard(b); err == nil {
			got := termsOf([]*card{c})
			require.LessOrEqual(t, got.revision, 2)
			require.Equal(t, 1, got.crowding)
		}
	})
}
