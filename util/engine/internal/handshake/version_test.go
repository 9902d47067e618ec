package handshake

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// These tests play a later build, which has options and newer versions.

var options = []struct {
	name  string
	bytes []byte
	err   error
}{
	{"none", nil, nil},
	{"unknown", []byte{9, 0, 3, 0, 'a', 'b', 'c', 10, 0, 0, 0}, nil},
	{"required", []byte{9, 0, 0, 0, 1, 0x80, 0, 0}, fabric.ErrNotAdmitted},
	{"cut short", []byte{9, 0, 3, 0, 'a'}, fabric.ErrProtocol},
	{"half a header", []byte{9, 0}, fabric.ErrProtocol},
}

// unsigned returns a message of version 2, up to so many proofs.
func unsigned(k kind, proofs int, fields ...[]byte) []byte {
	body := slices.Concat(fields...)
	return append(newMessage(Version2, k, len(body)+proofs*macSize), body...)
}

func signature(s Secret, prefix string, messages ...[]byte) []byte {
	sum := transcript(slices.Concat(messages...)).digest()
	m := s.sign(prefix, sum[:])
	return m[:]
}

func TestOptions(t *testing.T) {
	for _, o := range options {
		t.Run(o.name, func(t *testing.T) {
			_, _, _, err := pairAt(t, atHello).acceptor.Receive(unsigned(kindHello, 0, make([]byte, helloSize), o.bytes))
			require.ErrorIs(t, err, o.err, "in a hello")

			p := pairAt(t, atHello)
			challenge := unsigned(kindChallenge, 1, make([]byte, challengeSize-macSize), o.bytes)
			outcome, _, err := p.dialer.Receive(append(challenge, signature(Secret{2}, acceptorPrefix, p.due, challenge)...))
			require.ErrorIs(t, err, o.err, "in a challenge")
			require.Equal(t, o.err == nil, outcome == Challenged)

			hello, q, claim := p.due, pairAt(t, atChallenge), NameClaim{7}
			proof := unsigned(kindProof, 2, someTerms.appendTo(nil), make([]byte, 1+len(Pseudonym{})), []byte{1}, claim[:], o.bytes)
			_, applicant, _, err := q.acceptor.Receive(slices.Concat(proof, signature(Secret{2}, dialerPrefix, hello, q.due, proof), make([]byte, macSize)))
			require.ErrorIs(t, err, o.err, "in a proof")
			require.Equal(t, o.err == nil, applicant != nil && slices.Equal(applicant.Credential.Claims, []NameClaim{claim}))
		})
	}
}

func TestALaterDialerGetsTheNewestThatBothKnow(t *testing.T) {
	later := identity(1)
	later.Newest = 200
	challenge, _, _, err := pairAt(t, atHello).acceptor.Receive(NewDialer(later, &Remote{}, notRandom).Hello())
	require.NoError(t, err)
	require.Equal(t, Newest, message(challenge).version())
}

func TestTheVersionCannotBeTalkedDown(t *testing.T) {
	p := pairAt(t, atHello)
	p.due[headerSize+len(nonce{})-1] = byte(Version1)
	challenge, _, _, err := p.acceptor.Receive(p.due)
	require.NoError(t, err)
	require.Equal(t, Version1, message(challenge).version())
	_, _, err = p.dialer.Receive(challenge)
	require.ErrorIs(t, err, fabric.ErrNotAdmitted)
}
