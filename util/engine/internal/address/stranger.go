package address

import "github.com/weft-fabric/weft/util/engine/internal/handshake"

// maxCredentials bounds what a stranger keeps. The next handshake with its
// pseudonym gets a new handle.
const maxCredentials = 1 + 1024

// A stranger is a sender that was not inserted. Its proofs can be checked only
// against a name, so they are kept until one is inserted.
type stranger struct {
	slot        uint32
	credentials []handshake.Credential // of each handshake that showed its pseudonym
	claimants   []claimant             // for the first credential: its instance, unless it is an alias, and then each claim
	datagramKey *uint64                // of one that sends datagrams, and so proves nothing else
}

// proves demands the proof of every handshake, since a pseudonym can be stolen.
func (s *stranger) proves(e Entry) bool {
	if s.datagramKey != nil {
		return *s.datagramKey == DatagramKey(e.secret())
	}
	for i := range s.credentials {
		if c := &s.credentials[i]; !c.Proves(e.secret()) || c.MayBe(e.Name) != nil {
			return false
		}
	}
	return true
}

// A claimant is a stranger's place in the list of those that make one claim. Any
// number may make it, so each must be able to leave without a search.
type claimant struct {
	claim        handshake.NameClaim
	stranger     *stranger // nil once it has left the list
	older, newer *claimant
}

// A strangerIndex finds strangers by their pseudonyms and by their claims.
type strangerIndex struct {
	count       int
	byPseudonym map[handshake.Pseudonym]*stranger
	newest      map[handshake.NameClaim]*claimant
}

// recognize returns the stranger that has shown this pseudonym before, or nil.
// That stranger keeps the credential.
func (x *strangerIndex) recognize(cred handshake.Credential) *stranger {
	s := x.byPseudonym[cred.Pseudonym]
	if s == nil || len(s.credentials) == maxCredentials {
		return nil
	}
	s.credentials = append(s.credentials, cred)
	return s
}

func (x *strangerIndex) add(slot uint32, cred handshake.Credential) *stranger {
	if x.count == 0 {
		x.byPseudonym, x.newest = map[handshake.Pseudonym]*stranger{}, map[handshake.NameClaim]*claimant{}
	}
	x.count++
	claims := append([]handshake.NameClaim{cred.Instance.Claim()}, cred.Claims...)
	s := &stranger{slot: slot, credentials: []handshake.Credential{cred}, claimants: make([]claimant, len(claims))}
	x.byPseudonym[cred.Pseudonym] = s
	for i, claim := range claims {
		c := &s.claimants[i]
		*c = claimant{claim: claim, stranger: s, older: x.newest[claim]}
		if c.older != nil {
			c.older.newer = c
		}
		x.newest[claim] = c
	}
	if cred.Alias {
		x.unlink(&s.claimants[0])
	}
	return s
}

// retire leaves only its instance to find a stranger by, for the vector's other endpoints.
func (x *strangerIndex) retire(s *stranger) {
	x.forgetPseudonym(s)
	for i := 1; i < len(s.claimants); i++ {
		x.unlink(&s.claimants[i])
	}
}

func (x *strangerIndex) forgetPseudonym(s *stranger) {
	if pseudonym := s.credentials[0].Pseudonym; x.byPseudonym[pseudonym] == s {
		delete(x.byPseudonym, pseudonym)
	}
}

func (x *strangerIndex) remove(s *stranger) {
	if s.credentials == nil { // from NewHandle, and never added
		return
	}
	x.retire(s)
	x.unlink(&s.claimants[0])
	x.count--
	if x.count == 0 {
		*x = strangerIndex{} // maps do not shrink, so this gives back what a flood took
	}
}

func (x *strangerIndex) unlink(c *claimant) {
	if c.stranger == nil {
		return
	}
	if c.older != nil {
		c.older.newer = c.newer
	}
	switch {
	case c.newer != nil:
		c.newer.older = c.older
	case c.older != nil:
		x.newest[c.claim] = c.older
	default:
		delete(x.newest, c.claim)
	}
	*c = claimant{}
}

// takeProven removes and returns the newest stranger that makes the claim and
// proves its secret, or nil.
func (x *strangerIndex) takeProven(claim handshake.NameClaim, e Entry) *stranger {
	for c := x.newest[claim]; c != nil; c = x.newest[claim] {
		if s := c.stranger; s.proves(e) {
			x.remove(s)
			return s
		}
		x.unlink(c) // a claim has one secret, so a later insert need not check this again
	}
	return nil
}
