package main

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// A pair's lower rank sends orders, and the other answers each. The tag of a message is its
// kind above the rank of its sender. The data of an order says what is wanted.
const (
	tagOrder uint64 = (iota + 1) << 32
	tagAnswer
	tagBulk
	// tagMeasuring keeps orders from the side that still answers those of connecting.
	tagMeasuring uint64 = 1 << 40

	orderPing  = 0
	orderEcho  = 1 << 32 // of one large message
	maxBurst   = 32      // any other order is a number of bulk messages to receive
	pingSize   = 8
	echoSize   = 256 << 10 // above every eager limit
	bulkSize   = 1 << 20
	maxSamples = 1 << 16
)

// The steps at which a pair may fail.
const (
	stepConnect = "connect"
	stepLarge   = "large"
	stepMeasure = "measure"
)

var errAltered = errors.New("a message came back altered")

type pairResult struct {
	From, To             int
	Path, Reason, Detail string
	Encrypted            bool
	Latency, Bandwidth   float64 // us, and MB/s
	Step, Failure        string
	NotAdmitted          bool
}

// A talk is one side of a pair's messages. After the first error its methods do nothing.
type talk struct {
	ep         fabric.Endpoint
	request    fabric.Request
	peer, from fabric.Peer // from is AnyPeer on the side that must not dial
	own, other uint64
	small      [2][pingSize]byte
	err        error
}

func (e *exam) talkTo(other int, phase uint64) *talk {
	t := &talk{ep: e.ep, peer: e.peers[other], own: phase | uint64(e.team.Rank()), other: phase | uint64(other)}
	t.request, t.err = e.ep.NewRequest()
	if t.own < t.other {
		t.from = t.peer
	}
	return t
}

func (t *talk) send(kind uint64, buf []byte, data uint64) {
	if t.err == nil {
		t.err = t.ep.Send(buf, fabric.SendOp{To: t.peer, Tag: kind | t.own, Data: data, Request: t.request})
	}
}

func (t *talk) recv(kind uint64, buf []byte) {
	if t.err == nil {
		t.err = t.ep.Recv(buf, fabric.RecvOp{From: t.from, Tag: kind | t.other, Request: t.request})
	}
}

// wait returns the data of the last completion.
func (t *talk) wait(ctx context.Context) (data uint64) {
	if t.err != nil {
		return 0
	}
	var done []fabric.Completion
	if done, t.err = t.request.Wait(ctx); t.err != nil {
		return 0
	}
	return done[len(done)-1].Data
}

// order gives an order, and awaits all that has been posted.
func (t *talk) order(ctx context.Context, what uint64) {
	t.recv(tagAnswer, t.small[0][:])
	t.send(tagOrder, t.small[1][:], what)
	t.wait(ctx)
}

// answer carries out the other rank's orders until ctx ends. It is for that rank to report a failure.
func (t *talk) answer(ctx context.Context, bulk []byte) {
	for t.err == nil {
		t.recv(tagOrder, t.small[0][:])
		switch what := t.wait(ctx); what {
		case orderPing:
		case orderEcho:
			buf := make([]byte, echoSize)
			t.recv(tagBulk, buf)
			t.wait(ctx)
			t.send(tagBulk, buf, 0)
		default:
			for range min(what, maxBurst) {
				t.recv(tagBulk, bulk)
			}
			t.wait(ctx)
		}
		t.send(tagAnswer, t.small[1][:], 0)
		t.wait(ctx)
	}
}

// connect makes the link, and sends a large message there and back.
func (e *exam) connect(ctx context.Context, r *pairResult) {
	t := e.talkTo(r.To, 0)
	dialing, cancel := context.WithTimeout(ctx, e.Timeout+e.Timeout/2+time.Second) // the endpoint's own error says more
	defer cancel()
	t.order(dialing, orderPing)
	if r.failed(stepConnect, t.err) {
		return
	}
	link, _ := e.ep.PeerInfo(t.peer)
	r.Path, r.Reason, r.Detail, r.Encrypted = link.Path, link.Reason, link.Detail, link.TLS != nil

	ctx, cancel = context.WithTimeout(ctx, e.Timeout)
	defer cancel()
	out, in := make([]byte, echoSize), make([]byte, echoSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(out)
	t.recv(tagBulk, in)
	t.send(tagBulk, out, 0)
	t.order(ctx, orderEcho)
	if t.err == nil && !bytes.Equal(in, out) {
		t.err = errAltered
	}
	r.failed(stepLarge, t.err)
}

func (r *pairResult) failed(step string, err error) bool {
	if err == nil {
		return false
	}
	r.Step, r.Failure, r.NotAdmitted = step, err.Error(), errors.Is(err, fabric.ErrNotAdmitted)
	if op, ok := errors.AsType[*fabric.OpError](err); ok { // its handle means nothing to the reader
		r.Failure = op.Err.Error()
	}
	if errors.Is(err, context.DeadlineExceeded) {
		r.Failure = "no answer in time"
	}
	return true
}

// measure takes the median round trip, and the best of ever longer bursts, so that a busy host distorts little.
func (e *exam) measure(ctx context.Context, r *pairResult, span time.Duration, bulk []byte) {
	ctx, cancel := context.WithTimeout(ctx, span+2*e.Timeout)
	defer cancel()
	t := e.talkTo(r.To, tagMeasuring)
	timed := func(what uint64) time.Duration {
		start := time.Now()
		for range what {
			t.send(tagBulk, bulk, 0)
		}
		t.order(ctx, what)
		return time.Since(start)
	}
	timed(orderPing) // the other side may not be there yet
	var trips []time.Duration
	for spent := time.Duration(0); t.err == nil && spent <= span/2 && len(trips) < maxSamples; spent += trips[len(trips)-1] {
		trips = append(trips, timed(orderPing))
	}
	if r.failed(stepMeasure, t.err) {
		return
	}
	slices.Sort(trips)
	r.Latency = trips[len(trips)/2].Seconds() * 1e6 / 2
	for burst, spent := uint64(1), time.Duration(0); spent <= span/2; burst = min(2*burst, maxBurst) {
		took := timed(burst)
		if r.failed(stepMeasure, t.err) {
			return
		}
		r.Bandwidth, spent = max(r.Bandwidth, float64(burst*bulkSize)/took.Seconds()/1e6), spent+took
	}
}

// A knock is a plain TCP connection to a rank's port. A link serves both directions, and so
// does not show whether the other side could have made it.
type knock struct {
	To        int
	Addresses string
	Outcome   knockOutcome
}

// The outcomes of a failed knock, the most telling first.
type knockOutcome int

const (
	knockRefused knockOutcome = iota + 1
	knockSilent
	knockHostUnreachable
	knockNoRoute
	knockForbidden
	knockNoAddress
)

func knockOutcomeOf(err error) knockOutcome {
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return knockRefused
	case errors.Is(err, syscall.EHOSTUNREACH):
		return knockHostUnreachable
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EADDRNOTAVAIL):
		return knockNoRoute
	case errors.Is(err, os.ErrPermission):
		return knockForbidden
	case os.IsTimeout(err):
		return knockSilent
	}
	return 0 // such as a shortage on this side, which says nothing of the way
}

// knock succeeds if any of the addresses that a dial would use answers.
func (e *exam) knock(ctx context.Context, rank int) (k knock, failed bool) {
	place := e.places[rank]
	var addresses []string
	for _, a := range place.Addresses {
		if !a.Local || place.Host == e.places[e.team.Rank()].Host {
			addresses = append(addresses, a.Addr)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, e.Timeout)
	defer cancel()
	errs := make(chan error, len(addresses))
	for _, address := range addresses {
		go func() {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
			if err == nil {
				_ = conn.Close()
			}
			errs <- err
		}()
	}
	k = knock{rank, strings.Join(addresses, ", "), knockNoAddress}
	for range addresses {
		outcome := knockOutcomeOf(<-errs)
		if outcome == 0 {
			return k, false
		}
		k.Outcome = min(k.Outcome, outcome)
	}
	return k, len(place.Addresses) > 0
}
