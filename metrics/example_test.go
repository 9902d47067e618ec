package metrics_test

import (
	"expvar"
	"fmt"
	"log"

	"github.com/weft-fabric/weft/metrics"
	"github.com/weft-fabric/weft/stream"
)

func Example() {
	mux, err := stream.Open("127.0.0.1:0", stream.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = mux.Close() }()

	source := metrics.New(mux.Endpoint(), metrics.Config{})
	expvar.Publish("weft", source) // package expvar serves it at /debug/vars

	fmt.Println(source.Read().Endpoint.Links, "links")
	// Output: 0 links
}
