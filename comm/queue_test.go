package comm

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// The oldest request ends last, so a queue of any length that hid the others would hang.
func TestNoRequestWaitsBehindAnother(t *testing.T) {
	const n = 20
	cfg := Config{Endpoint: fabric.EndpointConfig{SendQueue: 1, RecvQueue: 1}, CQ: fabric.CQConfig{Size: 1}}
	errs := launch(t, cfg, 2, func(ctx context.Context, c *Comm) error {
		other, large := 1-c.Rank(), make([]byte, 1<<20)
		receives, err := startReceives(c, n, other)
		var sends [n]Request
		for i := 0; i < n && err == nil; i++ {
			sends[i], err = StartSend(c, large, other, n+i)
		}
		for i := n - 1; i >= 0 && err == nil; i-- {
			_, err = Recv(ctx, c, make([]byte, len(large)), other, n+i)
			err = errors.Join(err, Send[byte](ctx, c, nil, other, i), WaitAll(ctx, receives[i], sends[i]))
		}
		return errors.Join(err, expect("refusals", c.Stats().Refused, 0))
	})
	require.NoError(t, errors.Join(errs...))
}
