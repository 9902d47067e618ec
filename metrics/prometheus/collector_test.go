package prometheus_test

import (
	"fmt"
	"log"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/metrics"
	weftprom "github.com/weft-fabric/weft/metrics/prometheus"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/stream"
)

func Example() {
	mux, err := stream.Open("127.0.0.1:0", stream.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = mux.Close() }()

	registry := prometheus.NewRegistry()
	fmt.Println(registry.Register(weftprom.NewCollector(mux.Endpoint(), metrics.Config{})))
	// Output: <nil>
}

func TestScrape(t *testing.T) {
	server := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	client := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	client.Finish(client.StartWrite(client.Insert(server.Name()), server.Expose(make([]byte, 100)).Handle(), 0, make([]byte, 70)))

	registry := prometheus.NewPedanticRegistry()
	for name, node := range map[string]*testenv.Node{"server": server, "client": client} {
		prometheus.WrapRegistererWith(prometheus.Labels{"endpoint": name}, registry).MustRegister(weftprom.NewCollector(node, metrics.Config{}))
	}
	problems, err := testutil.GatherAndLint(registry)
	require.NoError(t, err)
	require.Empty(t, problems)
	require.NoError(t, testutil.CollectAndCompare(weftprom.NewCollector(server, metrics.Config{}), strings.NewReader(`
# HELP weft_links Links that are up.
# TYPE weft_links gauge
weft_links 1
# HELP weft_accesses_served_total Peers' reads, writes and atomics that succeeded here.
# TYPE weft_accesses_served_total counter
weft_accesses_served_total 1
# HELP weft_peer_served_bytes_total Bytes in the accesses that were served.
# TYPE weft_peer_served_bytes_total counter
weft_peer_served_bytes_total{peer="127.0.0.1"} 70
weft_peer_served_bytes_total{peer="other"} 0
`), "weft_links", "weft_accesses_served_total", "weft_peer_served_bytes_total"))
}
