package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestPortRange(t *testing.T) {
	for text, want := range map[string][2]uint16{"": {}, "7000": {7000, 7000}, "7000-7099": {7000, 7099}, "1 : 65535": {1, 65535}, "5..6": {5, 6}} {
		first, last, err := parsePortRange(text)
		require.NoError(t, err, text)
		require.Equal(t, want, [2]uint16{first, last}, text)
	}
	for _, text := range []string{"0", "0-9", "9-8", "1-65536", "7000-", "-7000", "7000,7001", "1-2-3", "http"} {
		_, _, err := parsePortRange(text)
		require.ErrorIs(t, err, fabric.ErrInvalid, text)
	}
}

func TestAdvertise(t *testing.T) {
	for text, want := range map[string][]advertised{
		"":                        nil,
		"203.0.113.7":             {{"203.0.113.7", 0}},
		"Node-1.test:80; [::1]":   {{"Node-1.test", 80}, {"::1", 0}},
		"2001:db8::1,[fd00::1]:7": {{"2001:db8::1", 0}, {"fd00::1", 7}},
	} {
		got, err := parseAdvertise(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{",", "0.0.0.0", ":7000", "a:0", "a:http", "a:", "10.1.0.300", "7000", "10.0.0.0/8", "tcp://a:1", "fe80::1%eth0", "a,b,c,d,e"} {
		_, err := parseAdvertise(text)
		require.ErrorIs(t, err, fabric.ErrInvalid, text)
	}
}

func FuzzNetworkSettings(f *testing.F) {
	f.Add("7000-7099")
	f.Add("node:7,[::1]")
	f.Fuzz(func(t *testing.T, text string) {
		if first, last, err := parsePortRange(text); err == nil && text != "" {
			require.True(t, 0 < first && first <= last)
		}
		list, _ := parseAdvertise(text)
		for _, a := range list {
			_, err := fabric.NameParts{WellKnown: a.hostPort(65535)}.Name()
			require.NoError(t, err)
		}
	})
}

func TestDomainSetsTheEagerLimit(t *testing.T) {
	for _, c := range []struct {
		domain, endpoint, size int
		announced              uint64
	}{{100, 0, 100, 0}, {100, 0, 101, 1}, {100, 200, 101, 0}, {0, 0, 1 << 20, 1}, {1 << 20, 0, 1 << 20, 0}} {
		net := newSimNet(1)
		net.traits.EagerLimit = 64 << 10
		open := func() *rig {
			return newRig(t, net, fabric.DomainConfig{EagerLimit: c.domain}, fabric.EndpointConfig{EagerLimit: c.endpoint})
		}
		a, b := open(), open()
		check(a.ep.Send(make([]byte, c.size), fabric.SendOp{To: a.insert(b.ep.Name())}))
		runAll(a, b)
		require.EqualValues(t, 1, b.ep.Stats().Unexpected)
		require.EqualValues(t, c.announced, b.ep.Stats().Announcements, c)
	}
}
