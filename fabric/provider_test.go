package fabric_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	_ "github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/prov/sockets"
)

func names(infos []fabric.Info) (list []string) {
	for _, info := range infos {
		if info.Provider != "verbs" && info.Provider != "ofi" { // which depend on the machine
			list = append(list, info.Provider)
		}
	}
	return list
}

func TestDiscoverOrdersAndFilters(t *testing.T) {
	t.Setenv("WEFT_PROVIDER", "")
	require.Equal(t, []string{"auto", "sockets", "shm"}, names(must(fabric.Discover(fabric.Hints{}))))
	require.Equal(t, []string{"auto", "sockets"}, names(must(fabric.Discover(fabric.Hints{Caps: fabric.OtherHosts}))))
	t.Setenv("WEFT_PROVIDER", " SHM, Sockets\r\n")
	require.Equal(t, []string{"sockets", "shm"}, names(must(fabric.Discover(fabric.Hints{}))))
	require.Equal(t, []string{"auto"}, names(must(fabric.Discover(fabric.Hints{Provider: "Auto"}))))
}

func TestTransportsLimitDiscovery(t *testing.T) {
	t.Setenv("WEFT_PROVIDER", "")
	t.Setenv("WEFT_TRANSPORTS", "shm")
	infos := must(fabric.Discover(fabric.Hints{}))
	require.Equal(t, []string{"auto", "shm"}, names(infos))
	require.False(t, infos[0].Caps.Has(fabric.OtherHosts))
	require.Equal(t, []string{"sockets"}, names(must(fabric.Discover(fabric.Hints{Provider: "sockets"}))))
	t.Setenv("WEFT_TRANSPORTS", "^shm,^verbs,^ofi,^sockets")
	_, err := fabric.Discover(fabric.Hints{})
	require.ErrorContains(t, err, "WEFT_TRANSPORTS")
}

func TestDiscoveryErrorsSayWhy(t *testing.T) {
	for want, hints := range map[string]fabric.Hints{
		"sokets: the request names an unknown provider": {Provider: "shm,sokets"},
		"shm: lacks the capability other-hosts":         {Provider: "shm", Caps: fabric.OtherHosts},
		"wanted 1048576 bytes, offers 4096":             {InjectSize: 1 << 20},
		`auto: invalid argument: wanted interface "x0"`: {Provider: "auto", Config: fabric.DomainConfig{Interface: "x0"}},
		"PeerTimeout is -1s":                            {Config: fabric.DomainConfig{PeerTimeout: -time.Second}},
	} {
		_, err := fabric.Discover(hints)
		require.ErrorIs(t, err, fabric.ErrNoProvider)
		require.ErrorContains(t, err, want)
	}
}

func TestEnvironment(t *testing.T) {
	for name, bad := range map[string]string{
		"WEFT_LOG": "loud", "WEFT_PEER_TIMEOUT": "30", "WEFT_CONNECT_TIMEOUT": "-1s", "WEFT_LINGER": "soon",
		"WEFT_UNEXPECTED_BYTES": "0", "WEFT_CACHE_ENTRIES": "-2", "WEFT_CACHE_BYTES": "1X",
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, bad)
			_, err := fabric.Discover(fabric.Hints{})
			require.ErrorIs(t, err, fabric.ErrInvalid)
			require.ErrorContains(t, err, name+`="`+bad+`": want `)
		})
	}
	t.Setenv("WEFT_PEER_TIMEOUT", " 2 S\n")
	t.Setenv("WEFT_LINGER", "1s")
	t.Setenv("WEFT_UNEXPECTED_BYTES", "8 MiB")
	t.Setenv("WEFT_CACHE_ENTRIES", "0")
	t.Setenv("WEFT_LOG", "Warn")
	t.Setenv("WEFT_EAGER_LIMIT", "4k")
	t.Setenv("WEFT_WAIT", "Sleep")
	got := must(fabric.Query(sockets.Provider(), fabric.Hints{Config: fabric.DomainConfig{Linger: time.Minute}})).Config
	require.NotNil(t, got.Logger)
	require.Equal(t, fabric.DomainConfig{
		Logger: got.Logger, PeerTimeout: 2 * time.Second, Linger: time.Minute, UnexpectedBytes: 8 << 20, CacheEntries: -1,
		EagerLimit: 4 << 10, Spin: -1,
	}, got)
}

func TestMisuse(t *testing.T) {
	_, err := fabric.Info{}.Open()
	require.ErrorIs(t, err, fabric.ErrInvalid)
	require.Panics(t, func() { fabric.Register(sockets.Provider()) })
	require.ErrorIs(t, fabric.UnsupportedEndpoint{}.Send(nil, fabric.SendOp{}), errors.ErrUnsupported)
}
