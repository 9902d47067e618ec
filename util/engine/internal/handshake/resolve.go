package handshake

import "bytes"

// A LinkState says what the acceptor has already for an applicant's handle.
type LinkState uint8

// The states of that link.
const (
	NoLink          LinkState = iota
	Dialing                   // this side dials, and has not sent its proof
	AwaitingVerdict           // this side dials, and has sent its proof
	DialFailed                // it never came up, and is about to be removed
	Established               // it came up, though it may have failed since
)

// A Situation is the acceptor's state when an applicant's proof has come.
type Situation struct {
	Self    Instance
	Closing bool // the endpoint is closing
	Full    bool // the endpoint has no room for another link

	Link       LinkState
	LinkPeer   Instance // at the link's other end, if AwaitingVerdict or Established
	LinkSerial uint64   // of that peer's terms, if Established
}

// An Action is what becomes of an applicant.
type Action uint8

// The actions. After either wait, [Resolve] is asked again.
const (
	Admit          Action = iota // welcome it, and drop this side's dial if there is one
	Refuse                       // send the verdict, and close
	WaitForLinkEnd               // let the old link deliver, and break it if it falls silent
	WaitForVerdict               // wait until this side's dial has its verdict
)

// Resolve decides about an applicant, and gives the verdict for [Admit] and [Refuse].
//
// When both sides dial at once, a dial that has not sent its proof gives way.
// If both have sent it, the dial of the lower instance wins.
func Resolve(s Situation, a *Applicant) (Action, Verdict) {
	samePeer := s.LinkPeer == a.Instance
	switch {
	case s.Link == NoLink && s.Closing:
		return Refuse, VerdictClosing
	case s.Link == NoLink && s.Full:
		return Refuse, VerdictBusy
	case s.Link == Established && samePeer && a.Terms.Serial < s.LinkSerial:
		return Refuse, VerdictCrossed // the loser of a crossing, which comes late
	case s.Link == Established || s.Link == DialFailed:
		return WaitForLinkEnd, 0
	case s.Link != AwaitingVerdict || !samePeer:
		return Admit, VerdictWelcome
	case bytes.Compare(s.Self[:], a.Instance[:]) < 0:
		return Refuse, VerdictCrossed
	default:
		// This side's dial should lose. But the peer may have welcomed, used and
		// ended it already, and only its verdict tells.
		return WaitForVerdict, 0
	}
}
