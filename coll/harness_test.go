package coll

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	_ "github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/prov/shm"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience ends a test that hangs. No passing test waits for it.
const patience = 90 * time.Second

var providers = []string{"sockets", "shm", "auto", "released"}

// released is shared memory with only what the first release offered: no requests.
type released struct{ fabric.Provider }

func init() { fabric.Register(released{testenv.Released(shm.Provider())}) }

func (released) Name() string { return "released" }

func (r released) Probe(cfg fabric.DomainConfig) (fabric.Info, error) {
	info, err := r.Provider.Probe(cfg)
	info.Priority = math.MinInt // never the default
	return info, err
}

// A setup describes the endpoints of a test.
type setup struct {
	provider           string
	cq                 fabric.CQConfig
	ep                 fabric.EndpointConfig
	revision, crowding int
	hosts              []int
	hostOrder          bool
	together           bool // the members share a domain and a CQ, so the progress of one serves all
}

var (
	overShm  = setup{provider: "shm"}
	unlocked = fabric.CQConfig{ManualProgress: true, SingleGoroutine: true}
	smallest = fabric.EndpointConfig{SendQueue: 1, RecvQueue: 1, EagerLimit: 1, Window: 1, Depth: 1, Announcements: 1}
)

// A node is one member, by default with a domain of its own.
type node struct {
	*Group
	ctx    context.Context
	domain fabric.Domain
	cq     fabric.CQ
	ep     fabric.Endpoint
	config Config
	event  [1]fabric.Completion // for reading cq without an allocation
}

func (s setup) open(t testing.TB, size int) []*node {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	infos, err := fabric.Discover(fabric.Hints{Provider: s.provider, Config: fabric.DomainConfig{Interface: "lo", Linger: time.Second}})
	require.NoError(t, err)
	var nodes []*node
	var names []fabric.Name
	var vectors []fabric.AddressVector
	t.Cleanup(func() {
		// Together, since under manual progress each needs the others to answer.
		var wg sync.WaitGroup
		for i, n := range nodes {
			if i == 0 || !s.together {
				wg.Go(func() { _ = n.domain.Close() })
			}
		}
		wg.Wait()
	})
	for range size {
		n, cfg := &node{ctx: ctx}, s.ep
		if s.together && len(nodes) > 0 {
			n.domain, n.cq = nodes[0].domain, nodes[0].cq
		} else {
			n.domain, err = infos[0].Open()
			require.NoError(t, err)
			n.cq, err = n.domain.OpenCQ(s.cq)
			require.NoError(t, err)
		}
		nodes = append(nodes, n)
		cfg.CQ = n.cq
		cfg.Addresses, err = n.domain.OpenAddressVector()
		require.NoError(t, err)
		n.ep, err = n.domain.OpenEndpoint(cfg)
		require.NoError(t, err)
		names, vectors = append(names, n.ep.Name()), append(vectors, cfg.Addresses)
	}
	for rank, n := range nodes {
		n.config = Config{Rank: rank, Channel: 1, SingleGoroutine: s.cq.SingleGoroutine, Revision: s.revision, Crowding: s.crowding}
		n.config.Hosts, n.config.HostOrder = s.hosts, s.hostOrder
		n.config.Members, err = vectors[rank].InsertAll(names)
		require.NoError(t, err)
		n.Group, err = NewGroup(n.ep, n.config)
		require.NoError(t, err)
	}
	return nodes
}

// regroup gives every node a new group, on the channels of the old one.
func regroup(t testing.TB, nodes []*node) {
	t.Helper()
	must(t, nodes, func(n *node) (err error) {
		if err := n.Close(); err != nil {
			return err
		}
		n.config.ID++
		n.Group, err = NewGroup(n.ep, n.config)
		return err
	})
}

// each runs f on all nodes at once, and returns what each said.
func each(t testing.TB, nodes []*node, f func(*node) error) []error {
	t.Helper()
	errs := make([]error, len(nodes))
	var wg sync.WaitGroup
	for i, n := range nodes {
		wg.Go(func() { errs[i] = f(n) })
	}
	wg.Wait()
	require.NoError(t, nodes[0].ctx.Err(), "somebody hung: %v", errs)
	return errs
}

func must(t testing.TB, nodes []*node, f func(*node) error) {
	t.Helper()
	require.NoError(t, errors.Join(each(t, nodes, func(n *node) error {
		err := f(n)
		if err != nil {
			n.Revoke(err)
			err = fmt.Errorf("rank %d: %w", n.Rank(), err)
		}
		return err
	})...))
}

// await returns the next completions of a node's CQ.
func (n *node) await(count int) ([]fabric.Completion, error) {
	events := make([]fabric.Completion, count)
	for got := 0; got < count; {
		more, err := n.cq.Wait(n.ctx, events[got:])
		if err != nil {
			return nil, err
		}
		got += more
	}
	return events, nil
}
