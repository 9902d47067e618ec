package fabric

// A Trigger holds an operation back until a counter reaches a threshold.
//
// It goes off when [Counter.Wait] would return. If the successes alone have reached
// the threshold, the operation starts. If errors were needed for that, it ends in
// [ErrNotStarted], and if the counter is closed, in [ErrClosed]. Like any failure, that
// is counted by the operation's own Counter, so it passes down a chain of triggers.
type Trigger struct {
	Counter   Counter // of the endpoint, or of its domain
	Threshold uint64
}

// An AddOp describes an addition to a counter. It has an [OpAdd] completion only if it
// fails, which the counter counts as one error, or if it has [Report].
type AddOp struct {
	Counter Counter
	Context uint64
	Flags   Flags
}

// Triggered holds the posts that wait for a [Trigger]. It is a part of [Channel], and
// needs [Triggers].
//
// With automatic progress they start with no call by the program. Those of one counter and
// endpoint start by threshold, and then in the order of posting. An operation's buffers,
// an atomic's operand included, are read when it starts, and are its own until it ends.
//
// One that has not started can be cancelled, and ends if its peer is lost or its endpoint is
// closed. Flush and Close do not wait for it. [EndpointConfig.TriggerQueue] bounds these
// posts, in place of the send queue. [Inject], [More], [NotifyReady] and [Detach] do not apply.
type Triggered interface {
	SendAfter(t Trigger, buf []byte, op SendOp) error
	ReadAfter(t Trigger, buf []byte, op RMAOp) error
	WriteAfter(t Trigger, buf []byte, op RMAOp) error
	AtomicAfter(t Trigger, operand []byte, op AtomicOp) error
	// AddAfter adds n successes to op.Counter.
	AddAfter(t Trigger, n uint64, op AddOp) error
}
