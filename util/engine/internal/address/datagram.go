package address

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

// DatagramKey is what a datagram shows to be admitted by a secret, which it does not give away.
func DatagramKey(s handshake.Secret) uint64 {
	sum := sha256.Sum256(append([]byte("weft datagram "), s[:]...))
	return binary.LittleEndian.Uint64(sum[:])
}

// IdentifySender is Identify for a datagram, which has a claim and the key of its sender's
// secret. A sender with a well-known name is also known by its source, which is otherwise zero.
// Each call for a stranger makes a new handle.
func (v *Vector) IdentifySender(claim handshake.NameClaim, key uint64, source netip.AddrPort) fabric.Peer {
	v.mu.Lock()
	defer v.mu.Unlock()
	i, known := v.insertedAt(source, key)
	if !known {
		i, known = v.inserted[claim]
		known = known && DatagramKey(v.slots[i].secret()) == key
	}
	if !known {
		i = v.newSlot()
		s := v.strangers.add(i, handshake.Credential{Alias: true, Claims: []handshake.NameClaim{claim}})
		v.strangers.forgetPseudonym(s) // it has none, so no dialer may pass for it
		s.datagramKey, v.slots[i].stranger = &key, s
	}
	v.slots[i].holds++
	return v.handle(i)
}

func (v *Vector) insertedAt(source netip.AddrPort, key uint64) (slot uint32, ok bool) {
	if !source.IsValid() {
		return 0, false
	}
	for secret := range v.wellKnown.bySecret {
		if DatagramKey(secret) == key {
			slot, ok = v.inserted[secret.ClaimAt(source, v.Host)]
			break
		}
	}
	return slot, ok
}
