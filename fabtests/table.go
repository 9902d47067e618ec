package fabtests

import (
	"fmt"
	"slices"
	"sync"

	"github.com/weft-fabric/weft/fabric"
)

// A guarantee is one of the promises that every provider makes.
type guarantee int

const (
	once guarantee = iota + 1
	neverBlocks
	sent
	order
	channels
	anyBuffer
	bounded
	noDeadlock
	peekClaimCancel
	truncation
	lostPeer
	brokenLink
	answerable
	closing
	progress
	oneDescriptor
	goroutines
	remoteAccess
	admission
)

func (g guarantee) String() string {
	return fmt.Sprintf("%d %s", int(g), [...]string{
		"once", "posts never block", "sent", "order", "channels", "any buffer", "bounded", "no deadlock",
		"peek, claim, cancel", "truncation", "a lost peer is an error", "a broken link is final",
		"any sender can be answered", "close", "progress", "one descriptor", "many goroutines",
		"remote access", "admission",
	}[g-1])
}

// A variant is one way to run a case. The package comment lists them.
type variant struct {
	name                           string
	procs, minimum, manual, single bool
}

var (
	local     = variant{name: "local"}
	procs     = variant{name: "procs", procs: true}
	single    = variant{name: "single", procs: true, manual: true, single: true}
	localMin  = variant{name: "local-min", minimum: true}
	procsMin  = variant{name: "procs-min", procs: true, minimum: true}
	manualMin = variant{name: "manual-min", minimum: true, manual: true}

	everyWay     = []variant{local, procs, single, localMin, procsMin, manualMin}
	defaultSizes = []variant{local, procs, single}
	automatic    = []variant{local, procs, localMin, procsMin}
	shared       = []variant{local, procs, localMin, procsMin, manualMin} // among goroutines
	acrossProcs  = []variant{procs, single, procsMin}
	mixed        = []variant{local, single, procsMin} // each trait once, for a costly case
	oneRank      = []variant{local, localMin, manualMin}
	onlyLocal    = []variant{local}
	onlyProcs    = []variant{procs}
)

// A spec is one row of the table. Every rank runs its body.
type spec struct {
	name      string
	guarantee guarantee
	checks    string
	variants  []variant
	body      func(*rank)

	ranks int         // default 2
	needs fabric.Caps // beyond Tagged
	queue int         // operations that it must be able to have pending; default 1
	tune  func(*settings)
	bare  bool // the body opens its own endpoints
	huge  bool
}

func (s *spec) size() int {
	if s.ranks == 0 {
		return 2
	}
	return s.ranks
}

var table = sync.OnceValue(func() []*spec {
	return slices.Concat(
		messagingCases(), matchingCases(), sendingCases(), bufferCases(), channelCases(), cancelCases(),
		flowCases(), waitCases(), concurrencyCases(), vectorCases(), connectionCases(), admissionCases(),
		failureCases(), lifecycleCases(), misuseCases(), rmaCases(), accessCases(), atomicCases(),
		counterCases(), multiCases(), costCases(), memoryCases(), deadPeerCases(), requestCases(),
		requestWaitCases(), detachCases(), domainCases(), splitCases(), optionCases(),
		datagramCases(),
		limitCases(), pausedCases(), operationCases(),
		triggerCases(), connectedCases(),
	)
})
