package address

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// A well-known name is only a way to an endpoint. That endpoint may not know it, if the
// address is translated, and the name's host may move. This file follows both.

// A wellKnownIndex finds the slots of well-known names.
type wellKnownIndex struct {
	byName   map[fabric.Name]uint32
	bySecret map[handshake.Secret]map[uint32]handshake.Instance // what a dial last found there, or zero
	found    map[handshake.Instance]uint32
}

func (x *wellKnownIndex) add(i uint32, e Entry) {
	if x.byName == nil {
		*x = wellKnownIndex{map[fabric.Name]uint32{}, map[handshake.Secret]map[uint32]handshake.Instance{}, map[handshake.Instance]uint32{}}
	}
	if x.bySecret[e.secret()] == nil {
		x.bySecret[e.secret()] = map[uint32]handshake.Instance{}
	}
	x.byName[e.Name], x.bySecret[e.secret()][i] = i, handshake.Instance{}
}

func (x *wellKnownIndex) remove(i uint32, e Entry) {
	slots := x.bySecret[e.secret()]
	delete(x.byName, e.Name)
	delete(x.found, slots[i])
	if delete(slots, i); len(slots) == 0 {
		delete(x.bySecret, e.secret())
	}
}

// Suspects returns the inserted well-known names that a dialer may have without knowing
// it, since it proves their secret. There are none if Identify knows it already.
func (v *Vector) Suspects(cred handshake.Credential) (peers []fabric.Peer) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if _, known := v.insertedAs(cred); known || cred.Alias {
		return nil
	}
	for secret, slots := range v.wellKnown.bySecret {
		if cred.Proves(secret) {
			for i := range slots {
				peers = append(peers, v.handle(i))
			}
		}
	}
	slices.Sort(peers)
	return peers
}

// Found notes the endpoint that a dial to a well-known name has reached. It returns the
// strangers, newest first, that say they are that endpoint and prove the name's secret.
func (v *Vector) Found(p fabric.Peer, instance handshake.Instance) (strangers []fabric.Peer) {
	v.mu.Lock()
	defer v.mu.Unlock()
	s, x := v.find(p), &v.wellKnown
	if s == nil || s.resolved == nil || instance == (handshake.Instance{}) {
		return nil
	}
	slots := x.bySecret[s.secret()]
	delete(x.found, slots[Slot(p)])
	slots[Slot(p)] = handshake.Instance{}
	if _, taken := x.found[instance]; !taken { // under two names, it goes by the first
		slots[Slot(p)], x.found[instance] = instance, Slot(p)
	}
	for c := v.strangers.newest[instance.Claim()]; c != nil; c = c.older {
		if c.stranger.proves(s.Entry) {
			strangers = append(strangers, v.handle(c.stranger.slot))
		}
	}
	return strangers
}

// Retire keeps a stranger's handle from later dialers and inserts, now that it stands for an inserted name.
func (v *Vector) Retire(p fabric.Peer) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if s := v.find(p); s != nil && s.stranger != nil {
		v.strangers.retire(s.stranger)
	}
}

// A Lookup resolves a host name in the background.
type Lookup struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

// Result reports whether the look-up has ended and, if so, how.
func (l *Lookup) Result() (done bool, err error) {
	select {
	case <-l.done:
		return true, l.err
	default:
		return false, nil
	}
}

// lookups are those under way.
type lookups struct {
	byPeer  map[fabric.Peer]*Lookup
	running sync.WaitGroup
}

// HasHostName reports whether the entry's addresses came from a look-up.
func (e Entry) HasHostName() bool {
	_, err := netip.ParseAddrPort(e.Name.Parts().WellKnown)
	return e.resolved != nil && err != nil
}

// LookAgain starts to renew the addresses of a handle, unless that is under way. If
// it fails they stay as they are. It returns nil for a stale handle.
func (v *Vector) LookAgain(p fabric.Peer) *Lookup {
	v.mu.Lock()
	defer v.mu.Unlock()
	s, all := v.find(p), &v.lookups
	if s == nil || v.closed || all.byPeer[p] != nil {
		return all.byPeer[p]
	}
	if all.byPeer == nil {
		all.byPeer = map[fabric.Peer]*Lookup{}
	}
	ctx, cancel := context.WithCancel(context.Background())
	l, name := &Lookup{cancel: cancel, done: make(chan struct{})}, s.Name
	all.byPeer[p] = l
	all.running.Go(func() {
		defer cancel()
		defer close(l.done)
		e, err := v.Resolver.entryFor(ctx, name)
		v.mu.Lock()
		defer v.mu.Unlock()
		delete(all.byPeer, p)
		if l.err = err; err == nil && v.find(p) != nil {
			v.move(Slot(p), e)
		}
	})
	return l
}

// move gives an inserted name new addresses.
func (v *Vector) move(i uint32, e Entry) {
	v.dropClaim(i)
	v.slots[i].Entry = e
	if _, taken := v.inserted[v.Claim(e)]; !taken {
		v.inserted[v.Claim(e)] = i
	}
}

// dropClaim leaves a claim alone that another name had before this one moved to its address.
func (v *Vector) dropClaim(i uint32) {
	if claim := v.Claim(v.slots[i].Entry); v.inserted[claim] == i {
		delete(v.inserted, claim)
	}
}
