//go:build verbs && cgo

package verbs

import (
	"cmp"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// docs/verbs.md adds these up.
const (
	smallChunk = wire.SmallBuffer
	maxChunk   = 16<<10 + 256 // for an eager message of the default limit, with its headers

	// With one more for a probe, these make a send queue of 8 KiB on mlx5.
	maxSends  = 24
	maxInline = 124

	maxCredits   = 32
	maxLaneDepth = 64
	maxReads     = 16

	// The large bounce buffers of an endpoint.
	defaultReceiveBuffers = 192
	maxReceiveBuffers     = 16384
	maxSendBuffers        = 96

	// mlx5 adds an entry to a CQ, and rounds up to a power of two.
	firstCQ  = 4095
	cqGrowth = 4

	laneBytes = 64 << 10 // that a link's lanes lock on mlx5, roughly

	// defaultTransfer keeps completions coming during a long transfer, which is
	// how a slow peer is told from a silent one.
	defaultTransfer = 1 << 20
)

// sizes are what the endpoint asks for, cut to what the device and the locked-memory limit allow.
type sizes struct {
	chunk, transfer             int // bytes
	credits, sends, accesses    int // requests of one link
	farewells                   int // 1 if each link keeps a credit and two requests for its farewell
	receiveBuffers, sendBuffers int
	lanes                       int // the most links that get lanes just for large messages
}

func sizesFor(a *ibv.Device, endpoint fabric.EndpointConfig, cfg Config, lockable int) sizes {
	const ranksOnACard = 256
	fit := func(n int) int { return max(min(n, a.MaxRequests-1, a.MaxCQ/4), 1) }
	s := sizes{
		chunk:    min(max(endpoint.Window/4, smallChunk), maxChunk) &^ 255,
		transfer: cmp.Or(cfg.MaxTransfer, defaultTransfer),
		credits:  max(fit(maxCredits), wire.FirstCredits),
		sends:    fit(min(endpoint.Depth, maxSends)),
		accesses: fit(min(endpoint.Depth, maxLaneDepth)),
		lanes:    max(min(lockable/8/laneBytes, a.MaxQPs/4/ranksOnACard), 8),
	}
	if a.IWARP {
		s.farewells = 1
	}
	s.receiveBuffers = min(cmp.Or(cfg.ReceiveBuffers, min(defaultReceiveBuffers, lockable/8/s.chunk)), maxReceiveBuffers)
	s.sendBuffers = min(maxSendBuffers, lockable/16/s.chunk)
	for _, p := range a.Ports {
		if p.MaxTransfer > 0 {
			s.transfer = min(s.transfer, p.MaxTransfer)
		}
	}
	return s
}

func (s *sizes) messageQP() ibv.QPConfig {
	return ibv.QPConfig{Sends: s.sends + 1 + 2*s.farewells, Receives: s.credits, Inline: maxInline}
}

func (s *sizes) messageEntries() int { return s.messageQP().Sends + s.credits }
func (s *sizes) laneEntries() int    { return 2 * s.accesses }
