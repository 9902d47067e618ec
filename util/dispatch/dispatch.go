// Package dispatch runs a handler for each completion, and offers blocking
// calls with a [context.Context], from any number of goroutines on one endpoint.
//
// # Blocking calls
//
// [Dispatcher.Send], Recv, Read, Write and Atomic return when their operation
// has ended. Cancelled or not, the buffer is then the caller's again. A call
// whose context ends either fails and had no effect, or succeeds because it was
// too late to stop: no message is lost to a cancellation. The exception is an
// error that also matches [fabric.ErrUnconfirmed]: the peer did not answer, and the
// operation may take effect. With [fabric.PausedPeers] a call returns promptly
// whatever the peer does, by the rules of [fabric.Channel.Cancel].
//
// No call returns [fabric.ErrAgain]. Operations wait for room, and are posted to
// each peer in the order of the calls. A call waits on a [fabric.Request]: it
// drives progress itself, and allocates nothing.
//
// # Handlers
//
// [Dispatcher.PostSend] and its kin return once the operation is accepted, and
// its completion goes to the [Handler]. Handlers start in completion order. Each
// returns before the next starts, unless it blocks on the fabric: then dispatch
// goes on without it, and it finishes alongside later handlers. See
// [Config.MaxBlocked] for the bound.
package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/request"
)

// ErrStalled ends a handler's call when [Config.MaxBlocked] other handlers have
// been blocked for [Config.StallTimeout]. The operation had no effect, unless the
// error also matches [fabric.ErrUnconfirmed].
var ErrStalled = errors.New("too many handlers are blocked: raise MaxBlocked, or limit the requests in flight")

// MaxContext is the largest Context of a posted operation. Those above it name
// the blocking calls.
const MaxContext uint64 = 1<<63 - 1

// A Handler takes one completion. It must pass ctx, or a context derived from
// it, to its calls on any Dispatcher: that is how dispatch learns that it has
// blocked. ctx ends when the dispatcher is closed.
//
// A panic in a handler ends the program, as in any goroutine.
type Handler func(ctx context.Context, c fabric.Completion)

// Config configures a [Dispatcher].
type Config struct {
	// Channel is the number of the channel to use. The default, 0, shares the
	// endpoint's own messages, so that peers need not use this package.
	Channel int
	// Handler gets the completions of posted operations, and the channel's
	// events. Without one, only the blocking calls work, and [fabric.OpRemoteWrite]
	// events are dropped: on channel 0 they no longer go to the CQ. With manual
	// progress, completions reach it only while some goroutine makes progress.
	Handler Handler
	// ReportLoss gives Handler a [fabric.OpPeerLost] whenever a link goes down.
	ReportLoss bool
	// MaxBlocked bounds the handlers that dispatch has gone on without, and that
	// have not returned. At the bound, the next one to block holds dispatch up,
	// until its call ends or one of the others returns. Default 4096.
	MaxBlocked int
	// StallTimeout is how long a handler may hold dispatch up in that way. Its
	// call is then cancelled with [ErrStalled], and so is each handler's call
	// that would block, until one of the others returns. Default 10 s.
	StallTimeout time.Duration
}

// A Dispatcher makes blocking calls and runs handlers on one channel of an
// endpoint. It is safe for use from many goroutines.
type Dispatcher struct {
	ep       fabric.Endpoint
	ch       fabric.Channel
	handlers *runner // nil without a Handler
	requests requestPool
	closed   atomic.Bool
}

// New opens a dispatcher on ep. With a Handler, the endpoint's CQ must not have
// [fabric.CQConfig.SingleGoroutine].
func New(ep fabric.Endpoint, cfg Config) (*Dispatcher, error) {
	const op = "open dispatcher"
	switch {
	case ep == nil:
		return nil, invalid(op, "the endpoint is nil")
	case cfg.MaxBlocked < 0 || cfg.StallTimeout < 0:
		return nil, invalid(op, "MaxBlocked and StallTimeout must not be negative")
	case cfg.ReportLoss && cfg.Handler == nil:
		return nil, invalid(op, "ReportLoss needs a Handler")
	}
	d := &Dispatcher{ep: ep}
	var err error
	if cfg.Handler != nil {
		cfg.MaxBlocked = cmp.Or(cfg.MaxBlocked, 4096)
		cfg.StallTimeout = cmp.Or(cfg.StallTimeout, 10*time.Second)
		if d.handlers, err = newRunner(ep, cfg); err != nil {
			return nil, err
		}
	}
	d.ch, err = request.OpenChannel(ep, fabric.ChannelConfig{Number: cfg.Channel, Handler: d.complete, ReportLoss: true})
	if err != nil {
		return nil, err
	}
	return d, nil
}

// Close cancels the dispatcher's operations, and closes its channel. Calls that
// it cancels return [fabric.ErrClosed]. It does not wait, and so a handler may
// call it: the Handler still gets the completion of each posted operation.
// What was sent or injected still goes, and the endpoint's Flush and Close report
// it if it is lost.
func (d *Dispatcher) Close() error {
	if !d.shut() {
		return nil
	}
	return d.ch.Close()
}

// Wait waits until no handler runs or is due, or until ctx ends. Once the endpoint
// is closed, that means that the last has returned. A handler must not call it.
func (d *Dispatcher) Wait(ctx context.Context) error {
	if d.handlers == nil {
		return nil
	}
	select {
	case <-d.handlers.whenQuiet():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// shut refuses further calls, and reports whether it was the first to do so.
func (d *Dispatcher) shut() bool {
	first := !d.closed.Swap(true)
	if d.handlers != nil {
		d.handlers.cancel()
	}
	return first
}

// complete is the channel's handler. It runs inside progress, and never blocks.
// Blocking calls do not come here: their completions go to their requests.
func (d *Dispatcher) complete(c fabric.Completion) {
	lost := c.Op == fabric.OpPeerLost
	if lost && c.Peer == fabric.AnyPeer {
		d.shut()
	}
	if d.handlers != nil && (!lost || d.handlers.cfg.ReportLoss) {
		d.handlers.add(c)
	}
}

func invalid(op, why string) error {
	return &fabric.OpError{Op: op, Err: fmt.Errorf("%w: %s", fabric.ErrInvalid, why)}
}
