package engine

import (
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// A Transport is one medium.
type Transport interface {
	// Name is the transport's name in lower case, as it appears in addresses.
	Name() string
	// Probe says what the transport offers on this machine. If it is unavailable,
	// the error says why, and what to do.
	Probe(fabric.DomainConfig) (Traits, error)
	// Open opens it for one domain. In both calls, the defaults of the logger
	// and the times are filled in.
	Open(fabric.DomainConfig) (Device, error)
}

// Traits describe a transport.
type Traits struct {
	Devices []fabric.Device
	// OtherHosts says that it reaches beyond this host.
	OtherHosts bool
	// Private says that nobody but the two ends can read or alter its bytes, so
	// [fabric.DomainConfig.Encrypt] leaves its links in the clear.
	Private bool
	// Coalesce says that a call of Send costs much more than a small copy. The
	// engine then gathers each burst of small frames into one call.
	Coalesce bool
	// DeviceAtomics says that its links' [Mover] does FetchAdd and CompareSwap.
	DeviceAtomics bool
	// PullsNeedSender says that a pull ends only with the help of the sender's process. If that
	// pauses, the engine has the [Stopper] give the pull up, and goes on in frames.
	PullsNeedSender bool
	// Batch is the number of bytes of large payloads that the engine offers to
	// one call of Send. Small frames wait behind that much. Default 1 MiB.
	Batch int
	// EagerLimit and AwaitedLimit spare larger messages the round trip of an
	// announcement, unless the caller has set [fabric.EndpointConfig.EagerLimit]. A
	// message that finds credit in hand goes with its payload if it is within the
	// first or, on a channel whose large messages keep finding their receives posted,
	// within the second. One that would have to wait for credit is announced.
	EagerLimit, AwaitedLimit int
	// PacketSize is the bytes in the largest packet of a [DatagramDevice], and Multicast
	// says that its ports are [MulticastPort]s.
	PacketSize int
	Multicast  bool
	// HeadStart is how long a dial may be silent before a slower transport is tried, if
	// the medium needs more than the engine's eighth of the connect timeout. It gets
	// at most three quarters of that timeout.
	HeadStart time.Duration
}

// A Device is a transport that is open in one domain.
type Device interface {
	// OpenPort starts to listen for one endpoint, unless that is DialOnly.
	OpenPort(*Host) (Port, error)
	// Close comes after the last port is closed.
	Close() error
}

// A Port is one endpoint's presence on a medium.
type Port interface {
	// Addresses lists where peers can dial it, best first. The engine fills in
	// their Transport. For a well-known endpoint each is an ip:port.
	Addresses() []fabric.Address
	// Dial starts a link. Conn.Up or Conn.Down follows, and the engine gives up
	// by itself if neither does in time.
	Dial(Target, *Conn) (Link, error)
	// Poll looks for work where that is quicker than waiting for a [Watcher],
	// and reports whether it found any. It runs in every progress call, and should
	// make no system call when the port is idle. It may spread its links over
	// several calls, unless thorough is set.
	Poll(thorough bool) bool
	// Arm comes before a sleep. It sees to it that any new work makes a watched
	// descriptor ready, then looks once more, and returns false if Poll has work
	// already. It makes no upcall.
	Arm() bool
	// Close comes after the last link is closed.
	Close() error
}

// A Target is what to dial.
type Target struct {
	// Addr is from the peer's Port.Addresses or, if WellKnown is set, an ip:port.
	Addr      string
	WellKnown bool
}

// A Link is one connection.
type Link interface {
	// Send hands the medium as many leading bytes of the pieces as it can take
	// now, and returns their number. It keeps no reference to them, and they
	// travel with no further call, unless the link is a [Holder]. No piece is empty.
	// After a short count, the engine sends nothing until Conn.Writable.
	Send(pieces [][]byte) int
	// Shutdown says that nothing more will be sent, and reports whether all that
	// was sent would reach the peer if the link were closed now. The engine asks
	// again, while it polls, until the answer is yes or time is up.
	Shutdown() bool
	// Close frees the link, and makes the peer's side go down. The engine calls
	// it once for every link, also after Conn.Down. When it returns, no upcall
	// follows, all offers are void, and no transfer touches its buffers.
	Close()
	// String describes the link for people.
	String() string
}

// An Admitter is a [Link] with work to do once the peer has proved itself, such
// as sharing memory or opening remote access. The dialing side's Admit comes
// first, and each comes before that side sends its last handshake message.
// An error ends the link, and the dialer tries its next address.
type Admitter interface {
	Admit() error
}

// A Framer is a [Link] whose medium is memory, so that a small frame is best built
// where the peer will read it.
type Framer interface {
	// SendFrame sends four little-endian words, and then the payload. It takes all
	// or, if it returns false, nothing, and then they go through Send. The upper
	// half of a is the payload's length. See [Conn.ReceiveFrame].
	SendFrame(a, b, c, d uint64, payload []byte) bool
}

// A Holder is a [Link] whose medium may need further polls to move what Send has taken.
// A send completes only when its bytes are no longer held. Those that are held at
// Shutdown count as sent. A Holder's transport must refuse [fabric.DomainConfig.Encrypt].
type Holder interface {
	// Held counts the last bytes given to Send that still depend on this process. When it
	// falls, [Conn.Released] follows, before any answer to those bytes is received.
	Held() int
}

// A Tracker is a [Link] that knows how far its bytes have come. Over any other, what a
// peer had not read when it died is lost with no report, and [fabric.Transmitted] acts as Delivered.
type Tracker interface {
	// Outstanding counts the last bytes given to Send and SendFrame that have not reached
	// the peer's host. After Conn.Down it adds those that the peer had not read. Where
	// it cannot tell, it counts too many.
	Outstanding() int
}

// A Reporter is a [Port] with counts of its own, for [fabric.Stats].
type Reporter interface {
	Report(add func(name string, value uint64))
}

// A Watcher is told that a descriptor is ready, with the events of epoll(7).
type Watcher func(events uint32)
