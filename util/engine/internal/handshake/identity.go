package handshake

import (
	"crypto/hmac"
	"crypto/sha256"
	"net/netip"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

type (
	// A Secret admits to an endpoint. It is part of the endpoint's name.
	Secret [16]byte
	// An Instance is random, and stands for one life of one endpoint.
	Instance [16]byte
	// A Realm is random, and stands for one address vector.
	Realm [16]byte
	// A NameClaim stands for a name, without giving its secret away.
	NameClaim [16]byte
	// A Pseudonym is the same on all of a dialer's links to one realm, so that it
	// keeps its handle though it is not inserted. The protocol calls it a ticket.
	Pseudonym [16]byte

	nonce  [16]byte
	digest [sha256.Size]byte
	mac    [sha256.Size]byte
)

// The most claims and other secrets that an [Identity] may have.
const (
	MaxClaims = 32
	MaxOthers = 3
)

// An Identity is what an endpoint says about itself in a handshake.
type Identity struct {
	Secret   Secret
	Others   []Secret // that are as good, while a key is being changed
	Instance Instance
	Realm    Realm
	Claims   []NameClaim // one for each of its names
	Newest   Version     // that it speaks
}

// Secrets returns all that admit to the endpoint.
func (id *Identity) Secrets() []Secret { return append([]Secret{id.Secret}, id.Others...) }

// Each use of a secret signs a prefix of its own, so no signature serves another use.
const (
	acceptorPrefix  = "weft acceptor "
	dialerPrefix    = "weft dialer "
	ownPrefix       = "weft own "
	otherPrefix     = "weft other acceptor "
	otherOwnPrefix  = "weft other own "
	bindingPrefix   = "weft tls "
	pseudonymPrefix = "weft ticket "
	addressPrefix   = "weft address "
	namePrefix      = "weft name "
	instancePrefix  = "weft instance "
)

func (s Secret) sign(prefix string, message []byte) mac {
	h := hmac.New(sha256.New, s[:])
	h.Write([]byte(prefix))
	h.Write(message)
	return mac(h.Sum(nil))
}

func (s Secret) verify(prefix string, d digest, m mac) bool {
	want := s.sign(prefix, d[:])
	return hmac.Equal(want[:], m[:])
}

func (s Secret) verifyAny(prefix string, d digest, proofs []mac) bool {
	return slices.ContainsFunc(proofs, func(m mac) bool { return s.verify(prefix, d, m) })
}

// Claim stands for the ephemeral name that has this secret.
func (s Secret) Claim() NameClaim {
	sum := sha256.Sum256(append([]byte(namePrefix), s[:]...))
	return NameClaim(sum[:])
}

// ClaimAt stands for the well-known name that has this secret and address. A
// loopback address means something else on each host, so the host then counts too.
func (s Secret) ClaimAt(addr netip.AddrPort, host [8]byte) NameClaim {
	text := []byte(netip.AddrPortFrom(addr.Addr().WithZone(""), addr.Port()).String())
	if addr.Addr().IsLoopback() {
		text = append(text, host[:]...)
	}
	sum := s.sign(addressPrefix, text)
	return NameClaim(sum[:])
}

// Claim stands for whatever well-known name leads to the instance. It is never sent.
func (i Instance) Claim() NameClaim {
	sum := sha256.Sum256(append([]byte(instancePrefix), i[:]...))
	return NameClaim(sum[:])
}

func (id *Identity) pseudonym(realm Realm) Pseudonym {
	sum := id.Secret.sign(pseudonymPrefix, append(realm[:], id.Instance[:]...))
	return Pseudonym(sum[:])
}

// With returns a pseudonym that only the holder of that certificate can show.
func (p Pseudonym) With(certificate []byte) Pseudonym {
	sum := sha256.Sum256(append(p[:], certificate...))
	return Pseudonym(sum[:])
}

// A Credential is what a dialer showed of who it is. Anyone can send any claim, instance
// or pseudonym: only Proves tells, and it needs the secret of the name in question.
type Credential struct {
	Instance  Instance
	Alias     bool // it has another link to this endpoint, under another name
	Pseudonym Pseudonym
	Claims    []NameClaim
	// Certified, if certificates are in use, reports why the dialer may not be the endpoint at a host:port.
	Certified func(wellKnown string) error

	transcript, beforeOthers digest
	proof                    mac
	others                   []mac
}

// Proves reports whether s is one of the dialer's own secrets.
func (c *Credential) Proves(s Secret) bool {
	return s.verify(ownPrefix, c.transcript, c.proof) || s.verifyAny(otherOwnPrefix, c.beforeOthers, c.others)
}

// MayBe reports why a dialer may not have a name, even if it proves its secret.
func (c *Credential) MayBe(name fabric.Name) error {
	if c.Certified == nil || name.Parts().WellKnown == "" {
		return nil
	}
	return c.Certified(name.Parts().WellKnown)
}

// A transcript is all the bytes of a handshake so far, in both directions. Proofs
// sign its digest, so they are of no use in any other handshake.
type transcript []byte

func (t *transcript) add(b []byte) { *t = append(*t, b...) }

func (t transcript) digest() digest { return sha256.Sum256(t) }

// digestWith is the digest that t would have after add.
func (t transcript) digestWith(b []byte) digest { return sha256.Sum256(slices.Concat(t, b)) }

// boundTo starts the transcript of a handshake inside TLS. Someone in the middle has two
// sessions, with two bindings, so the proofs from one are of no use in the other.
func boundTo(binding []byte) transcript { return append(transcript(bindingPrefix), binding...) }
