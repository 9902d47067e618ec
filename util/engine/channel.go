package engine

import (
	"fmt"
	"iter"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/match"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A matchQueue is the tagged or the untagged half of a space.
type matchQueue struct {
	match.Queue[operation, message]
	unfilled unfilled

	discards   match.Receives[operation] // see discard.go
	discarding container.List[operation] // the same
}

// A space holds the messages and operations of one channel number, open or not.
type space struct {
	tagged, untagged matchQueue
	underway         container.List[operation] // all but the posted receives
	notices          container.List[operation] // peers' writes whose completion has no room yet
	claimed          container.List[message]
	index            opIndex
	owner            *channel // from OpenChannel
}

func (s *space) queue(untagged bool) *matchQueue {
	if untagged {
		return &s.untagged
	}
	return &s.tagged
}

func (ep *endpoint) spaceFor(number uint16) *space {
	if ep.spaces[number] == nil {
		ep.spaces[number] = new(space)
	}
	return ep.spaces[number]
}

// A channel is where operations are posted, and where their completions go.
type channel struct {
	loop           *progress.Loop
	ep             *endpoint
	space          *space
	sendCQ, recvCQ *queue // nil if it has a handler
	handler        func(fabric.Completion)
	recent         *flow // of the last send
	number         uint16
	closed         bool
	reportLoss     bool
	expendable     bool

	wantsRoom bool // an OpReady is due when a receive ends
	recvs     int  // places in the receive queue that are used
	recvLimit int
	parked    container.List[operation] // a receive that waits for room, and all that came after it
	unparkJob func()
	readyDue  map[fabric.Peer]bool // see refuseCrowded
	arrivals  counter              // see CountArrivals
	triggered int                  // places in the trigger queue that are used

	inEndpoint container.Node[channel]
}

// An openChannel is a channel from OpenChannel.
type openChannel struct {
	channel
	laterChannelMethods
}

// laterChannelMethods keeps the fallback methods deeper than those of channel.
type laterChannelMethods struct{ fabric.UnsupportedChannel }

// channels returns those that are open, the endpoint's own first.
func (ep *endpoint) channels() iter.Seq[*channel] { return ep.open.All() }

func (ep *endpoint) addChannel(ch *channel) {
	ch.inEndpoint.Owner = ch
	ep.open.Push(&ch.inEndpoint)
}

func (ep *endpoint) OpenChannel(cfg fabric.ChannelConfig) (fabric.Channel, error) {
	const op = "open channel"
	if cfg.Number < 0 || cfg.Number >= wire.MaxChannels {
		return nil, failure(op, invalid("Number is %d; want 0 to %d", cfg.Number, wire.MaxChannels-1))
	}
	if cfg.Handler == nil {
		return nil, failure(op, invalid("Handler is nil; a channel's completions go nowhere else"))
	}
	ep.loop.Lock()
	defer ep.loop.Unlock()
	if ep.closing {
		return nil, failure(op, fabric.ErrClosed)
	}
	s := ep.spaceFor(uint16(cfg.Number))
	if s.owner != nil {
		return nil, failure(op, fmt.Errorf("number %d is %w", cfg.Number, fabric.ErrBusy))
	}
	ch := &openChannel{channel: channel{
		loop: ep.loop, ep: ep, space: s, handler: cfg.Handler, number: uint16(cfg.Number), reportLoss: cfg.ReportLoss,
		expendable: cfg.Expendable, recvLimit: ep.cfg.RecvQueue, readyDue: map[fabric.Peer]bool{},
	}}
	s.owner = &ch.channel
	ep.addChannel(&ch.channel)
	s.retryNotices()
	return ch, nil
}

func (ch *openChannel) Close() error {
	ep := ch.ep
	ch.loop.Lock()
	defer ch.loop.Unlock()
	if ch.closed {
		return failure("close channel", fabric.ErrClosed)
	}
	ch.closed, ch.space.owner = true, nil
	ep.open.Remove(&ch.inEndpoint)
	ep.stopBarriers(fabric.ErrCanceled, func(b *barrier) bool { return b.ch == &ch.channel })
	cancelAll(ch.operations(func(o *operation) bool {
		return o.flags&fabric.Inject == 0 || o.state == opParked && o.needsRoom()
	}))
	if ch.number != 0 { // whose messages are the endpoint's too
		ep.dropIn(ch.space)
	}
	return nil
}

// completion returns the place of a new completion: in the request if there is one,
// or else in the CQ or before the handler. The caller fills in every field but Err.
func (ch *channel) completion(r *request, q *queue, err error) *fabric.Completion {
	switch {
	case r != nil:
		return r.completion(err)
	case q != nil:
		return q.completion(err)
	}
	return ch.loop.Handle(ch.handler, err)
}

// raise gives the channel a completion that is not an operation's.
func (ch *channel) raise(q *queue, c fabric.Completion) { *ch.completion(nil, q, c.Err) = c }

func (ch *channel) Post(c fabric.Completion) error {
	ch.loop.Lock()
	defer ch.loop.Unlock()
	// While the endpoint closes, a layer may still be ending its work.
	if ch.ep.ended && (ch.handler != nil || ch.sendCQ.closed || !ch.loop.InHandlers()) || ch.closed && !ch.ep.closing {
		return failure("post", fabric.ErrClosed)
	}
	ch.raise(ch.sendCQ, c)
	return nil
}
