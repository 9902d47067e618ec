package env

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryVariableIsKnown(t *testing.T) {
	source, err := os.ReadFile("env.go")
	require.NoError(t, err)
	var declared, known []string
	for _, m := range regexp.MustCompile(`"(WEFT_\w+)"`).FindAllSubmatch(source, -1) {
		declared = append(declared, string(m[1]))
	}
	for _, e := range Known {
		known = append(known, string(e.Name))
	}
	require.ElementsMatch(t, declared, known, "each variable needs an entry in Known")
}

func TestTypos(t *testing.T) {
	t.Setenv(string(Linger), "1s")
	t.Setenv("WEFTISH", "1")
	require.Empty(t, Typos())
	for name, want := range map[string]Variable{
		"WEFT_PROVIDR": Provider, "WEFT_PROVIDERS": Provider, "weft_log": Log, "WEFT_LOG_LEVEL": Log, "WEFT_IFACE": Interface,
		"WEFT_INTREFACE": Interface, "WEFT_PEERTIMEOUT": PeerTimeout, "WEFT_PORTS": PortRange, "WEFT_TRANSPORT": Transports,
		"WEFT_EAGER": EagerLimit, "WEFT_KEY": JobKey, "WEFT_ADVERTISE_ADDRESS": Advertise, "WEFT_XYZZY": "", "WEFT_": "",
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, "1")
			require.Equal(t, []Typo{{name, want}}, Typos())
		})
	}
}

func TestLeftOut(t *testing.T) {
	for text, want := range map[string]string{
		"": "", "shm,sockets": "ofi own verbs", " SHM; Sockets\r\n": "ofi own verbs", "^verbs": "verbs", "^shm ^own": "own shm", "shm,own,^shm": "ofi shm sockets verbs",
	} {
		names, err := LeftOut(text, "own", "shm")
		require.NoError(t, err, text)
		require.Equal(t, want, strings.Join(names, " "), text)
	}
	for text, want := range map[string]string{"tcp": "shm, sockets, verbs", "^own": "unknown", ",": "empty", "^ shm": "nothing straight after", "^shm,verbs": `"^verbs"`} {
		_, err := LeftOut(text)
		require.ErrorContains(t, err, want, text)
		require.ErrorContains(t, err, string(Transports))
	}
}

func FuzzParseChoice(f *testing.F) {
	f.Add("eth0, ib*;^docker0")
	f.Fuzz(func(t *testing.T, text string) {
		wanted, unwanted, err := ParseChoice(text)
		if err != nil {
			return
		}
		for _, item := range unwanted {
			wanted = append(wanted, "^"+item)
		}
		require.Equal(t, Words(text), wanted)
	})
}
