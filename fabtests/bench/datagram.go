package bench

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// With datagrams, control messages still go over the reliable endpoint. The payload
// has an endpoint of its own on the same queue, for the length of one measurement.

const (
	// lossLimit is the silence after which a step is taken to wait for a datagram that was lost.
	lossLimit = 10 * time.Second
	groupPort = 23618
)

// These are added to a request, so that a server of another kind can refuse it.
const (
	overDatagrams = 1 << 62
	overMulticast = 1 << 63
)

func (c Config) medium() uint64 {
	switch {
	case c.Multicast:
		return overMulticast
	case c.Datagram:
		return overDatagrams
	}
	return 0
}

// carries reports what keeps a node from a test.
func (c Config) carries(t Test) error {
	if c.medium() != 0 && t != Latency && t != Rate && t != Bandwidth {
		return fmt.Errorf("%w: datagrams have only the tests latency, rate and bandwidth", fabric.ErrInvalid)
	}
	return nil
}

// prepare gives a kind of work the endpoint for its payload.
func (l *link) prepare(k *kind, size int) (work, error) {
	l.data, l.dataPeer = l.ep, l.peer
	if l.cfg.medium() == 0 {
		return k.prepare(l, size)
	}
	ep, err := l.domain.OpenEndpoint(fabric.EndpointConfig{CQ: l.cq, Addresses: l.addresses, Datagram: true, Listen: l.besideLink()})
	if err != nil {
		return work{}, err
	}
	l.data, l.dataPeer = ep, fabric.AnyPeer
	var w work
	if err = l.meetOverDatagrams(); err == nil {
		w, err = k.prepare(l, size)
	}
	w.close = func() error {
		_, _ = ep.Leave(l.group), l.addresses.Remove(l.dataPeer) // each fails if there is none
		return ep.Close()
	}
	return w, err
}

// besideLink returns an address on the interface that the link uses, or none if that is unknown.
func (l *link) besideLink() string {
	info, _ := l.ep.PeerInfo(l.peer)
	switch {
	case info.Path == "shm":
		return "127.0.0.1:0"
	case info.Path == "sockets" && info.Local.IsValid():
		return netip.AddrPortFrom(info.Local.Addr(), 0).String()
	}
	return ""
}

// meetOverDatagrams has the nodes swap names. With multicast, each joins a group that the other sends to.
func (l *link) meetOverDatagrams() (err error) {
	own := l.data.Name()
	if l.cfg.Multicast {
		group := fmt.Sprintf("239.%d.%d.%d:%d", 192+l.rank, byte(l.tags>>8), byte(l.tags>>16), groupPort)
		if own, err = fabric.ParseName(group); err != nil {
			return err
		}
		own = own.WithKey(strconv.FormatUint(l.tags, 16))
		if l.group, err = l.data.Join(own); err != nil {
			return err
		}
	}
	text, err := own.MarshalBinary()
	if l.rank == 1 {
		l.tell(0, text)
	}
	_, theirs := l.hear()
	if l.rank == 0 {
		l.tell(0, text)
	}
	var other fabric.Name
	if err = cmp.Or(err, l.err, other.UnmarshalBinary(theirs)); err == nil {
		l.dataPeer, err = l.addresses.Insert(other)
	}
	return err
}

var errLoss = errors.New("a datagram was lost, which these tests do not repair: a window of 64 may be too much for the receiver's buffer (net.core.rmem_max)")
