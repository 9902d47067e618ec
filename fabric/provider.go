package fabric

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/weft-fabric/weft/internal/env"
)

// A Provider implements the fabric over one or more media.
// Implementations embed [UnsupportedProvider].
type Provider interface {
	// Name is the provider's name in lower case, such as "sockets".
	Name() string
	// Probe says what the provider offers on this machine with these
	// settings. If it is unavailable, the error says why, and what to do.
	Probe(DomainConfig) (Info, error)
	// Open opens a domain. Most callers use [Info.Open], which applies the
	// environment.
	Open(DomainConfig) (Domain, error)

	embedsUnsupportedProvider()
}

// Hints narrow discovery. The zero value accepts every provider.
type Hints struct {
	// Provider lists acceptable providers, with commas between them, in any
	// letter case. WEFT_PROVIDER applies when it is empty.
	Provider string
	// Caps are capabilities that the provider must have.
	Caps Caps
	// InjectSize is the least acceptable [Limits.InjectSize].
	InjectSize int
	// Config holds the settings for the domain. The environment fills in the
	// fields that are zero.
	Config DomainConfig
}

// Info describes a provider that is available.
type Info struct {
	Provider string
	// Priority orders the results of Discover, highest first.
	Priority int
	Caps     Caps
	Devices  []Device
	Limits   Limits
	// Atomics is what works on a region with [RemoteAtomic], and
	// DeviceAtomics what works on one with [RemoteDeviceAtomic].
	Atomics, DeviceAtomics AtomicSet
	// Config is what Open will use. The caller may change it first.
	Config DomainConfig

	source Provider
}

// A Device is a network interface, adapter port or other medium.
type Device struct {
	Name      string
	Addresses []string
	Detail    string
}

// Limits are the fixed bounds of a provider.
type Limits struct {
	InjectSize int // bytes in one inject
	Pieces     int // buffers in one gather or scatter list
	Channels   int // channel numbers are below this
	AtomicSize int // bytes of operand in one atomic

	DatagramSize int // bytes in one message of a datagram endpoint; 0 without [Datagram]
	PrivateData  int // bytes that each side of a connection may send with its request or answer
}

// Open opens a domain of the provider, with i.Config.
func (i Info) Open() (Domain, error) {
	if i.source == nil {
		return nil, &OpError{Op: "open domain", Err: invalid("the Info did not come from Discover or Query")}
	}
	if err := i.checkEncryption(i.Config); err != nil {
		return nil, &OpError{Op: "open domain", Err: err}
	}
	return i.source.Open(i.Config)
}

// checkEncryption keeps a provider that does not know of the settings from ignoring them.
func (i Info) checkEncryption(cfg DomainConfig) error {
	if (cfg.Encrypt || cfg.TLS != nil) && !i.Caps.Has(Encryption) {
		return fmt.Errorf("%w: encryption is demanded, and the provider lacks it; use sockets or auto", ErrNotSupported)
	}
	return nil
}

var registry = struct {
	sync.Mutex
	byName map[string]Provider
}{byName: map[string]Provider{}}

// Register makes a provider known to [Discover]. Providers call it from an init
// function. It panics if the name is taken.
func Register(p Provider) {
	registry.Lock()
	defer registry.Unlock()
	name := strings.ToLower(p.Name())
	if registry.byName[name] != nil {
		panic("weft: provider " + name + " is registered twice")
	}
	registry.byName[name] = p
}

// Providers returns the registered providers, available or not, by name.
func Providers() []Provider {
	registry.Lock()
	defer registry.Unlock()
	return slices.SortedFunc(maps.Values(registry.byName), func(a, b Provider) int {
		return cmp.Compare(a.Name(), b.Name())
	})
}

// Discover returns the registered providers that are available and meet the
// hints, best first. If there is none, the error is a [*DiscoveryError].
func Discover(h Hints) ([]Info, error) {
	h, err := h.complete()
	if err != nil {
		return nil, err
	}
	all := Providers()
	filter, origin := providerFilter(h.Provider)
	wanted := strings.Fields(strings.ReplaceAll(strings.ToLower(filter), ",", " "))
	var known []string
	for _, p := range all {
		known = append(known, strings.ToLower(p.Name()))
	}
	failure := new(DiscoveryError)
	for _, name := range wanted {
		if !slices.Contains(known, name) {
			failure.Rejections = append(failure.Rejections, Rejection{name, fmt.Errorf(
				"%s names an unknown provider; this program has: %s", origin, cmp.Or(strings.Join(known, ", "), "none"))})
		}
	}
	misspelt := len(failure.Rejections) > 0

	// Or else the provider of a transport that is ruled out would stand in for one that is unavailable.
	// If the list is wrong, the providers say so.
	leftOut, _ := env.LeftOut(h.Config.Transports)

	var infos []Info
	for i, p := range all {
		if len(wanted) > 0 && !slices.Contains(wanted, known[i]) {
			failure.Rejections = append(failure.Rejections, Rejection{p.Name(), fmt.Errorf("left out by %s %q", origin, filter)})
		} else if len(wanted) == 0 && slices.Contains(leftOut, known[i]) {
			failure.Rejections = append(failure.Rejections, Rejection{p.Name(), fmt.Errorf("left out by the transports %q", h.Config.Transports)})
		} else if info, err := offer(p, h); err != nil {
			failure.Rejections = append(failure.Rejections, Rejection{p.Name(), err})
		} else {
			infos = append(infos, info)
		}
	}
	if misspelt || len(infos) == 0 {
		return nil, failure
	}
	slices.SortStableFunc(infos, func(a, b Info) int { return cmp.Compare(b.Priority, a.Priority) })
	return infos, nil
}

// Query is [Discover] for one provider, registered or not. It ignores
// h.Provider and WEFT_PROVIDER.
func Query(p Provider, h Hints) (Info, error) {
	h, err := h.complete()
	if err != nil {
		return Info{}, err
	}
	info, err := offer(p, h)
	if err != nil {
		return Info{}, &DiscoveryError{Rejections: []Rejection{{p.Name(), err}}}
	}
	return info, nil
}

func (h Hints) complete() (Hints, error) {
	var err error
	if h.InjectSize < 0 {
		err = invalid("Hints.InjectSize is %d; want 0 or more", h.InjectSize)
	} else {
		err = h.Config.fillFromEnvironment()
	}
	if err != nil {
		return h, &OpError{Op: "discover", Err: err}
	}
	return h, nil
}

func offer(p Provider, h Hints) (Info, error) {
	info, err := p.Probe(h.Config)
	if err == nil {
		err = info.checkEncryption(h.Config)
	}
	switch {
	case err != nil:
		return Info{}, err
	case !info.Caps.Has(h.Caps):
		return Info{}, fmt.Errorf("lacks the capability %v: wanted %v, offers %v", h.Caps&^info.Caps, h.Caps, info.Caps)
	case info.Limits.InjectSize < h.InjectSize:
		return Info{}, fmt.Errorf("inject size: wanted %d bytes, offers %d", h.InjectSize, info.Limits.InjectSize)
	}
	info.Provider, info.Config, info.source = p.Name(), h.Config, p
	return info, nil
}
