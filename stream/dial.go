package stream

import (
	"context"
	"net"
	"net/netip"

	"github.com/weft-fabric/weft/fabric"
)

// Dial connects to a host:port, or to the text form of an endpoint's name. The
// connection is a [*Conn]. ctx bounds the dial, and not the connection. As in
// package net, an empty or unspecified host means this one.
//
// A mux with no listener refuses. An endpoint with no mux on the same channel
// does not answer until it has one.
func (m *Mux) Dial(ctx context.Context, address string) (net.Conn, error) {
	if host, port, err := net.SplitHostPort(address); err == nil {
		if ip, _ := netip.ParseAddr(host); host == "" || ip.IsUnspecified() {
			address = net.JoinHostPort("localhost", port)
		}
	}
	address, err := numericPort(ctx, address)
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	name, err := fabric.ParseName(address)
	if err != nil {
		return nil, opError("dial", nil, nil, err)
	}
	if key := m.key(); key != "" {
		name = name.WithKey(key)
	}
	c, err := m.dialAround(ctx, name)
	if err != nil {
		return nil, opError("dial", nil, Addr{Name: name}, err)
	}
	return c, nil
}

func (m *Mux) dial(ctx context.Context, name fabric.Name) (*Conn, error) {
	peer, err := m.insert(ctx, name)
	m.mu.Lock()
	defer m.unlockAndFlush()
	if m.closed || m.dead != nil {
		if err == nil {
			go m.abandonInsert(peer)
		}
		return nil, net.ErrClosed
	}
	if err != nil {
		return nil, err
	}
	r := m.keepInsert(peer)
	c := m.newConn(r, m.nextID())
	c.owe(kindOpen)

	stop := context.AfterFunc(ctx, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		c.reader.wake()
	})
	defer stop()
	for !c.accepted {
		switch {
		case c.closed:
			return nil, net.ErrClosed
		case c.readErr != nil:
			return nil, c.readErr
		case ctx.Err() != nil:
			c.abort(ctx.Err())
		default:
			m.wait(&c.reader)
		}
	}
	c.locate(name)
	m.users++
	return c, nil
}

// keepInsert gives an insert to the peer's remote, which holds at most one.
func (m *Mux) keepInsert(peer fabric.Peer) *remote {
	r := m.remote(peer)
	if r.inserted {
		m.uninsert(peer) // not the last insert, so this only counts
	}
	r.inserted = true
	return r
}

// abandonInsert undoes the insert of a dial that gave up. That may end the link,
// so it is put off if the peer has connections.
func (m *Mux) abandonInsert(peer fabric.Peer) {
	m.mu.Lock()
	used := m.remotes[peer] != nil
	if used {
		m.keepInsert(peer)
	}
	m.mu.Unlock()
	if !used {
		m.uninsert(peer)
	}
}

// insert is av.Insert, whose lookup of a host cannot be interrupted.
func (m *Mux) insert(ctx context.Context, name fabric.Name) (fabric.Peer, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	var peer fabric.Peer
	done := make(chan error)
	go func() {
		var err error
		peer, err = m.av.Insert(name)
		select {
		case done <- err:
		case <-ctx.Done():
			if err == nil {
				m.abandonInsert(peer)
			}
		}
	}()
	select {
	case err := <-done:
		return peer, err
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}
