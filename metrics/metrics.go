// Package metrics publishes an endpoint's counts, in total and for each peer, through
// [expvar]. The module metrics/prometheus gives the same to Prometheus.
//
// Peers are grouped by a label, and the number of labels is bounded, so that clients may
// come and go. Counts never fall. Nothing is done between two reads, and a read takes the
// endpoint's lock, so its CQ must not have [fabric.CQConfig.SingleGoroutine].
package metrics

import (
	"cmp"
	"encoding/json"
	"maps"
	"sync"

	"github.com/weft-fabric/weft/fabric"
)

// Other is the label of all traffic that has no other: that of peers beyond [Config.MaxLabels], and
// what a peer did between the last read and the end of its handle.
const Other = "other"

// Config holds the settings of a [Source]. The zero value has the defaults.
type Config struct {
	// Label names a peer. Peers with one label are added up. If it returns "", the traffic
	// since the last read counts as [Other]. The default is [DefaultLabel].
	Label func(fabric.PeerStats) string
	// MaxLabels bounds the labels beside Other. The first to be seen are kept for
	// good. Default 256; a negative value allows none.
	MaxLabels int
}

// DefaultLabel is the name of a peer that was inserted. For any other it is the IP address, with no
// port, or else the transport, such as "shm".
func DefaultLabel(p fabric.PeerStats) string {
	switch {
	case p.Name != "":
		return p.Name
	case p.Remote.IsValid():
		return p.Remote.Addr().String()
	}
	return p.Path
}

// A Source reads one endpoint's counts. It is an [expvar.Var], and safe for use from many goroutines.
type Source struct {
	ep  fabric.Endpoint
	cfg Config

	mu      sync.Mutex
	handles map[fabric.Peer]seen // at the last read
	labels  map[string]fabric.Traffic
	other   fabric.Traffic
}

type seen struct {
	label string
	fabric.Traffic
}

// New returns a source for the endpoint. It needs no closing, and goes on working after the endpoint's Close.
func New(ep fabric.Endpoint, cfg Config) *Source {
	if cfg.Label == nil {
		cfg.Label = DefaultLabel
	}
	cfg.MaxLabels = cmp.Or(cfg.MaxLabels, 256)
	return &Source{ep: ep, cfg: cfg, labels: map[string]fabric.Traffic{}}
}

// A Snapshot is the result of one read.
type Snapshot struct {
	Endpoint fabric.Stats
	// Peers has the counts by label. It is empty for a provider without [fabric.Operations].
	Peers map[string]fabric.Traffic
}

// Read returns the counts as they are now.
func (s *Source) Read() Snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	peers := s.ep.PeerStats()
	var rest fabric.Traffic
	handles := make(map[fabric.Peer]seen, len(peers))
	for _, p := range peers {
		rest.Add(p.Traffic)
		if p.Peer == fabric.AnyPeer {
			continue
		}
		before := s.handles[p.Peer]
		label := cmp.Or(s.cfg.Label(p), before.label) // a link that is down has no address
		handles[p.Peer] = seen{label, p.Traffic}
		if sum, known := s.labels[label]; known || label != "" && label != Other && len(s.labels) < s.cfg.MaxLabels {
			sum.Add(excess(p.Traffic, before.Traffic))
			s.labels[label] = sum
		}
	}
	s.handles = handles
	for _, t := range s.labels {
		rest = excess(rest, t)
	}
	s.other.Add(excess(rest, s.other))

	snapshot := Snapshot{s.ep.Stats(), maps.Clone(s.labels)}
	if len(peers) > 0 {
		snapshot.Peers[Other] = s.other
	}
	return snapshot
}

// String returns a [Snapshot] as JSON.
func (s *Source) String() string {
	text, _ := json.Marshal(s.Read()) // it holds only numbers and strings
	return string(text)
}

// excess is a-b, but never below 0. When two handles turn out to be one peer, their counts are seen twice.
func excess(a, b fabric.Traffic) fabric.Traffic {
	d := func(a, b uint64) uint64 { return a - min(a, b) }
	return fabric.Traffic{
		Sends: d(a.Sends, b.Sends), BytesSent: d(a.BytesSent, b.BytesSent),
		Recvs: d(a.Recvs, b.Recvs), BytesReceived: d(a.BytesReceived, b.BytesReceived),
		RemoteAccesses: d(a.RemoteAccesses, b.RemoteAccesses),
		Served:         d(a.Served, b.Served), BytesServed: d(a.BytesServed, b.BytesServed), Denied: d(a.Denied, b.Denied),
		Errors: d(a.Errors, b.Errors), LinksMade: d(a.LinksMade, b.LinksMade), LinksLost: d(a.LinksLost, b.LinksLost),
	}
}
