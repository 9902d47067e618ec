package fabric

import "context"

// A Request collects the ends of the posts that name it, for the goroutine that
// waits for them. It comes from [Channel.NewRequest], serves that channel, and is
// used again and again. Implementations embed [UnsupportedRequest].
//
// A post that names a request is never refused with [ErrAgain], and takes no
// place in a queue or a CQ: its caller bounds the number of such posts. Its
// completion, good or bad, goes to the request and nowhere else. It cannot be
// Quiet or Multi, or have a Counter. [Detach] changes these rules.
//
// The posts from one Wait to the next are a round. One goroutine at a time makes
// them and waits, but any may call Cancel and Done, and Ended
// while no Wait is running. A request needs no closing.
type Request interface {
	// Wait makes progress until the round has ended, and returns its completions,
	// in the order of ending, and the first of their errors. The slice is valid
	// until the next post or Wait. If the round has ended already, Wait takes no
	// lock and makes no progress, so a handler may call it then.
	//
	// If ctx ends first, Wait cancels the round and still waits for its end, so
	// the buffers are always the caller's again. It then returns ctx.Err() in
	// place of an [ErrCanceled], and joined to an [ErrUnconfirmed].
	Wait(ctx context.Context) ([]Completion, error)
	// Await makes progress until the round has ended, and leaves the completions
	// for Wait. If ctx ends first it returns ctx.Err(), and the round goes on.
	Await(ctx context.Context) error
	// Done reports whether the round has ended. It makes no progress.
	Done() bool
	// Ended appends the round's completions so far, and leaves them for Wait. It makes
	// no progress.
	Ended(to []Completion) []Completion
	// Cancel asks that the posts which have not ended do so soon, by the rules of
	// [Channel.Cancel]. It has no effect on later posts. A receive that it stops is
	// no failure: it allocates nothing, and [Stats] does not count it.
	Cancel()
	// Notify asks for one [OpRequest] completion with this context on the channel
	// when the round has ended, in place of a goroutine that waits. Make no more
	// posts until the round has ended and Wait has been called. A second Notify before
	// the round's end only replaces the context.
	Notify(context uint64)

	embedsUnsupportedRequest()
}
