package comm

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
)

// Config holds the settings for [Config.Run] and [Config.Join]. The zero value is the default.
// A field that is zero is filled from the environment variable that is named beside it.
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
	// HostOrder lets reductions of floating-point numbers combine within each host first, if all
	// ranks set it. See [coll.Config]. WEFT_REDUCE_ORDER=hosts.
	HostOrder bool
	// Multicast sends large broadcasts and allgathers by multicast, if all ranks set it and
	// hear the group. See package multicast. WEFT_MULTICAST, on or off.
	Multicast bool
	// AllocationLimit is the most bytes that [RecvNew], [RecvValue] and [BroadcastValue] take
	// for one message. Default 4 GiB.
	AllocationLimit int

	// ReportAfter has a rank print what it waits for, as on SIGUSR1, once it has waited that
	// long. It turns CQ.SingleGoroutine off. WEFT_REPORT_AFTER.
	ReportAfter time.Duration
	// Profile names a file for a timeline of all ranks' calls. The world's Close
	// on rank 0 waits for the other ranks, writes it, and prints the totals. WEFT_PROFILE.
	Profile string

	// Startup, if set, takes the place of a launcher.
	Startup *Startup
	// Over, if set, is an endpoint of the caller's to use in place of a new one. Endpoint.Addresses must
	// be its address vector, and CQ its queue's settings. The job takes the channels from 1000 up, so an
	// endpoint serves one job in its life. The caller closes it, after the world.
	Over fabric.Endpoint
}

// A Startup tells a process of its job, where no launcher that [Join] knows does.
type Startup struct {
	Rank, Size int
	// Exchange gives the other ranks this one's value, and returns the values of all, by rank. They hold the
	// secrets that admit to the ranks' endpoints.
	Exchange func(ctx context.Context, own []byte) ([][]byte, error)
}

// complete checks the settings, and adds those from the environment.
func (cfg *Config) complete() error {
	err := errors.Join(
		env.Fill(&cfg.ReportAfter, env.ReportAfter, "a time such as 60s", env.ParseDuration),
		env.Fill(&cfg.Profile, env.Profile, "", env.ParseText),
		env.Fill(&cfg.Multicast, env.Multicast, "on or off", env.ParseSwitch),
		env.Fill(&cfg.HostOrder, env.ReduceOrder, "ranks or hosts", func(s string) (hosts, ok bool) {
			hosts = strings.EqualFold(s, "hosts")
			return hosts, hosts || strings.EqualFold(s, "ranks")
		}),
	)
	switch s := cfg.Startup; {
	case err != nil:
		return invalid("%v", err)
	case cfg.AllocationLimit < 0 || cfg.ReportAfter < 0:
		return invalid("AllocationLimit is %d, and ReportAfter %v; want 0 or more", cfg.AllocationLimit, cfg.ReportAfter)
	case cfg.Over != nil && cfg.Endpoint.Addresses == nil:
		return invalid("Over needs its address vector in Endpoint.Addresses")
	case s != nil && (s.Exchange == nil || s.Rank < 0 || s.Rank >= s.Size || s.Size > coll.MaxMembers):
		return invalid("Startup has rank %d of %d; want a Rank below a Size of at most %d, and an Exchange", s.Rank, s.Size, coll.MaxMembers)
	}
	if cfg.ReportAfter > 0 && cfg.Over == nil {
		cfg.CQ.SingleGoroutine = false // the report comes from another
	}
	return nil
}
