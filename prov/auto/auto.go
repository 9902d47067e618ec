// Package auto is the default provider: one endpoint that reaches each peer by
// shared memory on the same host, else by verbs where both have it, else by
// sockets. If a path cannot be set up, it takes the next.
// [fabric.Endpoint.PeerInfo] says which a peer got, and why.
//
// Importing it registers it as "auto", and the three others too.
package auto

import (
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/shm"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/prov/verbs"
	"github.com/weft-fabric/weft/util/engine"
)

func init() { fabric.Register(Provider()) }

// Provider returns the provider.
func Provider() fabric.Provider { return New(Config{}) }

// Config holds the settings that only one transport has. The zero value is the default.
type Config struct {
	Verbs verbs.Config
}

// New returns a provider with its own settings, for [fabric.Query].
func New(cfg Config) fabric.Provider {
	return engine.NewProvider("auto", 30, shm.Transport(), verbs.Transport(cfg.Verbs), sockets.Transport())
}
