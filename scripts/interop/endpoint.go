package main

import (
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
)

// A check has a half for each of two ranks. It runs twice, with the halves swapped.
type check struct {
	name           string
	origin, target func(*node)
}

// A node is an endpoint that is linked to the other rank's.
type node struct {
	*job
	dom  fabric.Domain
	cq   fabric.CQ
	ep   fabric.Endpoint
	peer fabric.Peer
}

func checkEndpoints(j *job) {
	// With the least credit, every message and access waits for some to come back.
	leastCredit := fabric.EndpointConfig{Window: 1, Depth: 1, Announcements: 1}
	for _, config := range []fabric.EndpointConfig{{}, leastCredit} {
		var n *node
		j.run("connecting", func() { n = connect(j, config) })
		for _, c := range append(messageChecks, accessChecks...) {
			for origin := range 2 {
				half := c.target
				if j.rank == origin {
					half = c.origin
				}
				j.run(fmt.Sprintf("%s from rank %d, window %d", c.name, origin, config.Window), func() { half(n) })
			}
		}
		j.run("closing", n.close)
	}
}

// connect makes a link that rank 0 dials, and rank 1 accepts.
func connect(j *job, config fabric.EndpointConfig) *node {
	n := &node{job: j, dom: value(value(fabric.Discover(fabric.Hints{}))[0].Open())}
	n.cq = value(n.dom.OpenCQ(fabric.CQConfig{}))
	config.CQ, config.Addresses = n.cq, value(n.dom.OpenAddressVector())
	n.ep = value(n.dom.OpenEndpoint(config))
	var theirs fabric.Name
	for turn := range 2 {
		if turn == j.rank {
			j.tell(n.ep.Name())
		} else {
			j.hear(&theirs)
		}
	}
	n.peer = value(config.Addresses.Insert(theirs))
	if j.meet(); j.rank == 0 {
		must(n.ep.Send(nil, fabric.SendOp{To: n.peer}))
		n.ok(fabric.OpSend)
	} else {
		must(n.ep.Recv(nil, fabric.RecvOp{})) // a receive from one peer would dial it
		equal("the sender", n.ok(fabric.OpRecv).Peer, n.peer)
	}
	return n
}

// close has rank 0 close first, and rank 1 learn why the link went down.
func (n *node) close() {
	equal("the number of links made", n.ep.Stats().LinksMade, 1)
	if n.rank == 1 {
		must(n.ep.Recv(nil, fabric.RecvOp{From: n.peer}))
	}
	if n.meet(); n.rank == 1 {
		fails(n.next(fabric.OpRecv).Err, fabric.ErrPeerClosed)
	}
	must(n.dom.Close())
}

// next waits for a completion, which must be of this kind.
func (n *node) next(op fabric.Op) fabric.Completion {
	var c [1]fabric.Completion
	value(n.cq.Wait(n.ctx, c[:]))
	if c[0].Op != op {
		must(errors.Join(fmt.Errorf("the completion is of a %v; want a %v", c[0].Op, op), c[0].Err))
	}
	return c[0]
}

func (n *node) ok(op fabric.Op) fabric.Completion {
	c := n.next(op)
	must(c.Err)
	return c
}
