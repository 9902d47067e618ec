package engine

import (
	"slices"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A dialer can claim only the addresses that it knows it has, and it may have been inserted
// by another: a translated one, or that of a host name. So if it proves the secret of some
// inserted well-known names and claims none, this side makes inquiries. It dials each of
// those names as far as the challenge, which tells what instance is there, and the dialer
// waits for that. A dialer that is recognised only later changes its handle: see merge.go.

const (
	inquiryWait  = time.Second     // of the dialer
	inquiryTime  = 2 * time.Second // for one name
	maxInquiries = 32              // under way at once
)

// inquiries are those of one endpoint.
type inquiries struct {
	byPeer  map[fabric.Peer]*inquiry // nil while it waits for its turn
	queue   []fabric.Peer
	running []*inquiry
	waiting []*Conn
}

type inquiry struct {
	*search
	deadline *progress.Timer
}

// inquireAbout has a dialer that has proved itself wait, if inquiries may tell who it is.
func (ep *endpoint) inquireAbout(c *Conn) bool {
	q := &ep.setup.inquiries
	suspects := slices.DeleteFunc(ep.av.table.Suspects(c.admission.applicant.Credential), func(h fabric.Peer) bool {
		e, _ := ep.av.table.Lookup(h)
		l := ep.linkOf(h)
		return l != nil && l.up && l.err == nil || ep.isSelf(e)
	})
	if len(suspects) == 0 || ep.closing {
		return false
	}
	if q.byPeer == nil {
		q.byPeer = map[fabric.Peer]*inquiry{}
	}
	for _, h := range suspects {
		if _, known := q.byPeer[h]; !known {
			q.byPeer[h], q.queue = nil, append(q.queue, h)
		}
	}
	c.state, c.admission.inquiring, q.waiting = connWaiting, true, append(q.waiting, c)
	c.timer.Reset(inquiryWait)
	ep.loop.Later(ep.advanceInquiries)
	return true
}

// advanceInquiries starts those whose turn has come. When all have ended, nobody waits any longer.
func (ep *endpoint) advanceInquiries() {
	q := &ep.setup.inquiries
	for len(q.queue) > 0 && len(q.running) < maxInquiries {
		h := q.queue[0]
		q.queue = q.queue[1:]
		e, err := ep.av.table.Lookup(h)
		if err != nil {
			delete(q.byPeer, h)
			continue
		}
		i := &inquiry{ep.newSearch(h, e, inquiryTime), ep.loop.NewTimer(func() { ep.endInquiry(h) })}
		q.byPeer[h], q.running = i, append(q.running, i)
		i.deadline.Reset(inquiryTime)
		i.advance()
	}
	if len(q.running) == 0 {
		for _, c := range slices.Clone(q.waiting) {
			c.resolve()
		}
	}
}

func (ep *endpoint) endInquiry(h fabric.Peer) {
	q := &ep.setup.inquiries
	i := q.byPeer[h]
	i.stop()
	i.deadline.Stop()
	delete(q.byPeer, h)
	q.running = without(q.running, i)
	ep.loop.Later(ep.advanceInquiries)
}

func (ep *endpoint) stopInquiries() {
	q := &ep.setup.inquiries
	for len(q.running) > 0 {
		ep.endInquiry(q.running[0].peer)
	}
	q.byPeer, q.queue = nil, nil
}

// stopInquiring does nothing unless an accepted connection waits for inquiries.
func (c *Conn) stopInquiring() {
	if q := &c.host.ep.setup.inquiries; c.admission.inquiring {
		c.admission.inquiring, q.waiting = false, without(q.waiting, c)
	}
}

// found follows the challenge on a connection that was dialed for h. It reports whether
// that endpoint is here already as a stranger, which will then become h.
func (ep *endpoint) found(h fabric.Peer, instance handshake.Instance) (asStranger bool) {
	for _, stranger := range ep.av.table.Found(h, instance) {
		if s := ep.knownPeer(stranger); s != nil && s.mergedInto == nil {
			asStranger = true
			ep.loop.Later(func() { ep.merge(s, h) })
			break
		}
	}
	return asStranger
}

// admitRecognized ends the wait of the dialers that say they are this instance.
func (ep *endpoint) admitRecognized(instance handshake.Instance) {
	for _, c := range slices.Clone(ep.setup.inquiries.waiting) {
		if a := c.admission; a != nil && a.inquiring && a.applicant.Instance == instance {
			c.resolve()
		}
	}
}
