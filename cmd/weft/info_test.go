package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
)

func TestInfo(t *testing.T) {
	rows := objects(t, succeed(t, weft(t, "info", "--json")))
	require.Len(t, rows, len(fabric.Providers()))
	for _, row := range rows {
		assert.Equal(t, row["available"], row["reason"] == "", "%v", row)
	}
	rows = objects(t, succeed(t, weft(t, "WEFT_PROVIDER=shm", "info", "--json", "--provider", " SOCKETS\r\n")))
	require.Len(t, rows, 1)
	assert.Equal(t, "sockets", rows[0]["provider"])
	assert.Contains(t, rows[0]["capabilities"], "tagged")
	assert.Contains(t, rows[0]["limits"], "inject_size")
	assert.NotEmpty(t, rows[0]["devices"])
	assert.Contains(t, succeed(t, weft(t, "info")), "sockets: available\n")
}

func TestInfoListsVariables(t *testing.T) {
	const secret = "open-sesame"
	run := func(args ...string) (stdout, stderr string) {
		e := finish(t, weft(t, append([]string{"WEFT_JOB_KEY=" + secret, "WEFT_JOBKEY=" + secret, "WEFT_LINGER=7s"}, args...)...))
		require.Zero(t, e.status, e.stderr)
		assert.NotContains(t, e.stdout+e.stderr, secret)
		return e.stdout, e.stderr
	}
	text, warnings := run("info")
	assert.Regexp(t, `WEFT_LINGER +"7s"`, text)
	assert.Regexp(t, `WEFT_PEER_TIMEOUT +not set: 30s`, text)
	assert.Regexp(t, `^.*WEFT_JOBKEY.*did you mean WEFT_JOB_KEY\?"\n$`, warnings)

	lines, warnings := run("WEFT_LOG=off", "info", "--variables", "--json")
	assert.Empty(t, warnings)
	rows := objects(t, lines)
	require.Len(t, rows, len(env.Known))
	for i, e := range env.Known {
		assert.Contains(t, text, e.Name)
		assert.EqualValues(t, e.Name, rows[i]["variable"])
		assert.Equal(t, e.Name == env.Linger, rows[i]["value"] == "7s")
	}
}

func TestInfoKnowsEveryCapability(t *testing.T) {
	manual, err := os.ReadFile("../../docs/command.md")
	require.NoError(t, err)
	for c := fabric.Messages; !strings.HasPrefix(c.String(), "bit-"); c <<= 1 {
		parsed, err := parseCaps(c.String())
		require.NoError(t, err)
		assert.Equal(t, c, parsed)
		assert.Contains(t, string(manual), "`"+c.String()+"`")
	}
	wanted := []string{"requests", "domain-objects", "split-cq", "send-options", "ordered-atomics"}
	rows := objects(t, succeed(t, weft(t, "info", "--json", "--provider", "sockets", "--caps", strings.Join(wanted, ","))))
	assert.Subset(t, rows[0]["capabilities"], wanted)
}

// Each way to find nothing says, through the API and the command alike, what
// ruled out each provider.
func TestDiscoveryExplainsItself(t *testing.T) {
	t.Setenv("WEFT_PROVIDER", "")
	t.Setenv("WEFT_INTERFACE", "lo")
	infos, err := fabric.Discover(fabric.Hints{Provider: "sockets"})
	require.NoError(t, err)
	offered := infos[0].Limits.InjectSize

	for _, c := range []struct {
		name, env, flags string
		hints            fabric.Hints
		provider         string // one whose reason is checked
		reason           string
	}{
		{"misspelt provider", "", "--provider sokets", fabric.Hints{Provider: "sokets"}, "sokets", "unknown provider.*sockets"},
		{"verbs with no device", "WEFT_INTERFACE=absent0", "--provider verbs", fabric.Hints{Provider: "verbs"}, "verbs", "tag|device|librar"},
		{"missing interface", "WEFT_INTERFACE=absent0", "--provider sockets", fabric.Hints{Provider: "sockets"}, "sockets", `absent0.*\blo\b`},
		{"unsupported capability", "", "--provider sockets,shm --caps device-atomics",
			fabric.Hints{Provider: "sockets,shm", Caps: fabric.DeviceAtomics}, "shm", "wanted device-atomics, offers .*tagged"},
		{"oversized inject", "", "--inject-size 1G", fabric.Hints{InjectSize: 1 << 30}, "sockets", fmt.Sprint("wanted 1073741824 bytes, offers ", offered)},
		{"filter that excludes all", "WEFT_PROVIDER=shm", "--caps other-hosts", fabric.Hints{Caps: fabric.OtherHosts}, "sockets", `left out by WEFT_PROVIDER "shm"`},
	} {
		t.Run(c.name, func(t *testing.T) {
			if name, value, ok := strings.Cut(c.env, "="); ok {
				t.Setenv(name, value)
			}
			_, err := fabric.Discover(c.hints)
			require.ErrorIs(t, err, fabric.ErrNoProvider)
			var why *fabric.DiscoveryError
			require.ErrorAs(t, err, &why)
			reasons := map[string]string{}
			for _, r := range why.Rejections {
				reasons[r.Provider] = r.Err.Error()
			}
			for _, p := range fabric.Providers() {
				assert.NotEmpty(t, reasons[p.Name()], p.Name())
			}
			assert.Regexp(t, c.reason, reasons[c.provider])

			e := finish(t, weft(t, strings.Fields(c.env+" info --json "+c.flags)...))
			assert.Equal(t, 1, e.status)
			for provider, reason := range reasons {
				assert.Contains(t, e.stderr, provider+": "+reason)
			}
			for _, row := range objects(t, e.stdout) {
				assert.Equal(t, false, row["available"])
				assert.Equal(t, reasons[fmt.Sprint(row["provider"])], row["reason"])
			}
		})
	}
}
