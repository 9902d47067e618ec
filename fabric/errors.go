package fabric

import (
	"errors"
	"fmt"
	"strings"
)

// Kinds of failure, for [errors.Is].
var (
	// ErrAgain is back-pressure: a queue is full. Make progress, and post
	// again. It is never wrapped, so == finds it.
	ErrAgain = errors.New("queue is full: read completions and try again")
	// ErrClosed reports a call on a closed object, or an operation that Close ended.
	ErrClosed = errors.New("closed")
	// ErrBusy reports an object or a channel number that is in use.
	ErrBusy = errors.New("in use")
	// ErrInvalid reports a wrong argument or setting.
	ErrInvalid = errors.New("invalid argument")
	// ErrNotSupported reports a request that the provider cannot serve.
	ErrNotSupported = errors.ErrUnsupported
	// ErrNoProvider reports that discovery found nothing. See [DiscoveryError].
	ErrNoProvider = errors.New("no provider found")
	// ErrNotFound reports a cancel that names no pending operation, or an unknown claim.
	ErrNotFound = errors.New("no such operation")
	// ErrCanceled ends an operation that was cancelled, and had no effect. The buffer
	// of a receive or a read may hold a part of the data.
	ErrCanceled = errors.New("operation canceled")
	// ErrUnconfirmed ends a write, an atomic, or a send with [Delivered] or [Transmitted],
	// that was cancelled while its peer did not answer. It may have taken effect, or
	// may still: a message whole, and a write perhaps in part.
	ErrUnconfirmed = errors.New("canceled before the peer answered, so it may have taken effect")
	// ErrUndelivered reports sends that had succeeded, and that the peer may never get.
	ErrUndelivered = errors.New("messages that were sent may not have arrived")
	// ErrNotStarted ends an operation whose [Trigger] counted an error, or was closed. It wraps that cause.
	ErrNotStarted = errors.New("not started, since what it waited for has failed")
	// ErrTruncated ends a receive whose buffer was shorter than the message.
	ErrTruncated = errors.New("message truncated")
	// ErrBadPeer reports a handle that was removed, reclaimed or never issued.
	ErrBadPeer = errors.New("peer is not in the address vector")
	// ErrPeerLost reports a link that broke or could not be made. The error
	// also wraps the cause, such as syscall.ECONNREFUSED or [ErrNotAdmitted].
	ErrPeerLost = errors.New("peer lost")
	// ErrPeerClosed is the cause of an ErrPeerLost whose peer said that it was
	// closing its endpoint. One that is far behind on its link may not get to say so.
	ErrPeerClosed = errors.New("it closed its endpoint")
	// ErrNotAdmitted reports a handshake that one side refused.
	ErrNotAdmitted = errors.New("not admitted")
	// ErrRejected is the cause of an ErrPeerLost whose listener called [Connector.Reject].
	ErrRejected = errors.New("it rejected the connection")
	// ErrProtocol reports bytes from a peer that break the wire protocol.
	ErrProtocol = errors.New("protocol violation")

	// ErrAccess reports a remote access that the target refused. The four
	// errors after it match it too, and say why.
	ErrAccess     = errors.New("remote access refused")
	ErrBadKey     = fmt.Errorf("%w: the key is wrong, or its region was closed", ErrAccess)
	ErrOutOfRange = fmt.Errorf("%w: the range is outside the region", ErrAccess)
	ErrNoRight    = fmt.Errorf("%w: the region was not registered with that right", ErrAccess)
	ErrMisaligned = fmt.Errorf("%w: an atomic's address must be a multiple of its element size", ErrAccess)
)

// An OpError is the failure of one call or operation.
type OpError struct {
	Op   string // what was tried, such as "send"
	Peer Peer   // the peer concerned, or AnyPeer for none
	Addr string // that peer's name without its secret, if known
	Err  error  // the cause
}

func (e *OpError) Error() string {
	s := "weft: " + e.Op
	if e.Peer != AnyPeer {
		s += ", " + e.Peer.String()
	}
	if e.Addr != "" {
		s += " (" + e.Addr + ")"
	}
	return fmt.Sprintf("%s: %v", s, e.Err)
}

// Unwrap returns the cause.
func (e *OpError) Unwrap() error { return e.Err }

// A Rejection says why discovery passed over one provider.
type Rejection struct {
	Provider string
	Err      error
}

// A DiscoveryError says, for each provider, what ruled it out.
// It matches [ErrNoProvider], and each of the reasons.
type DiscoveryError struct {
	Rejections []Rejection
}

func (e *DiscoveryError) Error() string {
	var b strings.Builder
	b.WriteString("weft: " + ErrNoProvider.Error())
	if len(e.Rejections) == 0 {
		b.WriteString(`: none is registered; import one, such as _ "github.com/weft-fabric/weft/prov/auto"`)
	}
	for _, r := range e.Rejections {
		fmt.Fprintf(&b, "\n  %s: %v", r.Provider, r.Err)
	}
	return b.String()
}

// Unwrap returns ErrNoProvider and the reasons.
func (e *DiscoveryError) Unwrap() []error {
	errs := []error{ErrNoProvider}
	for _, r := range e.Rejections {
		errs = append(errs, r.Err)
	}
	return errs
}

func invalid(format string, args ...any) error { // any: as in fmt
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
