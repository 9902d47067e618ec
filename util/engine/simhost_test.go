package engine

import (
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// A simHost is an endpoint on a simNet, with a domain of its own.
type simHost struct {
	dom       fabric.Domain
	cq        *cq
	cqs       []*cq // that one, and the RecvCQ if there is one
	av        *addressVector
	ep        *endpoint
	port      *simPort
	poller    *simPoller
	scheduler *simScheduler
}

// host opens an endpoint with one CQ, or with a second as its RecvCQ.
func (n *simNet) host(dc fabric.DomainConfig, ec fabric.EndpointConfig, queues ...fabric.CQConfig) *simHost {
	h := &simHost{scheduler: &simScheduler{net: n, threads: n.threads}}
	p := &provider{name: "sim", transports: []Transport{n}, world: world{h.scheduler, n.random}}
	var err error
	h.dom, err = p.Open(dc)
	check(err)
	for _, qc := range queues {
		q, err := h.dom.OpenCQ(qc)
		check(err)
		h.cqs = append(h.cqs, q.(*cq))
	}
	h.cq, ec.CQ = h.cqs[0], h.cqs[0]
	if len(queues) > 1 {
		ec.RecvCQ = h.cqs[1]
	}
	ec.Addresses, err = h.dom.OpenAddressVector()
	check(err)
	h.av = ec.Addresses.(*addressVector)
	h.av.table.Host = [8]byte{1}
	ep, err := h.dom.OpenEndpoint(ec)
	check(err)
	h.ep = ep.(*endpoint)
	h.port = h.ep.hosts[0].port.(interface{ plain() *simPort }).plain()
	h.poller = h.ep.loop.Poller().(*simPoller)
	h.poller.port = h.port
	return h
}

// kill ends the host as the death of its process would.
func (h *simHost) kill() {
	h.scheduler.killTasks()
	for _, w := range h.port.wires {
		w.cut()
		w.closed = true
	}
	h.port.wires = nil
	_ = h.port.Close()
	h.abandon()
}

// abandon frees the descriptors of a host whose endpoint may still be open.
func (h *simHost) abandon() {
	for _, c := range h.cqs {
		q := c.state.Load()
		if q.descriptor != nil {
			q.descriptor.Close()
		}
		c.users, q.closed, q.descriptor = 0, true, nil
	}
	if !h.ep.loop.Closed() {
		h.ep.loop.Close()
	}
}

func (h *simHost) hasCompletions() bool {
	return slices.ContainsFunc(h.cqs, func(c *cq) bool { return c.state.Load().done.Len() > 0 })
}

// hasOwnWork reports whether the loop has work that no link will bring.
func (h *simHost) hasOwnWork() bool {
	return h.ep.loop.HasDeferred() || h.ep.self != nil && !h.ep.self.port.Arm()
}
