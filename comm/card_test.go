package comm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func cardOn(t testing.TB, host byte, processors uint64) *card {
	name, err := fabric.NameParts{Host: [8]byte{host}, Addresses: []fabric.Address{{Transport: "shm", Addr: "a"}}}.Name()
	require.NoError(t, err)
	c := &card{name: name, revision: 2}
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
		revision, crowding := terms(c.cards)
		require.Equal(t, [2]int{c.revision, c.crowding}, [2]int{revision, crowding}, name)
	}
}

func FuzzParseCard(f *testing.F) {
	own := ownCard(cardOn(f, 1, 0).name)
	name, err := own.name.MarshalBinary()
	require.NoError(f, err)
	parsed, err := parseCard(own.appendTo(name))
	require.NoError(f, err)
	require.Equal(f, own.appendTo(name), parsed.appendTo(name))
	require.Equal(f, own.name, parsed.name)
	require.Positive(f, parsed.processors.Sign())

	f.Add(own.appendTo(name))
	f.Add([]byte{2, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, b []byte) {
		if c, err := parseCard(b); err == nil {
			revision, crowding := terms([]*card{c})
			require.LessOrEqual(t, revision, 2)
			require.Equal(t, 1, crowding)
		}
	})
}
