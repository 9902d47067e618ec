package multicast_test

import (
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/multicast"
)

// An Offloader, with a domain and its limits, goes in coll.Config. It takes only what pays.
func ExampleOffloader() {
	var offloader fabric.Offloader = multicast.Offloader{}
	fmt.Println(offloader.Accepts(fabric.CollectiveBroadcast, 1<<20, 8), offloader.Accepts(fabric.CollectiveBroadcast, 8, 8))
	// Output: true false
}
