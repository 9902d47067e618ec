package engine

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/address"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// An addressVector is a table of handles, and the endpoints that use it.
type addressVector struct {
	fabric.UnsupportedAddressVector
	dom    *domain
	realm  handshake.Realm
	table  address.Vector
	closed bool // guarded by dom.mu

	mu        sync.Mutex  // nothing is called with it held
	endpoints []*endpoint // changed under both mu and dom.mu, so either lets one read
}

func (d *domain) resolver() address.Resolver { return address.Resolver{Timeout: d.cfg.ConnectTimeout} }

func (d *domain) OpenAddressVector() (fabric.AddressVector, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, failure("open address vector", fabric.ErrClosed)
	}
	av := &addressVector{dom: d, table: address.Vector{Host: address.ThisHost(), Resolver: d.resolver()}}
	d.world.random(av.realm[:])
	d.vectors = append(d.vectors, av)
	return av, nil
}

// bind has Remove tell the endpoint. The caller holds dom.mu, as for unbind.
func (av *addressVector) bind(ep *endpoint) {
	av.mu.Lock()
	defer av.mu.Unlock()
	av.endpoints = append(av.endpoints, ep)
}

func (av *addressVector) unbind(ep *endpoint) {
	av.mu.Lock()
	defer av.mu.Unlock()
	av.endpoints = without(av.endpoints, ep)
}

func (av *addressVector) Insert(name fabric.Name) (fabric.Peer, error) {
	peers, err := av.InsertContext(context.Background(), name)
	if err != nil {
		return fabric.AnyPeer, err
	}
	return peers[0], nil
}

func (av *addressVector) InsertAll(names []fabric.Name) ([]fabric.Peer, error) {
	return av.InsertContext(context.Background(), names...)
}

func (av *addressVector) InsertContext(ctx context.Context, names ...fabric.Name) ([]fabric.Peer, error) {
	peers, err := av.table.Insert(ctx, names...)
	if err != nil {
		return nil, failure("insert", err)
	}
	return peers, nil
}

func (av *addressVector) Lookup(p fabric.Peer) (fabric.Name, error) {
	e, err := av.table.Lookup(p)
	if err != nil {
		return fabric.Name{}, &fabric.OpError{Op: "look up", Peer: p, Err: err}
	}
	return e.Name, nil
}

func (av *addressVector) Remove(p fabric.Peer) error {
	if err := av.table.Remove(p, av.removeFromEndpoints); err != nil {
		return &fabric.OpError{Op: "remove", Peer: p, Err: err}
	}
	return nil
}

func (av *addressVector) removeFromEndpoints(p fabric.Peer) {
	av.mu.Lock()
	endpoints := slices.Clone(av.endpoints)
	av.mu.Unlock()
	for _, ep := range endpoints {
		ep.removePeer(p)
	}
}

func (av *addressVector) Close() error {
	av.dom.mu.Lock()
	defer av.dom.mu.Unlock()
	if len(av.endpoints) > 0 {
		return failure("close address vector", fmt.Errorf("%w: close its endpoints first", fabric.ErrBusy))
	}
	if err := av.table.Close(); err != nil {
		return failure("close address vector", err)
	}
	av.closed = true
	av.dom.vectors = without(av.dom.vectors, av)
	return nil
}
