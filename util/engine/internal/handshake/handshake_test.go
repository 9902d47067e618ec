package handshake

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/seeded"
)

var someTerms = Terms{Serial: 7, Window: MinWindow, Depth: 3}

// notRandom makes a handshake repeat, so that one run's messages fit another.
func notRandom(b []byte) { copy(b, bytes.Repeat([]byte{0x5a}, len(b))) }

func identity(n byte) *Identity {
	secret := Secret{n}
	return &Identity{Secret: secret, Instance: Instance{n}, Realm: Realm{n}, Claims: []NameClaim{secret.Claim()}, Newest: Newest}
}

// The steps of a handshake between identities 1 and 2, by the message that is due.
const (
	atHello = iota
	atChallenge
	atProof
	atVerdict
	steps
)

type pair struct {
	dialer   *Dialer
	acceptor *Acceptor
	due      []byte
}

// pairAt runs a good handshake up to a step.
func pairAt(t testing.TB, step int) pair {
	p := pair{dialer: NewDialer(identity(1), &Remote{Secret: Secret{2}}, notRandom), acceptor: NewAcceptor(identity(2), notRandom)}
	p.due = p.dialer.Hello()
	var err error
	if step > atHello {
		p.due, _, _, err = p.acceptor.Receive(p.due)
		require.NoError(t, err)
	}
	if step > atChallenge {
		_, _, err = p.dialer.Receive(p.due)
		require.NoError(t, err)
		p.due = p.dialer.Prove(someTerms)
	}
	if step > atProof {
		p.due = Welcome(someTerms)
	}
	return p
}

// inPieces gives receive a message and then frames, cut at random. It must stop
// exactly at the message's end.
func inPieces(t *rapid.T, m []byte, receive func([]byte) (done bool, rest []byte, err error)) {
	frames := rapid.SliceOfN(rapid.Byte(), 0, 10).Draw(t, "frames")
	data := slices.Concat(m, frames)
	for {
		n := rapid.IntRange(1, len(data)).Draw(t, "piece")
		done, rest, err := receive(data[:n])
		require.NoError(t, err)
		data = slices.Concat(rest, data[n:])
		if done {
			require.Equal(t, string(frames), string(data))
			return
		}
	}
}

func TestHandshakeInAnyPieces(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		self, peer := identity(1), identity(2)
		versions := rapid.SampledFrom([]Version{Version1, Version2})
		self.Newest, peer.Newest = versions.Draw(t, "dialer's"), versions.Draw(t, "acceptor's")
		for i := range rapid.IntRange(0, MaxClaims-1).Draw(t, "more claims") {
			self.Claims = append(self.Claims, NameClaim{byte(i)})
		}
		terms := rapid.Custom(func(t *rapid.T) Terms {
			return Terms{rapid.Uint64().Draw(t, "serial"), rapid.Uint32Range(MinWindow, MaxWindow).Draw(t, "window"), rapid.Uint32Range(1, MaxDepth).Draw(t, "depth")}
		})
		offered, granted, alias := terms.Draw(t, "offered"), terms.Draw(t, "granted"), rapid.Bool().Draw(t, "alias")
		d, a := NewDialer(self, &Remote{Secret: peer.Secret}, notRandom), NewAcceptor(peer, notRandom)

		var (
			reply     []byte
			applicant *Applicant
			outcome   Outcome
		)
		toAcceptor := func(b []byte) (done bool, rest []byte, err error) {
			reply, applicant, rest, err = a.Receive(b)
			return reply != nil || applicant != nil, rest, err
		}
		toDialer := func(b []byte) (done bool, rest []byte, err error) {
			outcome, rest, err = d.Receive(b)
			return outcome != NeedMore, rest, err
		}
		inPieces(t, d.Hello(), toAcceptor)
		inPieces(t, reply, toDialer)
		require.Equal(t, Challenged, outcome)
		require.Equal(t, peer.Instance, d.Peer())
		require.False(t, d.AwaitsVerdict())

		prove, claims := d.Prove, self.Claims
		if alias {
			prove, claims = d.ProveAsAlias, nil
		}
		inPieces(t, prove(offered), toAcceptor)
		cred := applicant.Credential
		require.Equal(t, Applicant{Instance: self.Instance, Version: min(self.Newest, peer.Newest), Terms: offered, Alias: alias, Credential: cred}, *applicant)
		require.Equal(t, applicant.Version, d.Version())
		require.Equal(t, claims, cred.Claims)
		require.Equal(t, !alias, cred.Pseudonym == self.pseudonym(peer.Realm))
		require.True(t, cred.Proves(self.Secret))
		require.False(t, cred.Proves(peer.Secret))
		require.True(t, d.AwaitsVerdict())

		inPieces(t, Welcome(granted), toDialer)
		require.Equal(t, Welcomed, outcome)
		require.Equal(t, granted, d.Terms())
	})
}

func TestEveryByteIsSigned(t *testing.T) {
	for i := range pairAt(t, atChallenge).due {
		p := pairAt(t, atChallenge)
		p.due[i] ^= 1
		outcome, _, _ := p.dialer.Receive(p.due)
		require.Equal(t, NeedMore, outcome, "byte %d of the challenge", i)
	}
	for i := range pairAt(t, atProof).due {
		p := pairAt(t, atProof)
		p.due[i] ^= 1
		_, applicant, _, _ := p.acceptor.Receive(p.due)
		require.True(t, applicant == nil || !applicant.Credential.Proves(Secret{1}), "byte %d of the proof", i)
	}
}

func TestDialerOutcomes(t *testing.T) {
	for _, c := range []struct {
		name    string
		step    int
		message []byte
		want    Outcome
		err     error
		text    string
	}{
		{"crossed", atVerdict, Refusal(VerdictCrossed), Crossed, nil, ""},
		{"slow", atVerdict, Refusal(VerdictSlow), TooSlow, nil, ""},
		{"slow, unproved", atChallenge, Refusal(VerdictSlow), TooSlow, nil, ""},
		{"crossed, unproved", atChallenge, Refusal(VerdictCrossed), NeedMore, fabric.ErrProtocol, "keeps asking"},
		{"welcome, unproved", atChallenge, Welcome(someTerms), NeedMore, fabric.ErrProtocol, "welcome out of turn"},
		{"welcome with no terms", atVerdict, Welcome(Terms{}), NeedMore, fabric.ErrProtocol, "welcome out of turn"},
		{"secret", atVerdict, Refusal(VerdictSecret), NeedMore, fabric.ErrNotAdmitted, "the key is wrong"},
		{"closing", atVerdict, Refusal(VerdictClosing), NeedMore, fabric.ErrPeerClosed, ""},
		{"busy", atVerdict, Refusal(VerdictBusy), NeedMore, fabric.ErrNotAdmitted, "nobody reads"},
		{"unknown verdict", atVerdict, Refusal(99), NeedMore, fabric.ErrNotAdmitted, "code 99"},
		{"second challenge", atVerdict, pairAt(t, atChallenge).due, NeedMore, fabric.ErrProtocol, "message out of turn"},
		{"echo", atChallenge, pairAt(t, atHello).due, NeedMore, fabric.ErrProtocol, "message out of turn"},
	} {
		t.Run(c.name, func(t *testing.T) {
			outcome, _, err := pairAt(t, c.step).dialer.Receive(c.message)
			require.Equal(t, c.want, outcome)
			require.ErrorIs(t, err, c.err)
			if err != nil {
				require.ErrorContains(t, err, c.text)
			}
		})
	}
}

func TestDialerRecognizesItself(t *testing.T) {
	self := identity(1)
	d := NewDialer(self, &Remote{Secret: self.Secret}, notRandom)
	challenge, _, _, err := NewAcceptor(self, notRandom).Receive(d.Hello())
	require.NoError(t, err)
	outcome, _, err := d.Receive(challenge)
	require.NoError(t, err)
	require.Equal(t, ReachedSelf, outcome)
}

func TestUnprovedRetriesAreBounded(t *testing.T) {
	var remote Remote
	askAgain := func() error {
		d := NewDialer(identity(1), &remote, notRandom)
		d.Hello()
		_, _, err := d.Receive(Refusal(VerdictSlow))
		return err
	}
	require.NoError(t, askAgain())
	require.Equal(t, 2*time.Millisecond, remote.Pause())
	for range maxRetries - 1 {
		require.NoError(t, askAgain())
	}
	require.Equal(t, 256*time.Millisecond, remote.Pause())
	require.ErrorIs(t, askAgain(), fabric.ErrProtocol)
}

func TestAcceptorErrors(t *testing.T) {
	wrongProof := pairAt(t, atProof).due
	wrongProof[len(wrongProof)-2*macSize]++
	const none = VerdictWelcome
	for _, c := range []struct {
		text    string
		step    int
		message []byte
		verdict Verdict
	}{
		{"does not speak", atHello, []byte("G"), none},
		{"version 3, and this side 1 to 2", atHello, []byte("WEFT\x03\x01\x00\x00"), VerdictVersion},
		{"oversized", atHello, newMessage(Version1, kindHello, maxBody+1), none},
		{"out of turn", atHello, newMessage(Version1, kindHello, 0), none},
		{"out of turn", atHello, pairAt(t, atProof).due, none},
		{"out of turn", atProof, pairAt(t, atHello).due, none},
		{"out of turn", atProof, append(newMessage(Version1, kindProof, minProofSize+1), make([]byte, minProofSize+1)...), none},
		{"the key is wrong", atProof, wrongProof, VerdictSecret},
	} {
		_, applicant, _, err := pairAt(t, c.step).acceptor.Receive(c.message)
		require.Nil(t, applicant)
		require.ErrorContains(t, err, c.text)
		verdict, ok := VerdictFor(err)
		require.Equal(t, c.verdict, verdict, c.text)
		require.Equal(t, c.verdict != none, ok, c.text)
	}
}

func TestImpossibleTerms(t *testing.T) {
	for _, terms := range []Terms{{1, MinWindow - 1, 1}, {1, MaxWindow + 1, 1}, {1, MinWindow, 0}, {1, MinWindow, MaxDepth + 1}} {
		p := pairAt(t, atChallenge)
		_, _, err := p.dialer.Receive(p.due)
		require.NoError(t, err)
		_, _, _, err = p.acceptor.Receive(p.dialer.Prove(terms))
		require.ErrorContains(t, err, "impossible terms", "%+v", terms)
	}
}

func TestOnlyLoopbackClaimsDependOnHost(t *testing.T) {
	for text, depends := range map[string]bool{"127.0.0.1:7": true, "[::1]:7": true, "192.0.2.1:7": false} {
		addr := netip.MustParseAddrPort(text)
		require.Equal(t, depends, Secret{}.ClaimAt(addr, [8]byte{1}) != Secret{}.ClaimAt(addr, [8]byte{2}), text)
	}
}

// FuzzReceive gives arbitrary bytes, in pieces, to the side whose turn it is to listen.
func FuzzReceive(f *testing.F) {
	for step := range steps {
		for other := range steps {
			f.Add(byte(step), byte(200), pairAt(f, other).due)
		}
		f.Add(byte(step), byte(0), append([]byte(newMessage(Version1, kindProof, maxBody)), make([]byte, 2*maxBody)...))
		f.Add(byte(step), byte(3), Refusal(VerdictSlow))
	}
	f.Fuzz(func(t *testing.T, step, pieceSize byte, input []byte) {
		step %= steps
		p := pairAt(t, int(step))
		goodChallenge, goodProof := pairAt(t, atChallenge).due, pairAt(t, atProof).due
		var err error
		for data := input; len(data) > 0 && err == nil; {
			n := min(len(data), int(pieceSize)+1)
			var rest []byte
			if step == atHello || step == atProof {
				var applicant *Applicant
				_, applicant, rest, err = p.acceptor.Receive(data[:n])
				require.True(t, applicant == nil || bytes.Contains(input, goodProof[:len(goodProof)-macSize]), "admitted without the secret")
			} else {
				var outcome Outcome
				outcome, rest, err = p.dialer.Receive(data[:n])
				require.True(t, outcome != Challenged || bytes.HasPrefix(input, goodChallenge), "challenged without the secret")
				require.True(t, outcome != Welcomed || step == atVerdict, "welcomed without a proof")
			}
			require.Less(t, len(rest), n, "no byte was taken")
			require.Less(t, len(p.acceptor.in.partial)+len(p.acceptor.transcript), 3*maxBody)
			require.Less(t, len(p.dialer.in.partial)+len(p.dialer.transcript), 3*maxBody)
			data = data[n-len(rest):]
		}
	})
}
