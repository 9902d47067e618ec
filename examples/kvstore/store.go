package main

import (
	"context"
	"errors"

	"github.com/weft-fabric/weft/fabric"
	_ "github.com/weft-fabric/weft/prov/auto"
)

// A ticket is all that a client needs. Both parts are secrets.
type ticket struct {
	Server fabric.Name
	Table  fabric.Handle
}

// A node is an endpoint of the best provider. Closing the domain closes it all.
type node struct {
	fabric.Domain
	addresses fabric.AddressVector
	ep        fabric.Endpoint
	request   fabric.Request // for one read at a time
}

func openNode() (*node, error) {
	infos, err := fabric.Discover(fabric.Hints{Caps: fabric.RMA | fabric.Requests})
	if err != nil {
		return nil, err
	}
	n := new(node)
	if n.Domain, err = infos[0].Open(); err != nil {
		return nil, err
	}
	cq, err := n.OpenCQ(fabric.CQConfig{})
	if err == nil {
		n.addresses, err = n.OpenAddressVector()
	}
	if err == nil {
		n.ep, err = n.OpenEndpoint(fabric.EndpointConfig{CQ: cq, Addresses: n.addresses})
	}
	if err == nil {
		n.request, err = n.ep.NewRequest()
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// publish is the server's whole part. It makes no call for any lookup.
func (n *node) publish(pairs map[string]string) (ticket, error) {
	table, err := buildTable(pairs)
	if err != nil {
		return ticket{}, err
	}
	region, err := n.ep.Register(table, fabric.RegionConfig{Access: fabric.RemoteRead})
	if err != nil {
		return ticket{}, err
	}
	return ticket{n.ep.Name(), region.Handle()}, nil
}

// lookUp finds a key with one remote read for each slot that it looks at.
func (n *node) lookUp(ctx context.Context, t ticket, key string) (string, error) {
	server, err := n.addresses.Insert(t.Server) // the same handle, and link, each time
	if err != nil {
		return "", err
	}
	return search(key, t.Table.Len()/slotSize, func(slot []byte, offset uint64) error {
		if err := n.ep.Read(slot, fabric.RMAOp{Peer: server, Region: t.Table, Offset: offset, Request: n.request}); err != nil {
			return err
		}
		_, err := n.request.Wait(ctx)
		return err
	})
}
