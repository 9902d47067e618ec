package fabtests_test

import (
	"context"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/fabtests"
)

var faults = []struct {
	fault, caughtBy, detail string
	hangs                   bool
}{
	{fault: "drops", caughtBy: "matching/order/local", detail: "wrong message"},
	{fault: "drops", caughtBy: "messaging/sizes/procs", detail: "hung for", hangs: true},
	{fault: "repeats", caughtBy: "matching/order/procs", detail: "wrong message"},
	{fault: "reorders", caughtBy: "matching/order/single", detail: "wrong message"},
	{fault: "corrupts", caughtBy: "matching/order/procs-min", detail: "wrong bytes"},
	{fault: "completes-twice", caughtBy: "matching/order/local", detail: "ended twice"},
	{fault: "completes-twice", caughtBy: "matching/posted-masks/local", detail: "nothing accounts for"},
	{fault: "blocks", caughtBy: "messaging/sizes/local", detail: "hung", hangs: true},
	{fault: "panics", caughtBy: "messaging/sizes/local", detail: "panic: a fault"},
	{fault: "crashes", caughtBy: "messaging/completion/procs", detail: "panic: a crash"},
	{fault: "allocates", caughtBy: "cost/messages/single", detail: "allocations in"},
	{fault: "writes-wrong", caughtBy: "rma/visible/procs", detail: "wrong bytes"},
	{fault: "unsigned", caughtBy: "atomics/all/local", detail: "min on int32"},
	{fault: "never-flushes", caughtBy: "sending/flush/local", detail: "nothing has matched"},
	{fault: "never-revokes", caughtBy: "access/closed-region/procs", detail: "Error:"},
	{fault: "ignores-request", caughtBy: "request/inject/local", detail: "should have 12 item(s)"},
	{fault: "one-queue", caughtBy: "split/full/local", detail: "a receive beside a full CQ"},
	{fault: "never-counts", caughtBy: "domain/region-counter/local", detail: "hung", hangs: true},
	{fault: "forgets-data", caughtBy: "options/has-data/local", detail: "of a message to itself"},
	{fault: "reads-by-adding", caughtBy: "atomics/read/local", detail: "Not equal"},
	{fault: "never-refuses", caughtBy: "errors/unread/local", detail: "with no error read"},
	{fault: "keeps-memory", caughtBy: "memory/receives/single", detail: "still held"},
}

func TestMain(m *testing.M) {
	providers := []fabric.Provider{withFault("ephemeral"), withFault("sound"), released(false), released(true)}
	for _, f := range faults {
		providers = append(providers, withFault(f.fault))
	}
	fabtests.ServeChild(providers...)
	os.Exit(m.Run())
}

func only(name string) fabtests.Options {
	return fabtests.Options{Match: regexp.MustCompile("^" + name + "$"), Config: fabric.DomainConfig{Interface: "lo"}}
}

func run(t *testing.T, p fabric.Provider, o fabtests.Options) (results []fabtests.Result) {
	t.Helper()
	require.NoError(t, fabtests.Run(t.Context(), p, o, func(r fabtests.Result) { results = append(results, r) }))
	return results
}

func TestFaultsAreCaught(t *testing.T) {
	for _, f := range faults {
		t.Run(f.fault+"/"+f.caughtBy, func(t *testing.T) {
			o := only(f.caughtBy)
			control := run(t, withFault("sound"), o)[0]
			require.Equal(t, fabtests.Pass, control.Outcome, control.Detail)
			if f.hangs {
				o.Timeout = 300 * time.Millisecond
			}
			result := run(t, withFault(f.fault), o)[0]
			assert.Equal(t, fabtests.Fail, result.Outcome)
			assert.Contains(t, result.Detail, f.detail)
		})
	}
}

func TestWithoutWellKnownAddresses(t *testing.T) {
	for _, r := range run(t, withFault("ephemeral"), only("(admission/(key|well-known)|connection/refused|failure/restart|lifecycle/clients)/.*")) {
		assert.Equal(t, fabtests.Skip, r.Outcome, r.Case.Name)
		assert.Contains(t, r.Detail, "no well-known addresses")
	}
}

func TestAProviderOfTheReleasePasses(t *testing.T) {
	const later = "request/.*|detach/.*|domain/.*|cost/(requests|cancel)/.*|errors/detached/.*|vector/context/.*"
	for _, r := range run(t, released(false), only("("+later+"|errors/.*|memory/.*|split/.*|options/.*|(abandon|loss|paused)/.*|atomics/(read|ordered)/.*)")) {
		assert.Equal(t, fabtests.Skip, r.Outcome, r.Case.Name)
		assert.Regexp(t, "lacks the capability|reports no atomic read", r.Detail, r.Case.Name)
	}
	for _, r := range run(t, released(true), only("("+later+")")) {
		assert.Equal(t, fabtests.Skip, r.Outcome, r.Case.Name)
		assert.Contains(t, r.Detail, "does not support", r.Case.Name)
	}
	for _, r := range run(t, released(true), only("errors/un.*")) { // which need none of the later calls
		assert.Equal(t, fabtests.Pass, r.Outcome, "%s: %s", r.Case.Name, r.Detail)
	}
	for _, r := range run(t, released(false), only("(atomics/all/local|misuse/(closed|config)/local)")) {
		assert.Equal(t, fabtests.Pass, r.Outcome, "%s: %s", r.Case.Name, r.Detail)
	}
}

func TestTable(t *testing.T) {
	names, guarantees := map[string]bool{}, map[string]bool{}
	for _, c := range fabtests.Cases(fabtests.Options{}) {
		assert.Regexp(t, `^[a-z]+/[a-z-]+/[a-z-]+$`, c.Name)
		assert.NotEmpty(t, c.Checks, c.Name)
		assert.False(t, names[c.Name], "%s is there twice", c.Name)
		names[c.Name], guarantees[c.Guarantee] = true, true
	}
	assert.Len(t, guarantees, 19)
	assert.Greater(t, len(fabtests.Cases(fabtests.Options{Huge: true})), len(names))
}

func TestRunErrors(t *testing.T) {
	report := func(r fabtests.Result) { t.Errorf("%s was reported", r.Case.Name) }
	sound := withFault("sound")
	for _, o := range []fabtests.Options{only("no such case"), {Slowdown: -1}, {Timeout: -1}} {
		assert.ErrorIs(t, fabtests.Run(t.Context(), sound, o, report), fabric.ErrInvalid)
	}
	assert.ErrorIs(t, fabtests.Run(t.Context(), fabric.UnsupportedProvider{}, fabtests.Options{}, report), fabric.ErrNoProvider)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, fabtests.Run(ctx, sound, only(".*"), report), context.Canceled)
}
