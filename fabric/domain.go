package fabric

import (
	"context"
	"crypto/tls"
	"log/slog"
	"strconv"
	"time"
)

// DomainConfig holds the settings that an operator may need. [Discover] fills
// each zero field from the environment variable named beside it, and a field
// that is still zero takes its default.
type DomainConfig struct {
	// Transports limits a provider that has several, such as auto, to some of shm, verbs, ofi
	// and sockets: "shm,sockets", or "^verbs" for all but one. WEFT_TRANSPORTS.
	Transports string
	// Interface lists what to listen on and to send by, with commas between: network
	// interfaces (eth0), RDMA devices and their ports (mlx5_0:1), patterns of those (ib*),
	// IP addresses and subnets (10.1.0.0/16), and then exclusions (^docker0). By
	// default the provider offers all that other hosts may reach. WEFT_INTERFACE.
	Interface string
	// PortRange, such as "7000-7099", has the ports for endpoints that have none of their
	// own: those with an ephemeral name, or port 0 in Listen. WEFT_PORT_RANGE.
	PortRange string
	// Advertise lists up to four of host or host:port at which others reach this host, for when
	// those are translated. They come first in a name. WEFT_ADVERTISE.
	Advertise string
	// SharedDir is a folder that containers of one host have in common, under any path.
	// They then reach each other by shared memory. WEFT_SHARED_DIR.
	SharedDir string
	// Logger gets the log. The default is silence. WEFT_LOG names a level, for
	// a log on standard error.
	Logger *slog.Logger
	// PeerTimeout is how long a peer's kernel or device may stay silent. A shorter
	// outage loses nobody, and a longer one is found a little after this time.
	// Default 30 s. WEFT_PEER_TIMEOUT.
	PeerTimeout time.Duration
	// ConnectTimeout bounds the search for an address that answers, a dial's wait
	// for descriptors on either side, and the time that a caller has to finish its
	// handshake. Default 10 s. Unless it is set, a search in which nothing answers
	// goes on for PeerTimeout, if that is longer. WEFT_CONNECT_TIMEOUT.
	ConnectTimeout time.Duration
	// Linger bounds the time that closing an endpoint spends on delivering.
	// Default 5 s. WEFT_LINGER.
	Linger time.Duration
	// EagerLimit is the default of [EndpointConfig.EagerLimit]. It also raises that of
	// the Window, as far as it needs. WEFT_EAGER_LIMIT.
	EagerLimit int
	// Spin is the default of [CQConfig.Spin]. WEFT_WAIT is such a time, "sleep" or "spin".
	Spin time.Duration
	// UnexpectedBytes caps each endpoint's memory for messages that no receive
	// awaits, beyond one [EndpointConfig.Window] for each peer and channel.
	// Default 64 MiB. WEFT_UNEXPECTED_BYTES.
	UnexpectedBytes int
	// CacheEntries and CacheBytes bound the registration cache of a provider
	// that has one. A negative CacheEntries turns the cache off.
	// WEFT_CACHE_ENTRIES (where 0 is off) and WEFT_CACHE_BYTES.
	CacheEntries, CacheBytes int
	// Encrypt demands TLS 1.3 on every link of the domain's endpoints, except over
	// shared memory. It needs no certificates: each connection is bound to the secret
	// of the name that was dialed. A peer that does not ask for it follows, and one
	// that cannot is refused. RDMA devices are not used. WEFT_ENCRYPT, on or off.
	Encrypt bool
	// TLS is Encrypt with the caller's certificates, and over shared memory too. It serves
	// both for dialing and for accepting, and its callbacks run on other goroutines. Without
	// a ServerName, a certificate must be valid for the host of a well-known name, and
	// may have any host for an ephemeral one. Do not change it after the domain is open.
	TLS *tls.Config `json:"-"`
}

// A Domain is an open provider. The objects opened in it work only with each
// other. Implementations embed [UnsupportedDomain].
type Domain interface {
	OpenCQ(CQConfig) (CQ, error)
	OpenAddressVector() (AddressVector, error)
	OpenEndpoint(EndpointConfig) (Endpoint, error)
	// OpenCounter opens a counter for all the domain's endpoints and regions. Its
	// Wait makes progress on each CQ whose operations it has counted or, once a
	// region of the domain has it, on every CQ.
	OpenCounter() (Counter, error)
	// Register makes a region that peers reach through any of the domain's
	// endpoints, present or future, with one handle. Its counter must be the
	// domain's too. Closing it counts as a call on every endpoint.
	Register(buf []byte, cfg RegionConfig) (Region, error)
	// Close closes the endpoints, and then all else that is open in the domain.
	Close() error

	embedsUnsupportedDomain()
}

// A Peer is the handle of a remote endpoint in one address vector. A stale
// handle is an error, and never names another peer.
type Peer uint64

// AnyPeer, the zero Peer, matches every sender.
const AnyPeer Peer = 0

func (p Peer) String() string {
	if p == AnyPeer {
		return "any peer"
	}
	s := "peer " + strconv.FormatUint(uint64(uint32(p)), 10)
	if reuse := uint64(p >> 32); reuse != 0 {
		s += "." + strconv.FormatUint(reuse, 10)
	}
	return s
}

// An AddressVector turns names into handles. Several endpoints may share one.
// Implementations embed [UnsupportedAddressVector].
//
// An admitted sender that is not in the vector gets a handle too, which can be
// answered. A later Insert of its name adopts that handle. Otherwise it goes
// stale once its link is down and none of its messages is queued.
//
// An Insert of an address that the sender does not know as its own, such as a translated
// one, gives a new handle. The sender's link and messages pass to that when it is first used.
type AddressVector interface {
	// Insert adds a name. It makes no link, but looks up the host of a
	// well-known address, as a dial that fails does again. Inserts are counted: the same name gives the same
	// handle, which lasts until it has been removed as often.
	Insert(Name) (Peer, error)
	// InsertAll inserts all the names or, on an error, none.
	InsertAll([]Name) ([]Peer, error)
	// InsertContext is InsertAll, but gives up on a look-up when ctx ends. The
	// error then matches ctx.Err(). It needs [DomainObjects].
	InsertContext(ctx context.Context, names ...Name) ([]Peer, error)
	// Remove undoes one Insert. The last one acts as [Endpoint.Disconnect],
	// with [ErrBadPeer], and drops the peer's unreceived messages.
	Remove(Peer) error
	// Lookup returns the name that was inserted, or the zero Name for a sender
	// that was not.
	Lookup(Peer) (Name, error)
	// Close fails with [ErrBusy] while an endpoint uses the vector.
	Close() error

	embedsUnsupportedAddressVector()
}
