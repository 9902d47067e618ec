package engine

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/netif"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/memory"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/route"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// NewProvider returns a provider over the transports, best first. Each peer is
// reached by the first that works for it, and the provider is available if any
// of them is. Priority places it among the results of discovery: weft's own
// providers have from 5 to 30.
func NewProvider(name string, priority int, transports ...Transport) fabric.Provider {
	return &provider{name: name, priority: priority, transports: transports, world: realWorld}
}

// A world is the engine's only source of time and chance, so that a simulation
// can replay.
type world struct {
	scheduler progress.Scheduler
	random    func([]byte)
}

var realWorld = world{
	scheduler: progress.Runtime{},
	random:    func(b []byte) { _, _ = rand.Read(b) }, // it cannot fail
}

// engineCaps are those that the engine gives to any transport.
const engineCaps = fabric.Messages | fabric.Tagged | fabric.RMA | fabric.Atomics | fabric.Counters | fabric.MultiRecv |
	fabric.Requests | fabric.DomainObjects | fabric.SplitCQ | fabric.SendOptions | fabric.OrderedAtomics | fabric.PausedPeers |
	fabric.DialOnly | fabric.Operations | fabric.Encryption | fabric.Triggers | fabric.Connected

type provider struct {
	fabric.UnsupportedProvider
	name       string
	priority   int
	transports []Transport
	world      world
}

// A medium is one of a provider's transports, in one domain.
type medium struct {
	name   string
	traits Traits
	device Device
	err    error         // why it is unavailable
	outage time.Duration // that a dial over it outlasts; 0 if the caller has set ConnectTimeout
}

func (p *provider) Name() string { return p.name }

func (p *provider) probe(cfg *fabric.DomainConfig) ([]medium, network, error) {
	bounded := cfg.ConnectTimeout != 0
	n, err := parseNetwork(*cfg)
	if err = errors.Join(completeDomain(cfg), err); err != nil {
		return nil, n, err
	}
	media, err := p.probeMedia(*cfg, bounded)
	if err == nil && cfg.Interface != "" { // also where no transport has a use for it
		_, err = netif.Choose(cfg.Interface)
	}
	return media, n, err
}

func (p *provider) probeMedia(cfg fabric.DomainConfig, bounded bool) ([]medium, error) {
	var names []string
	for _, t := range p.transports {
		names = append(names, t.Name())
	}
	leftOut, err := env.LeftOut(cfg.Transports, names...)
	if err != nil {
		return nil, invalid("%v", err)
	}
	media := make([]medium, len(p.transports))
	for i, t := range p.transports {
		m := &media[i]
		m.name = t.Name()
		if !bounded {
			m.outage = cfg.PeerTimeout
		}
		if len(media) > 1 && slices.Contains(leftOut, m.name) {
			m.err = route.ErrLeftOut
			continue
		}
		m.traits, m.err = t.Probe(cfg)
		m.traits.Batch = cmp.Or(max(m.traits.Batch, 0), 1<<20)
		// A wrong setting must not pass for a missing medium, or a misspelt
		// interface would silently leave a job with shared memory alone.
		if errors.Is(m.err, fabric.ErrInvalid) {
			return nil, m.err
		}
	}
	return media, noneAvailable(media)
}

// noneAvailable gives all the reasons if no medium is available, and else nil.
func noneAvailable(media []medium) error {
	if len(media) == 1 {
		return media[0].err
	}
	errs := []error{errors.New("no transport is available")}
	for _, m := range media {
		if m.err == nil {
			return nil
		}
		errs = append(errs, fmt.Errorf("%s: %w", m.name, m.err))
	}
	return inLine(errs)
}

// inLine is errors.Join on one line.
func inLine(errs []error) error {
	all := errs[0]
	for _, err := range errs[1:] {
		all = fmt.Errorf("%w; %w", all, err)
	}
	return all
}

func (p *provider) Probe(cfg fabric.DomainConfig) (fabric.Info, error) {
	media, _, err := p.probe(&cfg)
	if err != nil {
		return fabric.Info{}, err
	}
	info := fabric.Info{
		Provider: p.name,
		Priority: p.priority,
		Caps:     engineCaps,
		Limits:   fabric.Limits{InjectSize: maxInject, Pieces: maxPieces, Channels: wire.MaxChannels, AtomicSize: wire.MaxAtomic, PrivateData: handshake.MaxPrivate},
		Atomics:  memory.Atomics,
	}
	for _, m := range media {
		if m.err != nil {
			continue
		}
		info.Devices = append(info.Devices, m.traits.Devices...)
		if m.traits.OtherHosts {
			info.Caps |= fabric.OtherHosts
		}
		if m.traits.DeviceAtomics && !demandsEncryption(cfg, m.traits) {
			info.Caps |= fabric.DeviceAtomics
			info.DeviceAtomics = memory.DeviceAtomics
		}
	}
	offerDatagrams(&info, media, cfg)
	return info, nil
}

func (p *provider) Open(cfg fabric.DomainConfig) (fabric.Domain, error) {
	media, n, err := p.probe(&cfg)
	if err == nil {
		for i := range media {
			if m := &media[i]; m.err == nil {
				if m.device, m.err = p.transports[i].Open(cfg); m.err != nil && len(media) > 1 {
					cfg.Logger.Warn("transport is unavailable", "transport", m.name, "error", m.err)
				}
			}
		}
		err = noneAvailable(media)
	}
	if err != nil {
		return nil, failure("open "+p.name, err)
	}
	d := &domain{cfg: cfg, media: media, network: n, world: p.world}
	d.listLoops()
	return d, nil
}
