package engine

import (
	"cmp"
	"errors"

	"github.com/weft-fabric/weft/fabric"
)

// A report is what has gone wrong with the sends and remote accesses to one peer, and has
// not reached the program: by a Flush, by a request, or by its reading of the CQ. It keeps
// the first error of each sort, so its size is fixed. Peers that the endpoint has
// forgotten share the report of AnyPeer.
type report struct {
	failed news // an operation ended in an error
	quiet  news // an inject did, or another whose caller may never read the CQ
	lost   news // sends that had succeeded may not have arrived
}

type news struct {
	err error
	seq uint64
	// If there is a queue, the program knows once it has read so many errors from that.
	queue *queue
	read  uint64
}

// newsIn is an error that the last failed completion in q tells of too. With nil, none does.
func (ep *endpoint) newsIn(q *queue, err error) news {
	ep.seq++
	n := news{err: err, seq: ep.seq, queue: q}
	if q != nil {
		n.read = q.errorsRead + uint64(q.errors)
	}
	return n
}

// unknown returns the error, unless the program knows of it.
func (n news) unknown() error {
	if n.queue != nil && n.queue.errorsRead >= n.read {
		return nil
	}
	return n.err
}

// merge keeps the older error, for as long as either is unknown.
func (n *news) merge(other news) {
	switch {
	case other.unknown() == nil:
		return
	case n.unknown() == nil:
		*n = other
	case other.seq < n.seq:
		n.err, n.seq = other.err, other.seq
	}
	n.read = max(n.read, other.read)
	if n.queue != other.queue {
		n.queue = nil
	}
}

func (r *report) merge(other report) {
	r.failed.merge(other.failed)
	r.quiet.merge(other.quiet)
	r.lost.merge(other.lost)
}

func (ep *endpoint) addReport(h fabric.Peer, more report) {
	if ep.knownPeer(h) == nil {
		h = fabric.AnyPeer
	}
	if ep.reports == nil {
		ep.reports = map[fabric.Peer]report{}
	}
	r := ep.reports[h]
	r.merge(more)
	ep.reports[h] = r
}

// mergeReport follows the forgetting of a peer.
func (ep *endpoint) mergeReport(h fabric.Peer) {
	if r, ok := ep.reports[h]; ok {
		delete(ep.reports, h)
		ep.addReport(fabric.AnyPeer, r)
	}
}

// noteFailure follows the completion of an operation that has failed. It keeps the error
// for the next Flush or, if Close has begun, for that.
func (ep *endpoint) noteFailure(ch *channel, h fabric.Peer, err error, quiet bool) {
	if ch.expendable {
		return
	}
	ep.undelivered(err)
	r := report{failed: ep.newsIn(ch.sendCQ, err)}
	if quiet && ch.handler == nil {
		r.quiet = r.failed
	}
	ep.addReport(h, r)
}

// forFlush is what a Flush that waits for one of the channel's operations makes of its error.
func (ch *channel) forFlush(err error) error {
	if ch.expendable {
		return nil
	}
	return err
}

func (ep *endpoint) allReports() (all report) {
	for _, r := range ep.reports {
		all.merge(r)
	}
	return all
}

// takeReport returns the result of a Flush of a peer, or of all, which has seen an
// operation end in the given error, or nil.
func (ep *endpoint) takeReport(h fabric.Peer, seen error) error {
	r := ep.reports[h]
	delete(ep.reports, h)
	if h == fabric.AnyPeer {
		r.merge(ep.allReports())
		ep.reports = nil
	}
	failed, lost := cmp.Or(r.failed.unknown(), seen), r.lost.unknown()
	if failed == nil || lost == nil {
		return cmp.Or(failed, lost)
	}
	return errors.Join(failed, lost)
}

// noteUnreadFailures has Close report those of injects, which had seemed to succeed.
func (ep *endpoint) noteUnreadFailures() {
	if err := ep.allReports().quiet.unknown(); err != nil {
		ep.undelivered(err)
	}
}

// noteLosses has Close report the lost sends that the program does not know of.
func (ep *endpoint) noteLosses() {
	ep.closure.err = errors.Join(ep.closure.err, ep.allReports().lost.unknown())
}
