// Package auto is the default provider: one endpoint that reaches each peer by
// shared memory on the same host, else by verbs or ofi where both have it, else by
// sockets. If a path cannot be set up, it takes the next.
// [fabric.Endpoint.PeerInfo] says which a peer got, and why.
//
// Importing it registers it as "auto", and the four others too.
package auto

import (
	"errors"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/prov/ofi"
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
	OFI   ofi.Config
}

// New returns a provider with its own settings, for [fabric.Query].
func New(cfg Config) fabric.Provider {
	cards := verbs.Transport(cfg.Verbs)
	return engine.NewProvider("auto", 30, shm.Transport(), cards, afterVerbs{ofi.Transport(cfg.OFI), cards, cfg.OFI.Provider != ""}, sockets.Transport())
}

// afterVerbs keeps ofi from opening a card that verbs serves, unless libfabric's provider is named.
type afterVerbs struct {
	engine.Transport
	verbs engine.Transport
	named bool
}

func (t afterVerbs) Probe(cfg fabric.DomainConfig) (engine.Traits, error) {
	leftOut, _ := env.LeftOut(cfg.Transports) // the engine has checked it
	if !t.named && env.OFIProvider.Text() == "" && !slices.Contains(leftOut, t.verbs.Name()) {
		if _, err := t.verbs.Probe(cfg); err == nil {
			return engine.Traits{}, errors.New("verbs serves this host's card")
		}
	}
	return t.Transport.Probe(cfg)
}
