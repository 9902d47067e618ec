package metrics_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/metrics"
	"github.com/weft-fabric/weft/prov/sockets"
)

// visit has a new client write 100 bytes to the server, and returns the client's departure.
func visit(t *testing.T, server *testenv.Node, region fabric.Handle) (leave func()) {
	client := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	client.Finish(client.StartWrite(client.Insert(server.Name()), region, 0, make([]byte, 100)))
	return func() {
		require.NoError(t, client.Close())
		server.Until("the client is forgotten", func() bool { return len(server.PeerStats()) == 1 })
	}
}

func TestClientsComeAndGo(t *testing.T) {
	server := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	region := server.Expose(make([]byte, 100)).Handle()
	byHost := metrics.New(server, metrics.Config{})
	byHandle := metrics.New(server, metrics.Config{MaxLabels: 3, Label: func(p fabric.PeerStats) string { return p.Peer.String() }})
	for i := range uint64(10) {
		leave := visit(t, server, region)
		require.Equal(t, i+1, byHost.Read().Peers["127.0.0.1"].Served)
		byHandle.Read()
		leave()
	}
	visit(t, server, region)() // between two reads

	var s metrics.Snapshot
	require.NoError(t, json.Unmarshal([]byte(byHost.String()), &s))
	require.EqualValues(t, 11, s.Endpoint.Served)
	require.Equal(t, map[string]fabric.Traffic{
		"127.0.0.1":   {Served: 10, BytesServed: 1000, LinksMade: 10},
		metrics.Other: {Served: 1, BytesServed: 100, LinksMade: 1, LinksLost: 11},
	}, s.Peers)

	require.NoError(t, server.Close())
	s = byHandle.Read()
	require.Len(t, s.Peers, 3+1)
	require.EqualValues(t, 8, s.Peers[metrics.Other].Served)
}

func TestInsertedPeersGoByNameWithNoSecret(t *testing.T) {
	server := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Listen: "127.0.0.1:0", Key: "barley"}})
	server.ServeEcho()
	client := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	client.Ping(client.Insert(server.Name()), 8, 8)
	require.EqualValues(t, 2, metrics.New(client, metrics.Config{}).Read().Peers[server.Name().Parts().WellKnown].Sends)
}

type scripted struct {
	fabric.UnsupportedEndpoint
	peers []fabric.PeerStats
}

func (s *scripted) PeerStats() []fabric.PeerStats { return s.peers }

func TestEveryCountIsCarried(t *testing.T) {
	var all fabric.Traffic
	for i := range reflect.TypeOf(all).NumField() {
		reflect.ValueOf(&all).Elem().Field(i).SetUint(uint64(i + 1))
	}
	source := metrics.New(&scripted{peers: []fabric.PeerStats{{Traffic: all}, {Peer: 1, Name: "a", Traffic: all}}}, metrics.Config{})
	for read := range 2 {
		require.Equal(t, map[string]fabric.Traffic{"a": all, metrics.Other: all}, source.Read().Peers, fmt.Sprint(read))
	}
}
