package main

import (
	"context"
	"errors"
	"hash/fnv"
	"slices"
	"sync"
	"time"

	"github.com/weft-fabric/weft/comm"
	"github.com/weft-fabric/weft/fabric"
)

const (
	measuringBudget = 4 * time.Second // for all rounds, unless each is then shorter than shortestRound
	shortestRound   = 10 * time.Millisecond
)

var errOthersFailed = errors.New("another rank cannot open an endpoint")

// An exam is one process's part in an examination.
type exam struct {
	examTerms
	hints      fabric.Hints
	team       team
	withServer bool

	ep     fabric.Endpoint
	peers  []fabric.Peer
	places []rankPlace
	report rankReport
}

// A rankPlace is where a rank can be found.
type rankPlace struct {
	Host      uint64
	Addresses []fabric.Address // for sockets
}

// A rankReport is all that one rank has found.
type rankReport struct {
	Host        hostFacts
	CannotJoin  string
	Pairs       []pairResult // that it has dialed
	Knocks      []knock      // that have failed
	PullsDenied uint64
	Fallbacks   uint64
}

// run returns the diagnosis on rank 0, and nil on the others.
func (e *exam) run(ctx context.Context) (*diagnosis, error) {
	e.report.Host = inspectHost(e.hints)
	world, err := e.join(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = world.Close() }() // what it could not deliver is in the report already
	if world != nil {
		if err := e.examinePairs(ctx); err != nil {
			return nil, err
		}
	}
	reports, err := gatherValues(ctx, e.team, e.report)
	if err != nil || reports == nil {
		return nil, err
	}
	return diagnose(reports, e.places, e.withServer), nil
}

// join returns no world if any rank has failed to join. Its error is that of the team.
func (e *exam) join(ctx context.Context) (*comm.Comm, error) {
	var teamErr error
	exchanged := false
	exchange := func(ctx context.Context, own []byte) (all [][]byte, err error) {
		exchanged = true
		if all, teamErr = shareValues(ctx, e.team, own); teamErr != nil {
			return nil, teamErr
		} else if slices.ContainsFunc(all, func(card []byte) bool { return card == nil }) {
			return nil, errOthersFailed
		}
		return all, nil
	}
	cfg := comm.Config{
		Provider: e.hints.Provider, Domain: e.hints.Config, NoOffload: true,
		Startup: &comm.Startup{Rank: e.team.Rank(), Size: e.team.Size(), Exchange: exchange},
	}
	cfg.Domain.ConnectTimeout, cfg.Domain.Linger = e.Timeout, min(e.Timeout, time.Second)
	world, err := cfg.Join(ctx)
	if err != nil && !errors.Is(err, errOthersFailed) {
		e.report.CannotJoin = err.Error()
	}
	if !exchanged {
		_, _ = exchange(ctx, nil) // the others are waiting
	}

	var own *rankPlace
	if err == nil {
		e.ep, e.peers = world.Endpoint()
		own = placeOf(e.ep.Name())
	}
	var places []*rankPlace
	if teamErr == nil {
		places, teamErr = shareValues(ctx, e.team, own)
	}
	if teamErr != nil || slices.Contains(places, nil) {
		_ = world.Close() // nothing was sent
		return nil, teamErr
	}
	for _, p := range places {
		e.places = append(e.places, *p)
	}
	return world, nil
}

func placeOf(name fabric.Name) *rankPlace {
	parts, host := name.Parts(), fnv.New64a()
	_, _ = host.Write(parts.Host[:])
	return &rankPlace{host.Sum64(), slices.DeleteFunc(parts.Addresses, func(a fabric.Address) bool { return a.Transport != "sockets" })}
}

func (e *exam) examinePairs(ctx context.Context) error {
	var hosts []uint64
	for _, p := range e.places {
		hosts = append(hosts, p.Host)
	}
	pairs := choosePairs(hosts, e.All)
	results, err := e.connectAll(ctx, pairs)
	if err != nil {
		return err
	}
	rounds := inRounds(pairs, hosts)
	span := min(e.Time, max(measuringBudget/time.Duration(max(len(rounds), 1)), shortestRound))
	buf := make([]byte, bulkSize)
	for _, round := range rounds {
		if err := e.measureRound(ctx, round, results, span, buf); err != nil {
			return err
		}
	}
	for _, r := range results {
		e.report.Pairs = append(e.report.Pairs, *r)
	}
	stats := e.ep.Stats()
	e.report.PullsDenied, e.report.Fallbacks = stats.Transport["shm.pulls-denied"], stats.Fallbacks
	return nil
}

// connectAll tries all this rank's pairs at once, so that those that fail cost one timeout together.
func (e *exam) connectAll(ctx context.Context, pairs []rankPair) (map[int]*pairResult, error) {
	rank, results := e.team.Rank(), map[int]*pairResult{}
	answering, stop := context.WithCancel(ctx)
	var asking, answers sync.WaitGroup
	defer answers.Wait()
	defer stop()
	var mu sync.Mutex
	for _, p := range pairs {
		other := p.from + p.to - rank
		switch rank {
		case p.from:
			r := &pairResult{From: rank, To: other}
			results[other] = r
			asking.Go(func() { e.connect(ctx, r) })
		case p.to:
			answers.Go(func() { e.talkTo(other, 0).answer(answering, nil) })
		default:
			continue
		}
		if e.places[rank].Host != e.places[other].Host || e.report.Host.Excluded {
			asking.Go(func() {
				if k, failed := e.knock(ctx, other); failed {
					mu.Lock()
					defer mu.Unlock()
					e.report.Knocks = append(e.report.Knocks, k)
				}
			})
		}
	}
	asking.Wait()
	return results, e.team.meet(ctx)
}

func (e *exam) measureRound(ctx context.Context, round []rankPair, results map[int]*pairResult, span time.Duration, buf []byte) error {
	answering, stop := context.WithCancel(ctx)
	var answers sync.WaitGroup
	defer answers.Wait()
	defer stop()
	for _, p := range round {
		if p.to == e.team.Rank() {
			answers.Go(func() { e.talkTo(p.from, tagMeasuring).answer(answering, buf) })
		} else if p.from == e.team.Rank() && results[p.to].Failure == "" {
			e.measure(ctx, results[p.to], span, buf)
		}
	}
	return e.team.meet(ctx)
}
