// Package prometheus gives an endpoint's counts to Prometheus. It is a module of its
// own, so that the library does not depend on that client.
//
// Names that start with weft_peer_ have the label "peer", whose values are those of
// package [metrics]. For several endpoints, tell their collectors apart with
// [prometheus.WrapRegistererWith].
package prometheus

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/metrics"
)

// NewCollector returns a collector that reads the endpoint at each scrape.
func NewCollector(ep fabric.Endpoint, cfg metrics.Config) prometheus.Collector {
	return collector{metrics.New(ep, cfg)}
}

type collector struct{ source *metrics.Source }

// A series is one metric, and its value in a snapshot.
type series struct {
	name, help string
	value      uint64
}

// traffic lists what is counted both for each peer and in total.
func traffic(t fabric.Traffic) []series {
	return []series{
		{"messages_sent_total", "Messages accepted for sending.", t.Sends},
		{"sent_bytes_total", "Bytes in messages accepted for sending.", t.BytesSent},
		{"messages_received_total", "Receives that got a message.", t.Recvs},
		{"received_bytes_total", "Bytes that receives got.", t.BytesReceived},
		{"accesses_posted_total", "Remote reads, writes and atomics accepted for posting.", t.RemoteAccesses},
		{"accesses_served_total", "Peers' reads, writes and atomics that succeeded here.", t.Served},
		{"served_bytes_total", "Bytes in the accesses that were served.", t.BytesServed},
		{"accesses_denied_total", "Peers' reads, writes and atomics that were refused.", t.Denied},
		{"errors_total", "Operations that failed.", t.Errors},
		{"links_made_total", "Links that came up.", t.LinksMade},
		{"links_lost_total", "Links that went down.", t.LinksLost},
	}
}

func totals(s fabric.Stats) []series {
	return append(traffic(fabric.Traffic{
		Sends: s.Sends, BytesSent: s.BytesSent, Recvs: s.Recvs, BytesReceived: s.BytesReceived, RemoteAccesses: s.RemoteAccesses,
		Served: s.Served, BytesServed: s.BytesServed, Denied: s.Denied, Errors: s.Errors, LinksMade: s.LinksMade, LinksLost: s.LinksLost,
	}), []series{
		{"messages_announced_total", "Messages that were announced ahead of their payload.", s.Rendezvous},
		{"direct_transfers_total", "Payloads and remote accesses that a transport moved by itself.", s.Direct},
		{"messages_unexpected_total", "Messages that came before their receive.", s.Unexpected},
		{"messages_discarded_total", "Messages that a discarding receive dropped.", s.Discarded},
		{"matches_undone_total", "Matches that were undone, by a cancel or because the sender had paused.", s.Unmatched},
		{"posts_refused_total", "Posts refused because a queue was full.", s.Refused},
		{"connections_rejected_total", "Incoming connections and datagrams that were not admitted.", s.Rejected},
		{"datagrams_dropped_total", "Datagrams that there was no room to keep.", s.Dropped},
		{"fallbacks_total", "Dials that took a slower transport.", s.Fallbacks},
		{"links", "Links that are up.", uint64(s.Links)},
		{"regions", "Regions that are open.", uint64(s.Regions)},
		{"queued_bytes", "Memory for messages that no receive awaits.", uint64(s.QueuedBytes)},
		{"queued_announcements", "Announced messages that no receive awaits.", uint64(s.Announcements)},
	}...)
}

func describe(prefix string, list []series, labels ...string) (descs []*prometheus.Desc) {
	for _, s := range list {
		descs = append(descs, prometheus.NewDesc(prefix+s.name, s.help, labels, nil))
	}
	return descs
}

var (
	totalDescs    = describe("weft_", totals(fabric.Stats{}))
	peerDescs     = describe("weft_peer_", traffic(fabric.Traffic{}), "peer")
	transportDesc = prometheus.NewDesc("weft_transport", "A transport's own counts and levels.", []string{"transport", "name"}, nil)
)

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, descs := range [][]*prometheus.Desc{totalDescs, peerDescs, {transportDesc}} {
		for _, d := range descs {
			out <- d
		}
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	emit := func(desc *prometheus.Desc, kind prometheus.ValueType, value uint64, labels ...string) {
		m, err := prometheus.NewConstMetric(desc, kind, float64(value), labels...)
		if err != nil { // a label that is not UTF-8
			m = prometheus.NewInvalidMetric(desc, err)
		}
		out <- m
	}
	snapshot := c.source.Read()
	for i, s := range totals(snapshot.Endpoint) {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(s.name, "_total") {
			kind = prometheus.CounterValue
		}
		emit(totalDescs[i], kind, s.value)
	}
	for label, t := range snapshot.Peers {
		for i, s := range traffic(t) {
			emit(peerDescs[i], prometheus.CounterValue, s.value, label)
		}
	}
	for name, value := range snapshot.Endpoint.Transport {
		transport, name, _ := strings.Cut(name, ".")
		emit(transportDesc, prometheus.UntypedValue, value, transport, name)
	}
}
