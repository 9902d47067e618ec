package fabric

import (
	"context"
	"strconv"
	"time"
)

// CQConfig configures a completion queue, and with it the progress and locking
// of the endpoints bound to it.
type CQConfig struct {
	// Size is the number of unread completions at which posts that would add
	// to them get ErrAgain. When that many are errors, quiet posts do too,
	// except sends over a link that is up. So do the posts of a channel with a
	// handler, when that many errors, and at least 1024, wait for handlers.
	// Accepted operations always find room. Default 16384.
	Size int
	// ManualProgress starts no goroutine. Data then moves only in progress
	// calls: Read, Arm, Progress, Peek, Flush, Close, and any wait that blocks.
	ManualProgress bool
	// SingleGoroutine promises that calls never overlap on the queue, its
	// endpoints, and their channels, counters, regions and address vectors.
	// With ManualProgress it removes all locking.
	SingleGoroutine bool
	// Spin is how long a wait polls before it sleeps. Default 50 µs; negative
	// for not at all. It polls longer while other threads share its processor, and not
	// at all while its sleeps last far longer than this.
	Spin time.Duration
}

// A CQ is a completion queue. Several endpoints may share one.
// Implementations embed [UnsupportedCQ].
//
// Completions come in the order in which operations ended, which need not be
// the order of posting or matching: a small message overtakes a large one.
type CQ interface {
	// Read makes progress, and moves completions to into. It never blocks.
	Read(into []Completion) (int, error)
	// Wait is Read, but blocks until there is a completion. If ctx ends first
	// it returns ctx.Err().
	Wait(ctx context.Context, into []Completion) (int, error)
	// Descriptor returns a file descriptor to wait on with poll or epoll. It
	// belongs to the queue.
	Descriptor() (int, error)
	// Arm prepares the descriptor for one wait. If it returns true, the
	// descriptor becomes readable when there is something to do. If it returns
	// false, there is already: call Read, and Arm again.
	Arm() (bool, error)
	// Close fails with [ErrBusy] while an endpoint uses the queue.
	Close() error

	embedsUnsupportedCQ()
}

// An Op is the kind of a completion.
type Op uint8

// The kinds of completion.
const (
	OpSend Op = iota + 1
	OpRecv
	OpRead
	OpWrite
	OpAtomic
	// OpRemoteWrite tells the target of a write that had [WithData].
	// Context is that of the region.
	OpRemoteWrite
	// OpRelease hands back a [Multi] buffer, after all its messages. Len is the
	// number of bytes used.
	OpRelease
	// OpPeerLost tells of a link that went down, if ReportLoss was set. With
	// [PausedPeers], Len is above 0 if sends that had succeeded are not known to have
	// arrived. That counts all channels, also Expendable ones.
	OpPeerLost
	// OpReady follows a post with [NotifyReady] that was refused.
	OpReady
	// OpCollective ends a collective operation.
	OpCollective
	// OpRequest ends a round for which [Request.Notify] was called.
	OpRequest
	// OpAdd ends a [Triggered.AddAfter].
	OpAdd
	// OpConnectRequest asks for [Connector.Accept] or Reject. Len is that of the dialer's private data.
	OpConnectRequest
	// OpConnect ends a [Connector.Connect] or an Accept. Len is that of the other side's private data.
	OpConnect
	// OpShutdown tells, once, of the end of a connection whose OpConnect had succeeded. It
	// follows the ends of its operations. Err is the cause, or nil after this side's Shutdown.
	OpShutdown
)

var opNames = [...]string{
	"event", "send", "recv", "read", "write", "atomic", "remote write", "release", "peer lost", "ready", "collective", "request", "add",
	"connect request", "connect", "shutdown",
}

func (o Op) String() string {
	if int(o) < len(opNames) {
		return opNames[o]
	}
	return "op " + strconv.Itoa(int(o))
}

// A Completion is the end of an operation, or an event.
type Completion struct {
	Context uint64 // as given in the post
	Peer    Peer   // the sender, or the target
	Tag     uint64 // the message's tag
	Data    uint64 // the sender's data
	Len     int    // bytes moved
	Size    int    // the message's full length: above Len if it was truncated
	Offset  int    // where the bytes lie in a Multi buffer, or in the region for OpRemoteWrite
	Op      Op
	HasData bool  // for OpRecv, the message was sent [WithData]
	Err     error // nil, or an *OpError
}

// A Counter counts operations that end, in place of their completions. An
// operation that fails is counted as an error, and has a completion too.
// Implementations embed [UnsupportedCounter].
//
// A counter is cheap, and any number of goroutines may wait on counters. So it is
// also how a layer blocks for what is not a post: its handler calls Add, and the
// goroutine in Wait drives progress until then.
type Counter interface {
	// Value returns the counts so far. It makes no progress.
	Value() (successes, errors uint64)
	// Add adds n successes, and wakes those that wait for them.
	Add(n uint64)
	// Wait makes progress until successes and errors together reach threshold.
	// It returns nil if the successes alone do, and otherwise the latest
	// error. It returns ctx.Err() if ctx ends first, and [ErrClosed] if the
	// counter or its endpoint is closed first.
	Wait(ctx context.Context, threshold uint64) error
	// TakeErrors returns the number of errors and the latest of them, and sets
	// that number back to 0. Thresholds no longer count them.
	TakeErrors() (n uint64, latest error)
	// Close ends the waits. It is optional: an unused counter is garbage.
	Close() error

	embedsUnsupportedCounter()
}
