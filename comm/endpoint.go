package comm

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/request"
)

// A rank that closes a communicator tells the ranks that it has a link to. Any other
// asks, before its first message to or from that rank. If the communicator is closed
// by then, it is told so. If not, the question has made the link.
//
// That needs a channel that outlasts the communicator: the endpoint's desk. Nobody
// asks about the world, if its Close ends the links, or where a rank of the first release,
// which has no desk, may be a member.

const (
	deskChannel   = firstChannel - 1
	parcelChannel = firstChannel - 2 // see parcel.go
)

// The data of the empty messages to a desk. Their tag is a slot above an ID.
const (
	ping = iota // it only has to arrive
	haveYouLeft
	iHaveLeft
	// See shrinkdesk.go.
	haveYouParted
	absent
	withdrawn
	finished // with a digest of the verdict above it
	// These have a rank of the world in place of the ID.
	goodbye  // see fate.go
	aborting // with the exit status above it
	pleaseReport

	kindBits = 8
)

// maxBacklog bounds the desk's messages that wait for room in a send queue.
const maxBacklog = 1 << 16

// An endpoint is one of the job's. Most jobs have only one: see slots.go.
type endpoint struct {
	fabric.Endpoint
	job    *job
	served atomic.Uint64 // messages to the desk

	mu          sync.Mutex
	desk        fabric.Channel
	closedBelow [slotCount]uint32 // in each slot, the communicators with lower IDs are closed. The world's ID is 0.
	backlog     []fabric.Request
	partings    partings
}

func (j *job) openEndpoint() (*endpoint, error) {
	cfg := j.endpointConfig
	if j.ep != nil {
		cfg.Listen, cfg.Key = "", ""
	}
	if j.domain == nil {
		return nil, fmt.Errorf("%w: Config.Over gives the job only one", fabric.ErrBusy)
	}
	opened, err := j.domain.OpenEndpoint(cfg)
	if err != nil {
		return nil, err
	}
	ep, err := j.adopt(opened)
	if err != nil {
		return nil, errors.Join(err, opened.Close())
	}
	return ep, nil
}

// adopt gives an endpoint its desk.
func (j *job) adopt(opened fabric.Endpoint) (_ *endpoint, err error) {
	ep := &endpoint{Endpoint: opened, job: j, partings: partings{map[int]parting{}, map[asker]uint32{}}}
	ep.mu.Lock() // the handler may run as soon as the channel is open
	ep.desk, err = request.OpenChannel(opened, fabric.ChannelConfig{Number: deskChannel, Handler: ep.handle, ReportLoss: true, Expendable: true})
	if err == nil {
		err = ep.listen()
	}
	ep.mu.Unlock()
	if err != nil {
		return nil, err
	}
	j.slots.addEndpoint(ep)
	return ep, nil
}

func (ep *endpoint) listen() error { return ep.desk.Recv(nil, fabric.RecvOp{Ignore: ^uint64(0)}) }

func (ep *endpoint) handle(e fabric.Completion) {
	switch {
	case e.Op == fabric.OpPeerLost && errors.Is(e.Err, fabric.ErrPeerClosed):
		ep.job.fates.noteGoodbye(e.Peer)
	case e.Op == fabric.OpRecv:
		ep.served.Add(1)
		if slot := e.Tag >> 32; e.Err == nil && slot < slotCount {
			ep.serve(e.Peer, e.Data, int(slot), uint32(e.Tag))
		}
		_ = ep.listen() // fails only once the channel is closed
	}
}

func (ep *endpoint) serve(from fabric.Peer, what uint64, slot int, id uint32) {
	switch uint8(what) {
	case haveYouLeft:
		ep.mu.Lock()
		left := id < ep.closedBelow[slot] // IDs rise
		ep.mu.Unlock()
		if left {
			ep.tell(from, iHaveLeft, slot, id)
		}
	case iHaveLeft:
		if c, p := ep.partnerAt(from, slot, id); p != nil {
			c.noteLeaving(p.rank)
		}
	case haveYouParted:
		ep.answerShrinker(from, slot, id)
	case absent, withdrawn, finished:
		ep.noteParting(from, what, slot, id)
	case goodbye:
		ep.job.fates.noteFinished(int(id))
	case aborting:
		ep.job.obeyAbort(int(id), int(what>>kindBits))
	case pleaseReport:
		ep.job.reporter.ask()
	}
}

// partnerAt finds the sender of a message to the desk in the communicator that it is about.
func (ep *endpoint) partnerAt(from fabric.Peer, slot int, id uint32) (*Comm, *partner) {
	if c := ep.job.slots.at(seat{ep, slot}); c != nil && c.id == id {
		if rank, ok := c.ranks[from]; ok {
			return c, c.partner(rank)
		}
	}
	return nil, nil
}

func (ep *endpoint) noteClosed(slot int, id uint32) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	ep.closedBelow[slot] = id + 1
}

// tell sends a message to a peer's desk.
func (ep *endpoint) tell(to fabric.Peer, what uint64, slot int, id uint32) {
	op := fabric.SendOp{To: to, Tag: uint64(slot)<<32 | uint64(id), Data: what, Flags: fabric.Quiet}
	if !errors.Is(ep.desk.Send(nil, op), fabric.ErrAgain) { // any other refusal follows Close
		return
	}
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if len(ep.backlog) == cap(ep.backlog) {
		ep.backlog = slices.DeleteFunc(ep.backlog, fabric.Request.Done)
	}
	if r, err := ep.desk.NewRequest(); err == nil && len(ep.backlog) < maxBacklog {
		op.Flags, op.Request = 0, r
		_ = ep.desk.Send(nil, op)
		ep.backlog = append(ep.backlog, r)
	}
}

// tellAll sends each peer's desk a message from this rank. The request ends when all have ended.
func (ep *endpoint) tellAll(peers []fabric.Peer, what uint64, flags fabric.Flags) (fabric.Request, error) {
	r, err := ep.desk.NewRequest()
	for i := 0; i < len(peers) && err == nil; i++ {
		err = ep.desk.Send(nil, fabric.SendOp{To: peers[i], Tag: uint64(ep.job.rank), Data: what, Flags: flags, Request: r})
	}
	return r, err
}
