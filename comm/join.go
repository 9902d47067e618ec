package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/pmi"
	_ "github.com/weft-fabric/weft/prov/auto" // so that a program needs no second import
	"github.com/weft-fabric/weft/util/multicast"
)

// launcherWait bounds a call, after Join, to a launcher that does not answer.
const launcherWait = 10 * time.Second

// spin is the default of CQ.Spin. A rank that waits for another's large message or short
// computing has no other use for its processor, and a sleep would add its wake-up to each step.
const spin = time.Millisecond

// defaultEagerLimit is that of [fabric.EndpointConfig].
const defaultEagerLimit = 16 << 10

// leastAtomicSize stands for Limits.AtomicSize on an endpoint of the caller's, whose limits are unknown.
const leastAtomicSize = 64

// A job is what all the communicators of one Join share.
type job struct {
	observer   *observer   // nil unless something needs to see the calls
	launcher   *pmi.Client // or nil
	runner     runner
	rank, size int
	cards      []*card
	terms

	provider       string
	domain         fabric.Domain // nil with Config.Over
	addresses      fabric.AddressVector
	endpointConfig fabric.EndpointConfig
	ep             *endpoint     // the world's
	peers          []fabric.Peer // the world's ranks
	world          *Comm

	linger                      time.Duration
	allocationLimit, atomicSize int
	eagerLimit                  int
	offloader                   fabric.Offloader // or nil
	noOffload                   bool
	unlocked                    bool // oneGoroutine, and progress is manual
	oneGoroutine                bool // so no other may make calls

	slots     slots
	unsettled unsettled
	fates     fates
	endings   endings
	reporter  reporter

	failing  sync.Once // for a panic
	leaving  sync.Once
	leaveErr error
}

// Join is [Config.Join] with the default settings.
func Join(ctx context.Context) (*Comm, error) { return Config{}.Join(ctx) }

// Join finds the launcher, exchanges names with the other processes of the job,
// and returns the world, for the caller to close. ctx bounds only the joining. Under a launcher, a
// process can join once. Most programs use [Run], which also reports their failure.
//
// Under a launcher that it cannot speak to, the error matches [pmi.ErrUnsupportedLauncher].
// If the launcher goes away, it matches [pmi.ErrLauncherLost]. A Join that fails after it has
// found the launcher aborts the job. It prints its error first, since the launcher may end the process at once.
func (cfg Config) Join(ctx context.Context) (*Comm, error) { return cfg.findAndJoin(ctx, runner{}) }

func (cfg Config) findAndJoin(ctx context.Context, r runner) (*Comm, error) {
	if cfg.Startup != nil {
		return cfg.join(ctx, nil, r)
	}
	launcher, err := pmi.Connect(ctx)
	if err != nil && !errors.Is(err, pmi.ErrNoLauncher) {
		return nil, failed("join", err)
	}
	return cfg.join(ctx, launcher, r)
}

func (cfg Config) join(ctx context.Context, launcher *pmi.Client, r runner) (*Comm, error) {
	j := &job{launcher: launcher, runner: r, size: 1}
	if launcher != nil {
		j.rank, j.size = launcher.Rank(), launcher.Size()
	} else if cfg.Startup != nil {
		j.rank, j.size = cfg.Startup.Rank, cfg.Startup.Size
	}
	err := failed("join", j.start(ctx, &cfg))
	if err == nil {
		j.reporter.start(j, cfg.ReportAfter)
		return j.world, nil
	}
	if launcher != nil {
		if j.size > 1 {
			err = announcedError{err}
			j.say(err.Error())
			_ = j.abortByLauncher(1) // if the launcher is lost, the others find that too
		}
		_ = launcher.Close() // with no Finalize, so that the others do not wait for us
	}
	if j.domain != nil {
		_ = j.domain.Close() // nothing was sent
	} else if j.ep != nil {
		_ = j.ep.desk.Close()
	}
	return nil, err
}

// An announcedError has been printed.
type announcedError struct{ error }

func (e announcedError) Unwrap() error { return e.error }

func (j *job) start(ctx context.Context, cfg *Config) (err error) {
	if err := cfg.complete(); err != nil {
		return err
	}
	defer j.reportJoining(cfg.ReportAfter)()
	j.noOffload, j.allocationLimit = cfg.NoOffload, cmp.Or(cfg.AllocationLimit, defaultAllocationLimit)
	j.oneGoroutine, j.unlocked = cfg.CQ.SingleGoroutine, cfg.CQ.ManualProgress && cfg.CQ.SingleGoroutine
	j.reporter.asked = make(chan struct{}, 1)
	if j.observer, err = j.newObserver(cfg); err != nil {
		return err
	}
	if err := j.open(*cfg); err != nil {
		return err
	}
	switch own := j.ownCard(cfg); {
	case cfg.Startup != nil:
		err = j.exchangeBy(ctx, cfg.Startup.Exchange, own)
	case j.launcher != nil:
		err = j.exchangeThroughLauncher(ctx, own)
	default:
		j.cards = []*card{own}
		err = j.insertNames()
	}
	if err != nil {
		return err
	}
	j.terms = termsOf(j.cards)
	if !j.multicast {
		j.offloader = nil
	}
	j.endings.selections, j.endings.drives = map[uint64]selection{}, !j.oneGoroutine
	if j.endings.count, err = j.ep.OpenCounter(); err != nil {
		return err
	}
	world := plan{seat: seat{j.ep, worldSlot}, rank: j.rank, mixed: j.revision <= firstRevision}
	for rank, peer := range j.peers {
		world.members = append(world.members, member{peer, rank})
	}
	j.slots.reserve(world.seat)
	j.world, err = j.newComm(world)
	return err
}

func (j *job) open(cfg Config) (err error) {
	if cfg.Over != nil {
		j.offloader = multicast.Offloader{Logger: cfg.Domain.Logger} // with no Domain, it votes against multicast
		j.provider, j.addresses, j.endpointConfig = cfg.Provider, cfg.Endpoint.Addresses, cfg.Endpoint
		j.linger, j.atomicSize = cmp.Or(cfg.Domain.Linger, forever), leastAtomicSize
		j.eagerLimit = cmp.Or(cfg.Endpoint.EagerLimit, defaultEagerLimit)
		j.slots.init(channelOf(slotCount))
		if j.ep, err = j.adopt(cfg.Over); errors.Is(err, fabric.ErrBusy) {
			return fmt.Errorf("the endpoint in Over has served another job, or its channel %w", err)
		}
		return err
	}
	infos, err := fabric.Discover(fabric.Hints{Provider: cfg.Provider, Caps: fabric.Tagged | fabric.Counters, Config: cfg.Domain})
	if err != nil {
		return err
	}
	j.provider, j.atomicSize = infos[0].Provider, max(infos[0].Limits.AtomicSize&^7, 8)
	j.slots.init(infos[0].Limits.Channels)
	j.linger = cmp.Or(infos[0].Config.Linger, forever)
	infos[0].Config.Linger = j.linger
	domain, err := infos[0].Open()
	if err != nil {
		return err
	}
	j.domain = domain
	j.offloader = multicast.Offloader{Domain: domain, Limits: infos[0].Limits, Logger: infos[0].Config.Logger}
	cfg.CQ.Spin = cmp.Or(cfg.CQ.Spin, infos[0].Config.Spin, spin)
	if cfg.Endpoint.CQ, err = domain.OpenCQ(cfg.CQ); err != nil {
		return err
	}
	if j.addresses, err = domain.OpenAddressVector(); err != nil {
		return err
	}
	cfg.Endpoint.Addresses, cfg.Endpoint.ReportLoss = j.addresses, false
	j.endpointConfig = cfg.Endpoint
	j.eagerLimit = cmp.Or(cfg.Endpoint.EagerLimit, infos[0].Config.EagerLimit, defaultEagerLimit)
	j.ep, err = j.openEndpoint()
	return err
}
