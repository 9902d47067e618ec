package handshake

import "slices"

// A dialer asks for a connection of its own, in the sense of fabric.Connector, by an option in
// its proof. So private data passes only between sides that have proved themselves. The
// program's verdict comes as an answer, which has private data too.

// MaxPrivate is the most private data that either side may send.
const MaxPrivate = 512

// optionConnect, in a proof, has the dialer's private data.
const optionConnect = required | 2

var errCannotConnect = notAdmitted("the peer has an older release of weft, which has no connected endpoints; upgrade it")

// connectOption returns the option that a proof for this peer needs, if any.
func (r *Remote) connectOption() []byte {
	if !r.Connects {
		return nil
	}
	return append(le.AppendUint16(le.AppendUint16(nil, optionConnect), uint16(len(r.Private))), r.Private...)
}

// Accept is [Welcome] for an applicant that Connects.
func Accept(t Terms, private []byte) []byte { return answer(t, VerdictWelcome, private) }

// Reject turns such an applicant away.
func Reject(private []byte) []byte { return answer(Terms{}, VerdictRejected, private) }

func answer(t Terms, v Verdict, private []byte) message {
	return append(append(t.appendTo(newMessage(Version2, kindAnswer, verdictSize+len(private))), byte(v)), private...)
}

// Mismatch returns the verdict for an applicant that has dialed the wrong kind of endpoint.
func (a *Applicant) Mismatch() Verdict {
	switch {
	case a.Connects:
		return VerdictNoConnections
	case a.Version == Version1: // which has no words for the other
		return VerdictVersion
	}
	return VerdictOnlyConnections
}

func (d *Dialer) onAnswer(body []byte) (Outcome, error) {
	if v := Verdict(body[termsSize]); v != VerdictWelcome && v != VerdictRejected {
		return NeedMore, errOutOfTurn
	}
	d.answer = slices.Clone(body[verdictSize:])
	return d.onVerdict(body)
}

// Requested reports whether a request for a connection has been made, which the peer's program may have seen.
func (d *Dialer) Requested() bool { return d.requested }

// Answer is the acceptor's private data, once its verdict has come.
func (d *Dialer) Answer() []byte { return d.answer }
