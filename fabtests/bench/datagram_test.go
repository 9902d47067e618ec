package bench

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestDatagramsCarryThePayload(t *testing.T) {
	for _, cfg := range []Config{{Blocking: true, Datagram: true}, {Blocking: true, Multicast: true}} {
		server, client := serve(t, openWith(t, cfg)), openWith(t, cfg)
		for _, test := range []Test{Latency, Rate, Bandwidth} {
			r, err := client.Measure(t.Context(), server, brief(test, 500))
			require.NoError(t, err)
			require.Positive(t, r.Value, test)
		}
		require.Less(t, client.ep.Stats().BytesSent, uint64(500), "the payload went over the link")
		_, err := client.Measure(t.Context(), server, brief(Put, 8))
		require.ErrorIs(t, err, fabric.ErrInvalid)
		_, err = open(t, nil).Measure(t.Context(), server, brief(Latency, 8))
		require.ErrorContains(t, err, "another kind of endpoint")
		_, err = client.Measure(t.Context(), server, brief(Latency, 1<<20))
		require.ErrorContains(t, err, "DatagramSize")
	}
}
