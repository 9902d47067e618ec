package handshake

import "slices"

// An Applicant is a dialer that has proved that it knows the acceptor's secret.
type Applicant struct {
	Instance   Instance
	Version    Version // that was agreed
	Terms      Terms   // that it grants
	Alias      bool    // it has another link to this endpoint, under another name
	Credential Credential
	Connects   bool // it asks for a connection, with this private data
	Private    []byte
}

// An Acceptor is the accepting side of one connection's handshake, up to the
// proof. Its caller then sends [Welcome] or a [Refusal].
type Acceptor struct {
	// DemandsTLS has it answer no hello in the clear.
	DemandsTLS bool

	self   *Identity
	random func([]byte)

	in               reader
	transcript       transcript
	expect           kind // kindNone at the end
	peer             Instance
	version          Version
	awaitsTLS, bound bool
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
	case a.expect == kindHello && !a.bound && (m.is(kindEncrypt) || m.is(kindHello) && a.DemandsTLS):
		reply, err = a.offerTLS(m)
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

func (a *Acceptor) offerTLS(first message) (message, error) {
	if first.is(kindHello) && first.newest() == Version1 {
		return nil, errCannotEncrypt
	}
	a.expect, a.awaitsTLS = kindNone, true
	return newMessage(Version2, kindEncrypt, 0), nil
}

// AwaitsTLS reports whether TLS's handshake follows the last reply, and then Bind.
func (a *Acceptor) AwaitsTLS() bool { return a.awaitsTLS }

// Bind has the acceptor await a hello inside the TLS session with this channel binding.
func (a *Acceptor) Bind(binding []byte) {
	a.expect, a.awaitsTLS, a.bound, a.transcript = kindHello, false, true, boundTo(binding)
}

func (a *Acceptor) onHello(hello message) (challenge message, err error) {
	if _, err := parseOptions(hello.body()[helloSize:]); err != nil {
		return nil, err
	}
	a.peer, a.expect, a.version = hello.sender(), kindProof, min(hello.newest(), a.self.Newest)
	challenge = newOpening(a.version, kindChallenge, challengeSize+a.self.othersSize(a.version), a.self.Instance, a.random)
	a.transcript.add(hello)
	challenge = a.self.appendOthers(append(challenge, a.self.Realm[:]...), otherPrefix, a.transcript)
	a.transcript.add(challenge)
	sum := a.transcript.digest()
	proof := a.self.Secret.sign(acceptorPrefix, sum[:])
	a.transcript.add(proof[:]) // so that the dialer's own proof is good for this acceptor alone
	return append(challenge, proof[:]...), nil
}

func (a *Acceptor) onProof(m message) (*Applicant, error) {
	signed, proofs := m[:len(m)-2*macSize], m[len(m)-2*macSize:]
	sum := a.transcript.digestWith(signed)
	if !slices.ContainsFunc(a.self.Secrets(), func(s Secret) bool { return s.verify(dialerPrefix, sum, mac(proofs)) }) {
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
	var opts optionSet
	if a.version > Version1 {
		end := 1 + int(claims[0])*claimSize
		if end > len(claims) {
			return nil, violation("more claims than the proof holds")
		}
		var err error
		if opts, err = parseOptions(claims[end:]); err != nil {
			return nil, err
		}
		if opts.others != nil {
			cred.others, cred.beforeOthers = opts.others, a.transcript.digestWith(signed[:len(signed)-len(claims[end:])])
		}
		claims = claims[1:end]
	}
	for c := range slices.Chunk(claims, claimSize) {
		cred.Claims = append(cred.Claims, NameClaim(c))
	}
	return &Applicant{Instance: a.peer, Version: a.version, Terms: terms, Alias: alias, Credential: cred, Connects: opts.connects, Private: opts.private}, nil
}
