package main

import (
	"errors"
	"time"

	"github.com/weft-fabric/weft/fabric"
	_ "github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/util/dispatch"
)

// A request's tag is its number, and its reply has that with replyBit. Both are JSON.
const (
	replyBit = 1 << 63
	// tagGoAway asks a client to make its next calls to whoever has the address now.
	tagGoAway = 0

	maxMessage = 8 << 10
)

type request struct {
	Procedure string        // empty in a client's greeting
	Left      time.Duration // until the deadline, since clocks differ
	Input     []byte
	Bulk      fabric.Handle `json:",omitzero"`
}

type reply struct {
	Output []byte
	Error  string
	Late   bool // the deadline passed
}

// A node is an endpoint in a domain of its own, with blocking calls.
type node struct {
	*dispatch.Dispatcher
	domain fabric.Domain
	av     fabric.AddressVector
	ep     fabric.Endpoint
}

func openNode(hints fabric.Hints, ec fabric.EndpointConfig, dc dispatch.Config) (n node, err error) {
	hints.Caps |= fabric.RMA | fabric.PausedPeers | fabric.DialOnly | fabric.Operations
	infos, err := fabric.Discover(hints)
	if err != nil {
		return n, err
	}
	if n.domain, err = infos[0].Open(); err != nil {
		return n, err
	}
	if ec.CQ, err = n.domain.OpenCQ(fabric.CQConfig{}); err == nil {
		n.av, err = n.domain.OpenAddressVector()
	}
	ec.Addresses = n.av
	if err == nil {
		n.ep, err = n.domain.OpenEndpoint(ec)
	}
	if err == nil {
		n.Dispatcher, err = dispatch.New(n.ep, dc)
	}
	if err != nil {
		err = errors.Join(err, n.domain.Close())
	}
	return n, err
}

// close reports nothing: each caller knows by its reply what has arrived.
func (n node) close() { _, _ = n.Close(), n.domain.Close() }
