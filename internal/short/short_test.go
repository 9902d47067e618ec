package short

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCopyIsCopy(t *testing.T) {
	src := []byte("abcdefghijklmnopqrstuvwxyz0123456789")
	for n := range len(src) {
		for spare := range 10 {
			got := bytes.Repeat([]byte{'.'}, 64)
			want := bytes.Clone(got)
			Copy(got[3:3+n+spare:3+n+spare], src[:n:n])
			copy(want[3:], src[:n])
			require.Equal(t, string(want), string(got))
		}
	}
}
