// Package request gives a layer [fabric.Request] and [fabric.Detach] over any
// provider. For one that lacks them, an adapter builds them from a handler, a
// counter and [fabric.NotifyReady].
//
// The adapter cannot make a provider's queues longer. A post that names a request
// still needs a place in one, and waits in the adapter until then, where Flush and
// the endpoint's Close do not see it. A wrong argument in such a post is found
// only when its turn comes, and goes to its request. [fabric.Transmitted] acts as
// Delivered, [fabric.Guarded] costs a copy, and [fabric.Discard] is refused.
package request

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
)

// The adapter names its posts to the provider with contexts that have these top
// 16 bits. It refuses such a context in a post whose completion goes to the handler.
const (
	idPrefix uint64 = 0xada9 << 48
	idMask   uint64 = 0xffff << 48
)

const (
	maxSpare    = 256      // posts kept for reuse
	maxKeptCopy = 64 << 10 // bytes kept with each
)

// OpenChannel opens a channel on which requests work. That is the provider's own
// channel if it has them.
func OpenChannel(ep fabric.Endpoint, cfg fabric.ChannelConfig) (fabric.Channel, error) {
	if cfg.Handler == nil {
		return ep.OpenChannel(cfg) // which says what is wrong
	}
	a := &adapter{ep: ep, cfg: cfg}
	a.mu.Lock()
	defer a.mu.Unlock()
	cfg.Handler, cfg.ReportLoss = a.handle, true
	ch, err := ep.OpenChannel(cfg)
	if err != nil {
		return nil, err
	}
	if _, err := ch.NewRequest(); err == nil {
		a.bypassed.Store(true)
		return ch, nil
	}
	a.Channel = ch
	a.forget()
	return a, nil
}

// Adapted reports whether a channel from [OpenChannel] is that of a provider which has
// only the calls and flags of the first release.
func Adapted(ch fabric.Channel) bool {
	_, adapted := ch.(*adapter)
	return adapted
}

// An adapter adds requests to a channel that has none.
type adapter struct {
	fabric.Channel
	ep       fabric.Endpoint
	cfg      fabric.ChannelConfig
	bypassed atomic.Bool // the provider has requests, so only handle is in use

	mu        sync.Mutex // held across posts and cancels, never across progress or the handler
	closed    bool
	lastID    uint64
	byID      map[uint64]*post // the posts that a request waits for
	byContext map[uint64]list  // the same, by the caller's context
	flooded   bool             // byID has held more than maxSpare
	spare     []*post
	// queues has an entry for each of the provider's queues that owes an OpReady:
	// that of a peer, or with AnyPeer that of the receives.
	queues map[fabric.Peer]*queue
	due    []fabric.Completion // for the handler, when the provider takes no more Posts
}

// A queue holds the posts that wait for room in one of the provider's queues.
type queue struct {
	waiting list
	notify  bool // a post with NotifyReady and no request was refused
}

// forget makes new maps, since a map never gives back the memory of a flood.
func (a *adapter) forget() {
	a.byID, a.byContext, a.flooded = map[uint64]*post{}, map[uint64]list{}, false
	if len(a.queues) == 0 {
		a.queues = map[fabric.Peer]*queue{}
	}
}

func (a *adapter) OffloadBarrier(cfg fabric.BarrierConfig) (fabric.Barrier, error) {
	if offloader, ok := a.Channel.(fabric.BarrierOffloader); ok {
		return offloader.OffloadBarrier(cfg)
	}
	return nil, &fabric.OpError{Op: "offload barrier", Err: fabric.ErrNotSupported}
}

// submit is every kind of post.
func (a *adapter) submit(op *operation, named fabric.Request) error {
	r, err := a.check(op, named)
	if err != nil {
		return op.failure(err)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return op.failure(fabric.ErrClosed)
	}
	if r == nil || op.flags&fabric.Detach != 0 {
		err = a.tryInOrder(op, op.context, r != nil)
		if r == nil || !errors.Is(err, fabric.ErrAgain) {
			return err
		}
	}

	p := a.newPost(op, r)
	if p.flags&fabric.Guarded != 0 {
		p.guard()
	}
	if !p.detached() {
		// The provider's inject has no completion, so this is a plain post of a copy.
		if p.flags&fabric.Inject != 0 {
			p.copyPayload()
		}
		p.flags &^= fabric.Inject | fabric.Report
		err = a.tryInOrder(&p.operation, p.id, true)
	}
	if errors.Is(err, fabric.ErrAgain) {
		p.keepArguments()
		p.queue = a.queues[p.queueKey()]
		p.queue.waiting.push(p, inQueue)
	} else if err != nil {
		a.recycle(p)
		return err
	}
	a.track(p)
	return nil
}

func (a *adapter) check(op *operation, named fabric.Request) (*request, error) {
	r, _ := named.(*request)
	detach := op.flags&fabric.Detach != 0
	var why string
	switch {
	case op.flags&fabric.Discard != 0:
		return nil, fmt.Errorf("%w: Discard needs a provider with the capability %v", fabric.ErrNotSupported, fabric.PausedPeers)
	case named != nil && (r == nil || r.adapter != a):
		why = "the Request is not from this channel"
	case r == nil && detach:
		why = "Detach needs a Request"
	case op.flags&fabric.Guarded != 0 && (r == nil || detach || op.kind != fabric.OpRecv):
		why = "Guarded is for a Recv, needs a Request, and excludes Detach"
	case r != nil && !detach && (op.counter != nil || op.flags&(fabric.Quiet|fabric.Multi) != 0):
		why = "a post with a Request cannot be Quiet or Multi, or have a Counter"
	case (r == nil || detach) && op.context&idMask == idPrefix:
		why = fmt.Sprintf("the Context %#x is reserved", op.context)
	default:
		return r, nil
	}
	return nil, fmt.Errorf("%w: %s", fabric.ErrInvalid, why)
}

// tryInOrder hands op to the provider, unless earlier posts wait for the same queue.
func (a *adapter) tryInOrder(op *operation, context uint64, willWait bool) error {
	q := a.queues[op.queueKey()]
	err := fabric.ErrAgain
	if q == nil || q.waiting.first == nil {
		err = op.postTo(a.Channel, context, willWait)
	}
	if errors.Is(err, fabric.ErrAgain) && (willWait || op.flags&fabric.NotifyReady != 0) {
		if q == nil {
			q = new(queue)
			a.queues[op.queueKey()] = q
		}
		q.notify = q.notify || !willWait
	}
	return err
}

// retry posts what waits for a queue, as far as there is room. It reports whether
// the handler is owed an OpReady now.
func (a *adapter) retry(key fabric.Peer) bool {
	q := a.queues[key]
	if q == nil {
		return false
	}
	for p := q.waiting.first; p != nil; p = q.waiting.first {
		context := p.id
		if p.detached() {
			context = p.context
		}
		err := p.postTo(a.Channel, context, true)
		switch {
		case errors.Is(err, fabric.ErrAgain):
			return false
		case p.detached() && p.counter == nil && errors.Is(err, fabric.ErrBadPeer):
			// Trouble with a peer goes to the handler. A counter could not be told of it.
			a.raise(p.failed(err))
			a.release(p)
		case err != nil:
			a.end(p, p.failed(err))
		case p.detached():
			a.release(p)
		default:
			p.leaveQueue()
		}
	}
	delete(a.queues, key)
	return q.notify
}

// handle is the handler of the provider's channel.
func (a *adapter) handle(c fabric.Completion) {
	forward := c.Op != fabric.OpPeerLost || a.cfg.ReportLoss
	var due []fabric.Completion
	if !a.bypassed.Load() {
		a.mu.Lock()
		forward = !a.consume(c) && forward
		due, a.due = a.due, nil
		a.mu.Unlock()
	}
	for _, c := range due {
		a.cfg.Handler(c)
	}
	if forward {
		a.cfg.Handler(c)
	}
}

// consume acts on a completion, and reports whether it was for the adapter alone.
func (a *adapter) consume(c fabric.Completion) bool {
	switch c.Op {
	case fabric.OpReady:
		if c.Peer != fabric.AnyPeer {
			return !a.retry(c.Peer)
		}
		owed := false
		for key := range a.queues { // a provider need not say which queue has room
			owed = a.retry(key) || owed
		}
		return !owed
	case fabric.OpPeerLost:
		if c.Peer == fabric.AnyPeer {
			a.shut(fabric.ErrClosed)
		} else if a.retry(c.Peer) {
			a.raise(fabric.Completion{Op: fabric.OpReady, Peer: c.Peer})
		}
	case fabric.OpSend, fabric.OpRecv, fabric.OpRead, fabric.OpWrite, fabric.OpAtomic:
		if p := a.byID[c.Context]; p != nil {
			c.Context = p.context
			a.end(p, c)
			return true
		}
	default:
	}
	return false
}

// raise gives the handler a completion of the adapter's own.
func (a *adapter) raise(c fabric.Completion) {
	if a.Post(c) != nil {
		a.due = append(a.due, c)
	}
}

func (a *adapter) Cancel(context uint64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	posts := a.byContext[context]
	a.cancelAll(posts, inContext)
	err := error(&fabric.OpError{Op: "cancel", Err: fabric.ErrNotFound})
	if context&idMask != idPrefix {
		err = a.Channel.Cancel(context)
	}
	if posts.first != nil && errors.Is(err, fabric.ErrNotFound) {
		return nil
	}
	return err
}

// cancelAll goes from the newest post to the oldest, so that the end of one never
// starts another.
func (a *adapter) cancelAll(posts list, kind listKind) {
	for p := posts.last; p != nil; {
		older := p.links[kind].prev
		if p.queue != nil {
			a.end(p, p.failed(p.failure(fabric.ErrCanceled)))
		} else {
			_ = a.Channel.Cancel(p.id) // fails only if the post is ending anyway
		}
		p = older
	}
}

func (a *adapter) Close() error {
	a.mu.Lock()
	a.shut(fabric.ErrCanceled)
	a.mu.Unlock()
	return a.Channel.Close()
}

// shut refuses new posts, and ends those that wait for room.
func (a *adapter) shut(cause error) {
	a.closed = true
	for _, q := range a.queues {
		for p := q.waiting.first; p != nil; p = q.waiting.first {
			a.end(p, p.failed(p.failure(cause)))
		}
	}
}

func (a *adapter) newPost(op *operation, r *request) *post {
	var p *post
	if last := len(a.spare) - 1; last >= 0 {
		p, a.spare = a.spare[last], a.spare[:last]
	} else {
		p = new(post)
	}
	a.lastID++
	p.operation, p.request, p.id = *op, r, idPrefix|a.lastID&^idMask
	return p
}

func (a *adapter) recycle(p *post) {
	if cap(p.copied) > maxKeptCopy {
		p.copied = nil
	}
	*p = post{copied: p.copied[:0], pieces: p.pieces[:0]}
	if len(a.spare) < maxSpare {
		a.spare = append(a.spare, p)
	}
}

// track adds an accepted post to its request's round.
func (a *adapter) track(p *post) {
	a.byID[p.id] = p
	a.flooded = a.flooded || len(a.byID) > maxSpare
	same := a.byContext[p.context]
	same.push(p, inContext)
	a.byContext[p.context] = same
	p.request.add(p)
}

// end gives a post's completion to its request.
func (a *adapter) end(p *post, c fabric.Completion) {
	if p.guarded {
		p.unguard(&c)
	}
	p.request.results = append(p.request.results, c)
	a.release(p)
}

// release undoes track.
func (a *adapter) release(p *post) {
	p.leaveQueue()
	same := a.byContext[p.context]
	same.remove(p, inContext)
	if same.first == nil {
		delete(a.byContext, p.context)
	} else {
		a.byContext[p.context] = same
	}
	delete(a.byID, p.id)
	if a.flooded && len(a.byID) == 0 {
		a.forget()
	}
	p.request.remove(p)
	a.recycle(p)
}
