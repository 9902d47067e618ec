package handshake

import "slices"

// An Applicant is a dialer that has proved that it knows the acceptor's secret.
type Applicant struct {
	Instance   Instance
	Version    Version // that was agreed
	Terms      Terms   // that it grants
	Alias      bool    // it has another link to this endpoint, under another name
	Credential Credential
}

// An Acceptor is the accepting side of one connection's handshake, up to the
// proof. Its caller then sends [Welcome] or a [Refusal].
type Acceptor struct {
	self   *Identity
	random func([]byte)

	in         reader
	transcript transcript
	expect     kind // kindNone at the end
	peer       Instance
	version    Version
}

// NewAcceptor returns an acceptor that awaits a hello. Random fills a slice with
// unpredictable bytes.
func NewAcceptor(self *Identity, random func([]byte)) *Acceptor {
	return &Acceptor{self: self, random: random, expect: kindHello}
}

// Receive takes bytes of at most one message, and returns the rest of data. A hello
// gives a reply to send, and a good proof an applicant. An error ends the
// handshake: see [VerdictFor].
func (a *Acceptor) Receive(data []byte) (reply []byte, proved *Applicant, rest []byte, err error) {
	m, rest, err := a.in.next(data, a.self.Newest)
	switch {
	case m == nil:
	case a.expect == kindProof && m.is(kindVerdict):
		err = partingReason(Verdict(m.body()[termsSize]))
	case !m.is(a.expect) || a.expect == kindProof && m.version() != a.version:
		err = errOutOfTurn
	case a.expect == kindHello:
		reply, err = a.onHello(m)
	default:
		proved, err = a.onProof(m)
	}
	if proved != nil || err != nil {
		a.expect = kindNone
	}
	return reply, proved, rest, err
}

// Challenged reports whether a hello has come, and no proof.
func (a *Acceptor) Challenged() bool { return a.expect == kindProof }

func (a *Acceptor) onHello(hello message) (challenge message, err error) {
	if err := checkOptions(hello.body()[helloSize:]); err != nil {
		return nil, err
	}
	a.peer, a.expect, a.version = hello.sender(), kindProof, min(hello.newest(), a.self.Newest)
	challenge = append(newOpening(a.version, kindChallenge, challengeSize, a.self.Instance, a.random), a.self.Realm[:]...)
	a.transcript.add(hello)
	a.transcript.add(challenge)
	sum := a.transcript.digest()
	proof := a.self.Secret.sign(acceptorPrefix, sum[:])
	a.transcript.add(proof[:]) // so that the dialer's own proof is good for this acceptor alone
	return append(challenge, proof[:]...), nil
}

func (a *Acceptor) onProof(m message) (*Applicant, error) {
	signed, proofs := m[:len(m)-2*macSize], m[len(m)-2*macSize:]
	a.transcript.add(signed)
	sum := a.transcript.digest()
	if !a.self.Secret.verify(dialerPrefix, sum, mac(proofs)) {
		return nil, errWrongSecret
	}
	body := signed.body()
	terms, ok := parseTerms(body)
	if !ok {
		return nil, violation("impossible terms")
	}
	alias, names := body[termsSize] != 0, body[termsSize+1:]
	cred := Credential{Instance: a.peer, Alias: alias, Pseudonym: Pseudonym(names), transcript: sum, proof: mac(proofs[macSize:])}
	claims := names[len(Pseudonym{}):]
	if a.version > Version1 {
		end := 1 + int(claims[0])*claimSize
		if end > len(claims) {
			return nil, violation("more claims than the proof holds")
		}
		if err := checkOptions(claims[end:]); err != nil {
			return nil, err
		}
		claims = claims[1:end]
	}
	for c := range slices.Chunk(claims, claimSize) {
		cred.Claims = append(cred.Claims, NameClaim(c))
	}
	return &Applicant{Instance: a.peer, Version: a.version, Terms: terms, Alias: alias, Credential: cred}, nil
}
