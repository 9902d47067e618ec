package fabric

import (
	"fmt"
	"math/bits"
	"strings"
)

// Caps is a set of capabilities.
type Caps uint64

// The capabilities that a provider may have.
const (
	Messages       Caps = 1 << iota // untagged messages
	Tagged                          // tagged messages
	RMA                             // remote read and write
	Atomics                         // remote atomics, done by the target's CPU
	Counters                        // counting in place of completions
	MultiRecv                       // one receive buffer for many messages
	OtherHosts                      // reaches peers on other hosts
	DeviceAtomics                   // remote atomics, done by the target's device
	Requests                        // [Request], [Detach] and [Guarded]
	DomainObjects                   // regions and counters of a domain, [Counter.TakeErrors] and [AddressVector.InsertContext]
	SplitCQ                         // [EndpointConfig.RecvCQ]
	SendOptions                     // [Report], and [WithData] on a Send
	OrderedAtomics                  // [Ordered]
	PausedPeers                     // [Transmitted], [Discard], cancels that need no peer, and [ErrUndelivered]
	DialOnly                        // [EndpointConfig.DialOnly]
	Encryption                      // [DomainConfig.Encrypt] and TLS, and [Endpoint.SetKeys]
	Operations                      // [Endpoint.PeerStats] and, if its transports can, [Endpoint.SetListening]
	Datagram                        // [EndpointConfig.Datagram]
	Multicast                       // [Joiner]
	Triggers                        // [Triggered]
	Connected                       // [EndpointConfig.Connected] and [Connector]
)

var capNames = []string{
	"messages", "tagged", "rma", "atomics", "counters", "multi-recv", "other-hosts", "device-atomics",
	"requests", "domain-objects", "split-cq", "send-options", "ordered-atomics", "paused-peers", "dial-only",
	"encryption",
	"operations",
	"datagram", "multicast",
	"triggers",
	"connected",
}

// Has reports whether c holds all of want.
func (c Caps) Has(want Caps) bool { return c&want == want }

// String lists the capabilities by name, with commas between them.
func (c Caps) String() string {
	if c == 0 {
		return "none"
	}
	var names []string
	for ; c != 0; c &= c - 1 {
		if i := bits.TrailingZeros64(uint64(c)); i < len(capNames) {
			names = append(names, capNames[i])
		} else {
			names = append(names, fmt.Sprintf("bit-%d", i))
		}
	}
	return strings.Join(names, ",")
}
