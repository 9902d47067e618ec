package handshake

import (
	"errors"
	"time"
)

// maxRetries is how often a peer that has not proved itself may ask for another dial.
const maxRetries = 1000

// A Remote is the peer that is being dialed. All dials for one link share it.
type Remote struct {
	Secret   Secret
	Connects bool // the link is to be a connection, with this private data
	Private  []byte
	retries  int // times that it has asked for another dial
}

// Pause is how long to wait after [Crossed] before dialing again.
func (r *Remote) Pause() time.Duration { return time.Millisecond << min(r.retries, 8) }

// An Outcome says what a [Dialer] has learnt, and what its caller does next.
type Outcome uint8

// The outcomes of [Dialer.Receive].
const (
	NeedMore    Outcome = iota // no message is whole yet
	Challenged                 // the peer has proved itself: send Prove or ProveAsAlias
	ReachedSelf                // the peer is this very endpoint, under another address
	Welcomed                   // frames follow
	Crossed                    // the peer's own dial wins: dial again if it has not come after a pause
	TooSlow                    // the peer has given this connection up: dial again
	StartTLS                   // TLS's handshake follows, and then Bind and Hello
)

// A Dialer is the dialing side of one connection's handshake.
type Dialer struct {
	self   *Identity
	remote *Remote
	random func([]byte)

	in         reader
	transcript transcript
	expect     kind    // kindNone while it is this side's turn, and at the end
	parting    Verdict // for Parting; VerdictWelcome stands for none
	bound      bool    // to a TLS session

	version Version
	peer    Instance
	realm   Realm
	terms   Terms

	requested bool
	answer    []byte
}

// NewDialer returns a dialer that has sent nothing. Random fills a slice with
// unpredictable bytes.
func NewDialer(self *Identity, remote *Remote, random func([]byte)) *Dialer {
	return &Dialer{self: self, remote: remote, random: random}
}

// Hello returns the first message.
func (d *Dialer) Hello() []byte {
	m := newOpening(Version1, kindHello, helloSize, d.self.Instance, d.random)
	markNewest(m.body()[:len(nonce{})], d.self.Newest)
	d.transcript.add(m)
	d.expect, d.parting = kindChallenge, VerdictCrossed
	return m
}

// AskForTLS returns the first message of a dialer that demands TLS, in place of Hello.
func (d *Dialer) AskForTLS() []byte {
	d.expect = kindEncrypt
	return newMessage(Version2, kindEncrypt, 0)
}

// Bind starts the handshake anew, inside the TLS session with this channel binding.
func (d *Dialer) Bind(binding []byte) { d.bound, d.transcript = true, boundTo(binding) }

// ReceiveRefusal is Receive for bytes in the clear after [StartTLS], which can only end the connection.
func (d *Dialer) ReceiveRefusal(data []byte) (Outcome, error) {
	d.expect, d.parting = kindNone, VerdictWelcome
	m, _, err := d.in.next(data, d.self.Newest)
	switch {
	case m == nil:
		return NeedMore, err
	case !m.is(kindVerdict):
		return NeedMore, errOutOfTurn
	}
	return d.onVerdict(m.body())
}

// Receive takes bytes of at most one message, and returns the rest of data. An
// error ends the handshake.
func (d *Dialer) Receive(data []byte) (outcome Outcome, rest []byte, err error) {
	m, rest, err := d.in.next(data, d.self.Newest)
	switch {
	case m == nil:
	case d.expect == kindChallenge && m.is(kindChallenge):
		outcome, err = d.onChallenge(m)
	case (d.expect == kindEncrypt || d.expect == kindChallenge && !d.bound) && m.is(kindEncrypt):
		outcome = StartTLS
	case d.expect == kindEncrypt && m.is(kindVerdict) && Verdict(m.body()[termsSize]) == VerdictVersion:
		err = errCannotEncrypt
	case d.expect == kindVerdict && d.requested && m.is(kindAnswer):
		outcome, err = d.onAnswer(m.body())
	case d.expect != kindNone && m.is(kindVerdict): // a refusal may come in place of the challenge
		outcome, err = d.onVerdict(m.body())
	default:
		err = errOutOfTurn
	}
	if outcome != NeedMore || err != nil {
		d.expect = kindNone
	}
	if errors.Is(err, errWrongSecret) && d.parting != VerdictWelcome {
		d.parting = VerdictSecret
	} else if err != nil || outcome == TooSlow || outcome == StartTLS {
		d.parting = VerdictWelcome
	}
	return outcome, rest, err
}

// Parting returns what tells the acceptor why a hello gets no proof, or nil if there is
// nothing to tell. It is for a dialer that is about to hang up.
func (d *Dialer) Parting() []byte {
	if d.parting == VerdictWelcome {
		return nil
	}
	return Refusal(d.parting)
}

func (d *Dialer) onChallenge(m message) (Outcome, error) {
	signed, proof := m[:len(m)-macSize], m[len(m)-macSize:]
	const optionsAt = headerSize + challengeSize - macSize
	opts, err := parseOptions(signed[optionsAt:])
	if s := d.remote.Secret; !s.verify(acceptorPrefix, d.transcript.digestWith(signed), mac(proof)) &&
		!s.verifyAny(otherPrefix, d.transcript.digestWith(signed[:optionsAt]), opts.others) {
		return NeedMore, errWrongSecret
	}
	if err != nil {
		return NeedMore, err
	}
	d.transcript.add(m)
	d.version, d.peer, d.realm = m.version(), m.sender(), Realm(m.body()[helloSize:])
	if d.remote.Connects && d.version == Version1 {
		return NeedMore, errCannotConnect
	}
	if d.peer == d.self.Instance && !d.remote.Connects {
		return ReachedSelf, nil
	}
	return Challenged, nil
}

// Prove returns the answer to the challenge, which grants the peer t.
func (d *Dialer) Prove(t Terms) []byte {
	return d.prove(t, 0, d.self.pseudonym(d.realm), d.self.Claims)
}

// ProveAsAlias is Prove for a peer to which this side has a link already, under
// another name. It does not say who this side is, or the peer would take the new
// link for a replacement of the first.
func (d *Dialer) ProveAsAlias(t Terms) []byte {
	var p Pseudonym
	d.random(p[:])
	return d.prove(t, 1, p, nil)
}

func (d *Dialer) prove(t Terms, alias byte, p Pseudonym, claims []NameClaim) message {
	var count []byte // of the claims, so that options can follow them
	if d.version > Version1 {
		count = []byte{byte(len(claims))}
	}
	connect := d.remote.connectOption()
	m := t.appendTo(newMessage(d.version, kindProof, minProofSize+len(count)+len(claims)*claimSize+d.self.othersSize(d.version)+len(connect)))
	m = append(append(append(m, alias), p[:]...), count...)
	for _, c := range claims {
		m = append(m, c[:]...)
	}
	m = append(d.self.appendOthers(m, otherOwnPrefix, d.transcript), connect...)
	d.transcript.add(m)
	sum := d.transcript.digest()
	theirs, own := d.remote.Secret.sign(dialerPrefix, sum[:]), d.self.Secret.sign(ownPrefix, sum[:])
	d.expect, d.parting, d.requested = kindVerdict, VerdictWelcome, d.remote.Connects
	return append(append(m, theirs[:]...), own[:]...)
}

func (d *Dialer) onVerdict(body []byte) (Outcome, error) {
	proved := d.AwaitsVerdict()
	switch v := Verdict(body[termsSize]); v {
	case VerdictWelcome:
		t, ok := parseTerms(body)
		if !ok || !proved {
			return NeedMore, ErrBadWelcome
		}
		d.terms = t
		return Welcomed, nil
	case VerdictCrossed, VerdictSlow:
		d.remote.retries++
		// Only a peer that has proved itself may ask without end.
		if !proved && (v == VerdictCrossed || d.remote.retries > maxRetries) {
			return NeedMore, violation("it keeps asking for another dial")
		}
		if v == VerdictCrossed {
			return Crossed, nil
		}
		return TooSlow, nil
	default:
		return NeedMore, v.err()
	}
}

// AwaitsVerdict reports whether the proof has been made, and no verdict has come.
func (d *Dialer) AwaitsVerdict() bool { return d.expect == kindVerdict }

// Peer is the acceptor's instance, from [Challenged] on.
func (d *Dialer) Peer() Instance { return d.peer }

// Version is the one agreed, from [Challenged] on.
func (d *Dialer) Version() Version { return d.version }

// Terms are what the acceptor grants, from [Welcomed] on.
func (d *Dialer) Terms() Terms { return d.terms }
