package engine

import (
	"cmp"
	"errors"

	"github.com/weft-fabric/weft/fabric"
)

// A report is what has gone wrong with the sends and remote accesses to one peer since a
// Flush last said so. It keeps the first error of each sort, so its size is fixed. Those
// of peers that the endpoint has forgotten share the one of AnyPeer.
type report struct {
	failed dated // an operation ended in an error
	quiet  dated // one whose caller may not be reading completions did
	lost   dated // sends that had succeeded may not have arrived
}

type dated struct {
	err error
	seq uint64
}

func (d *dated) keepOlder(other dated) {
	if other.err != nil && (d.err == nil || other.seq < d.seq) {
		*d = other
	}
}

func (r *report) merge(other *report) {
	r.failed.keepOlder(other.failed)
	r.quiet.keepOlder(other.quiet)
	r.lost.keepOlder(other.lost)
}

func (ep *endpoint) dated(err error) dated {
	ep.seq++
	return dated{err, ep.seq}
}

func (ep *endpoint) addReport(h fabric.Peer, news report) {
	if ep.knownPeer(h) == nil {
		h = fabric.AnyPeer
	}
	if ep.reports == nil {
		ep.reports = map[fabric.Peer]report{}
	}
	r := ep.reports[h]
	r.merge(&news)
	ep.reports[h] = r
}

// mergeReport follows the forgetting of a peer.
func (ep *endpoint) mergeReport(h fabric.Peer) {
	if r, ok := ep.reports[h]; ok {
		delete(ep.reports, h)
		ep.addReport(fabric.AnyPeer, r)
	}
}

// noteFailure keeps the error of an operation for the next Flush or, if Close has begun, for that.
func (ep *endpoint) noteFailure(ch *channel, h fabric.Peer, err error, quiet bool) {
	if ch.expendable {
		return
	}
	ep.undelivered(err)
	news := report{failed: ep.dated(err)}
	if quiet && ch.handler == nil {
		news.quiet = news.failed
	}
	ep.addReport(h, news)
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
		all.merge(&r)
	}
	return all
}

// takeReport returns the result of a Flush of a peer, or of all, which has seen an
// operation end in the given error, or nil.
func (ep *endpoint) takeReport(h fabric.Peer, seen error) error {
	r := ep.reports[h]
	delete(ep.reports, h)
	if h == fabric.AnyPeer {
		all := ep.allReports()
		r.merge(&all)
		ep.reports = nil
	}
	failed := cmp.Or(r.failed.err, seen)
	if failed == nil || r.lost.err == nil {
		return cmp.Or(failed, r.lost.err)
	}
	return errors.Join(failed, r.lost.err)
}

// noteUnreadFailures has Close report an inject or a quiet operation whose failure
// nobody seems to have looked for.
func (ep *endpoint) noteUnreadFailures() {
	if err := ep.allReports().quiet.err; err != nil && ep.sendCQ.errors > 0 {
		ep.undelivered(err)
	}
}

// noteLosses has Close report the lost sends that no Flush has.
func (ep *endpoint) noteLosses() {
	ep.closure.err = errors.Join(ep.closure.err, ep.allReports().lost.err)
}
