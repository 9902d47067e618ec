// Package comm is the short way to write a parallel program: [Join] finds the
// launcher and returns the world, a [Comm] with ranks, typed messages,
// collectives and [Comm.Split].
//
// Start the program with "weft run -n N", MPICH's mpiexec or "srun --mpi=pmi2".
// Without a launcher it is a job of one. Importing comm brings every provider.
//
// The collectives are those of package [coll], which states their rules. A rank
// that fails in one, or that sends to or receives from a rank that is lost,
// revokes the communicator. Calls on every rank then end in [ErrRevoked]
// rather than wait.
package comm

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/pmi"
	_ "github.com/weft-fabric/weft/prov/auto" // so that a program needs no second import
)

// launcherWait bounds a call, after Join, to a launcher that does not answer.
const launcherWait = 10 * time.Second

// spin is the default of CQ.Spin. A rank that waits for another's large message or short
// computing has no other use for its processor, and a sleep would add its wake-up to each step.
const spin = time.Millisecond

// defaultEagerLimit is that of [fabric.EndpointConfig].
const defaultEagerLimit = 16 << 10

// Config holds the settings for [Config.Join]. The zero value is the default.
type Config struct {
	// Provider names the provider, as in [fabric.Hints]. The default is what
	// WEFT_PROVIDER names, or else the best.
	Provider string
	// Domain.Linger bounds the waits in the world's Close. By default nothing does.
	Domain fabric.DomainConfig
	// CQ sets progress and locking. A program that makes all its calls from one
	// goroutine is fastest with ManualProgress and SingleGoroutine; its messages
	// then move only while it is in a call. Spin is 1 ms by default.
	CQ fabric.CQConfig
	// Endpoint sets the sizes of queues. Join fills in CQ and Addresses, and
	// turns ReportLoss off.
	Endpoint fabric.EndpointConfig
	// NoOffload keeps the provider from taking over barriers.
	NoOffload bool
}

// A job is what all the communicators of one Join share.
type job struct {
	launcher           *pmi.Client // nil in a job of one
	provider           string
	domain             fabric.Domain
	addresses          fabric.AddressVector
	endpointConfig     fabric.EndpointConfig
	ep                 *endpoint     // the world's
	peers              []fabric.Peer // the world's ranks
	linger             time.Duration
	revision, crowding int // see coll.Config
	noOffload          bool
	unlocked           bool
	slots              slots
	parting            parting
	fates              fates
}

// Join is [Config.Join] with the default settings.
func Join(ctx context.Context) (*Comm, error) { return Config{}.Join(ctx) }

// Join finds the launcher, exchanges names with the other processes of the job,
// and returns the world. ctx bounds only the joining. Under a launcher, a
// process can join once.
//
// Under a launcher that it cannot speak to, such as Open MPI's, the error
// matches [pmi.ErrUnsupportedLauncher]. If the launcher goes away, it matches
// [pmi.ErrLauncherLost].
func (cfg Config) Join(ctx context.Context) (*Comm, error) {
	launcher, err := pmi.Connect(ctx)
	if err != nil && !errors.Is(err, pmi.ErrNoLauncher) {
		return nil, &fabric.OpError{Op: "join", Err: err}
	}
	return cfg.join(ctx, launcher)
}

func (cfg Config) join(ctx context.Context, launcher *pmi.Client) (*Comm, error) {
	j := &job{launcher: launcher, noOffload: cfg.NoOffload, unlocked: cfg.CQ.ManualProgress && cfg.CQ.SingleGoroutine}
	world, err := j.start(ctx, cfg)
	if err == nil {
		return world, nil
	}
	if j.domain != nil {
		_ = j.domain.Close() // nothing was sent
	}
	if launcher != nil {
		_ = launcher.Close() // with no Finalize, so that the others do not wait for us
	}
	return nil, &fabric.OpError{Op: "join", Err: err}
}

func (j *job) start(ctx context.Context, cfg Config) (*Comm, error) {
	if err := j.open(cfg); err != nil {
		return nil, err
	}
	rank, names := 0, []fabric.Name{j.ep.Name()}
	if j.launcher != nil {
		cards, err := j.exchangeCards(ctx)
		if err != nil {
			return nil, err
		}
		rank, names = j.launcher.Rank(), nil
		for _, c := range cards {
			names = append(names, c.name)
		}
		j.revision, j.crowding = terms(cards)
	}
	var err error
	if j.peers, err = j.addresses.InsertAll(names); err != nil {
		return nil, err
	}
	world := plan{seat: seat{j.ep, worldSlot}, rank: rank}
	for rank, peer := range j.peers {
		world.members = append(world.members, member{peer, rank})
	}
	j.slots.reserve(world.seat)
	return j.newComm(world)
}

func (j *job) open(cfg Config) error {
	infos, err := fabric.Discover(fabric.Hints{Provider: cfg.Provider, Caps: fabric.Tagged | fabric.Counters, Config: cfg.Domain})
	if err != nil {
		return err
	}
	j.provider = infos[0].Provider
	j.slots.init(infos[0].Limits.Channels)
	j.linger = cmp.Or(infos[0].Config.Linger, forever)
	infos[0].Config.Linger = j.linger
	domain, err := infos[0].Open()
	if err != nil {
		return err
	}
	j.domain = domain
	cfg.CQ.Spin = cmp.Or(cfg.CQ.Spin, spin)
	if cfg.Endpoint.CQ, err = domain.OpenCQ(cfg.CQ); err != nil {
		return err
	}
	if j.addresses, err = domain.OpenAddressVector(); err != nil {
		return err
	}
	cfg.Endpoint.Addresses, cfg.Endpoint.ReportLoss = j.addresses, false
	j.endpointConfig = cfg.Endpoint
	j.ep, err = j.openEndpoint()
	return err
}
