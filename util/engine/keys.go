package engine

import (
	"net/netip"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

func (ep *endpoint) SetKeys(key string, others ...string) error {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	switch {
	case ep.closing:
		return failure("set keys", fabric.ErrClosed)
	case ep.cfg.Listen == "":
		return failure("set keys", invalid("a key needs Listen: an ephemeral name has a secret of its own"))
	}
	if err := atMost("the number of other keys", len(others), handshake.MaxOthers); err != nil {
		return failure("set keys", err)
	}
	ep.useKeys(ep.Name(), key, others)
	if ep.datagrams != nil {
		ep.datagrams.named()
	}
	return nil
}

// useKeys has a well-known endpoint answer to each key, at each of its addresses.
func (ep *endpoint) useKeys(name fabric.Name, key string, others []string) {
	name = name.WithKey(key)
	ep.name.Store(&name)
	id := &ep.identity
	id.Secret, id.Others, id.Claims = name.Parts().Secret, nil, nil
	for _, other := range others {
		id.Others = append(id.Others, name.WithKey(other).Parts().Secret)
	}
	for _, a := range ep.answersAt {
		addr, err := netip.ParseAddrPort(a.Addr)
		if err != nil {
			continue
		}
		for _, secret := range id.Secrets() {
			if c := secret.ClaimAt(addr, ep.av.table.Host); len(id.Claims) < handshake.MaxClaims && !slices.Contains(id.Claims, c) {
				id.Claims = append(id.Claims, c)
			}
		}
	}
}
