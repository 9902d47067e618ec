package handshake

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
)

// The limits of [Terms].
const (
	MinWindow = 1 << 10
	MaxWindow = 1 << 30
	MaxDepth  = 1 << 20
)

// Terms are what one side grants the other.
type Terms struct {
	Serial        uint64 // orders the sender's handshakes
	Window, Depth uint32
}

func (t Terms) appendTo(m message) message {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(m, t.Serial), t.Window), t.Depth)
}

func parseTerms(b []byte) (t Terms, ok bool) {
	t = Terms{Serial: le.Uint64(b), Window: le.Uint32(b[8:]), Depth: le.Uint32(b[12:])}
	return t, t.Window >= MinWindow && t.Window <= MaxWindow && t.Depth >= 1 && t.Depth <= MaxDepth
}

// A Verdict is the acceptor's last word.
type Verdict uint8

// The verdicts, by their numbers on the wire.
const (
	VerdictWelcome         Verdict = iota // frames follow
	VerdictCrossed                        // another connection between the two wins
	VerdictSlow                           // the handshake took too long
	VerdictSecret                         // the dialer's proof is wrong
	VerdictVersion                        // the versions differ
	VerdictClosing                        // the endpoint is closing
	VerdictBusy                           // the endpoint is full of what nobody reads
	VerdictNoDescriptors                  // the process is at its limit of open files
	VerdictCertificate                    // the dialer claims a name for which it has no certificate
	VerdictRejected                       // the program has rejected the connection
	VerdictBacklog                        // too many requests for a connection await its answer
	VerdictNoConnections                  // the dialer asks for a connection, and the endpoint has none
	VerdictOnlyConnections                // the other way round
)

// Welcome returns the message that admits a dialer.
func Welcome(t Terms) []byte { return verdictMessage(t, VerdictWelcome) }

// Refusal returns the message that turns a dialer away. It may be sent at any step.
func Refusal(v Verdict) []byte { return verdictMessage(Terms{}, v) }

// A verdict is the same in all versions, since it may come before one is agreed.
func verdictMessage(t Terms, v Verdict) message {
	return append(t.appendTo(newMessage(Version1, kindVerdict, verdictSize)), byte(v))
}

// VerdictFor returns the verdict that tells a dialer of an error from
// [Acceptor.Receive]. One that breaks the protocol gets none.
func VerdictFor(err error) (v Verdict, ok bool) {
	switch {
	case errors.Is(err, errWrongSecret):
		return VerdictSecret, true
	case errors.Is(err, fabric.ErrNotAdmitted):
		return VerdictVersion, true
	}
	return 0, false
}

// partingReason is what a verdict from [Dialer.Parting] means to the acceptor.
func partingReason(v Verdict) error {
	switch v {
	case VerdictCrossed:
		return ErrWithdrawn
	case VerdictSecret:
		return errors.New("it has another key, or the name of an endpoint that was here before")
	}
	return errOutOfTurn
}

// err is what a final refusal means to the dialer.
func (v Verdict) err() error {
	switch v {
	case VerdictSecret:
		return errWrongSecret
	case VerdictVersion:
		return notAdmitted("it lacks this side's version of the protocol, or an option that this side requires")
	case VerdictCertificate:
		return notAdmitted("it knows this side by a well-known name, and this side showed no certificate that it accepts for that name")
	case VerdictRejected:
		return fabric.ErrRejected
	case VerdictBacklog:
		return notAdmitted("its backlog is full of requests that it has not answered; try again later, or raise its Backlog")
	case VerdictNoConnections:
		return notAdmitted("it was not opened with Connected, and so takes no connections")
	case VerdictOnlyConnections:
		return notAdmitted("it was opened with Connected, and so is reached only by Connect")
	case VerdictClosing:
		return fabric.ErrPeerClosed
	case VerdictBusy:
		return notAdmitted("the endpoint is full of messages and events that nobody reads")
	case VerdictNoDescriptors:
		return fmt.Errorf("%w: its process is at its limit of descriptors (%w); raise ulimit -n there", fabric.ErrNotAdmitted, syscall.EMFILE)
	}
	return notAdmitted(fmt.Sprintf("refused with code %d", v))
}
