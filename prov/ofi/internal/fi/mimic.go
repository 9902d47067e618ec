package fi

import (
	"maps"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/internal/env"
)

// A Mimic is a set of demands and habits of other providers, which a real one underneath is
// made to have. It is for tests on a machine that lacks their cards.
type Mimic uint16

// The members of a Mimic.
const (
	Context2     Mimic = 1 << iota // a context is the provider's while its request is under way
	Local                          // each local buffer must be registered
	Bound                          // and for the endpoint that uses it
	Virtual                        // remote memory is known by its address, not by an offset
	Keys                           // the provider picks keys
	Reorder                        // messages, and completions, come in any order
	Again                          // requests are refused while a connection is made, and now and then
	NoDescriptor                   // there is none to wait on
	Events                         // an endpoint must have an event queue

	// These two are faults, and not part of "all".
	Loss // some sends vanish, as when a provider makes a connection anew
	Mute // all do, as when the network does not reach the peer
)

var mimics = map[string]Mimic{
	"context2": Context2, "local": Local, "endpoint": Bound, "virtual": Virtual, "keys": Keys, "reorder": Reorder,
	"again": Again, "no-descriptor": NoDescriptor, "events": Events, "all": Loss - 1, "loss": Loss, "mute": Mute,
}

// MimicWords says what [ParseMimic] takes.
func MimicWords() string { return "some of " + strings.Join(slices.Sorted(maps.Keys(mimics)), ", ") }

// ParseMimic reads a list of words.
func ParseMimic(text string) (m Mimic, ok bool) {
	for _, word := range env.Words(strings.ReplaceAll(strings.ToLower(text), "_", "-")) {
		if mimics[word] == 0 {
			return 0, false
		}
		m |= mimics[word]
	}
	return m, true
}
