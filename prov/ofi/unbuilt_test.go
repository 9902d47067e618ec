//go:build !ofi || !cgo

package ofi

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestDiscoverySaysHowToBuild(t *testing.T) {
	_, err := fabric.Discover(fabric.Hints{Provider: "ofi"})
	require.ErrorIs(t, err, fabric.ErrNoProvider)
	require.ErrorContains(t, err, "-tags ofi")
}
