package cause

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestOf(t *testing.T) {
	lost := &fabric.OpError{Op: "send", Peer: 1, Addr: "sockets:127.0.0.1:1", Err: fabric.ErrPeerLost}
	closed := &fabric.OpError{Op: "recv", Err: fabric.ErrClosed}
	for want, err := range map[string]error{
		"peer lost":                 lost,
		"rank 2: peer lost (twice)": &fabric.OpError{Op: "barrier", Err: fmt.Errorf("rank 2: %w (twice)", lost)},
		"closed\npeer lost\nclosed": errors.Join(closed, lost, closed),
		"plain: peer lost":          fmt.Errorf("plain: %w", fabric.ErrPeerLost),
	} {
		require.EqualError(t, Of(err), want)
		require.EqualError(t, Of(Of(err)), want)
		require.ErrorIs(t, Of(err), fabric.ErrPeerLost)
	}
	require.NoError(t, Of(nil))
}
