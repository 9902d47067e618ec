package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/testenv"
)

func init() { helpers["test-doctor"] = execHampered }

// execHampered takes arguments like 1:hardship=value, which each befall one rank, and then those of weft.
func execHampered(args []string) (err error) {
	runtime.LockOSThread()
	for ; args[0] != "doctor" && err == nil; args = args[1:] {
		text, mine := strings.CutPrefix(args[0], os.Getenv("PMI_RANK")+":")
		what, value, _ := strings.Cut(text, "=")
		number, _ := strconv.ParseUint(value, 10, 64)
		switch {
		case !mine:
		case what == "net":
			var fd int
			if fd, err = unix.Open(value, unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
				err = unix.Setns(fd, unix.CLONE_NEWNET)
			}
		case what == "seccomp":
			err = testenv.DenySyscalls(unix.EPERM, unix.SYS_PROCESS_VM_READV)
		case what == "memlock":
			err = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: number, Max: number})
		case what == "nofile":
			err = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: number, Max: number})
		default:
			err = os.Setenv(what, value)
		}
	}
	if err != nil {
		return err
	}
	return unix.Exec(self, append([]string{self}, args...), os.Environ())
}

// A checkup is the JSON output of one examination.
type checkup struct {
	ending
	pairs    []pairRow
	findings map[string]finding // the worst of each kind
	summary  summaryRow
}

func examine(t *testing.T, cmd *exec.Cmd, status int) checkup {
	t.Helper()
	cmd.Args = append(cmd.Args, "--json")
	c := checkup{ending: finish(t, cmd), findings: map[string]finding{}}
	require.Equal(t, status, c.status, "%s%s", c.stdout, c.stderr)
	for line := range strings.Lines(c.stdout) {
		var f finding
		switch {
		case strings.HasPrefix(line, `{"type":"pair"`):
			c.pairs = append(c.pairs, pairRow{})
			require.NoError(t, json.Unmarshal([]byte(line), &c.pairs[len(c.pairs)-1]))
		case strings.HasPrefix(line, `{"type":"finding"`):
			require.NoError(t, json.Unmarshal([]byte(line), &f))
			require.NotEmpty(t, f.Remedy)
			if _, again := c.findings[f.Kind]; !again {
				c.findings[f.Kind] = f
			}
		default:
			require.NoError(t, json.Unmarshal([]byte(line), &c.summary))
		}
	}
	require.Len(t, c.pairs, c.summary.Pairs)
	return c
}

func (c checkup) found(t *testing.T, kind string, s severity, ranks ...int) finding {
	t.Helper()
	require.Contains(t, c.findings, kind, c.stdout)
	require.Equal(t, s, c.findings[kind].Severity, c.stdout)
	require.Subset(t, c.findings[kind].Ranks, ranks, c.stdout)
	return c.findings[kind]
}

func (c checkup) allWork(t *testing.T, path string) {
	t.Helper()
	require.NotEmpty(t, c.pairs)
	for _, p := range c.pairs {
		require.Equal(t, path, p.Path, c.stdout)
		require.True(t, p.Reason != "" && p.Error == "" && p.Latency > 0 && p.Bandwidth > 0, "%+v", p)
	}
}

func doctorJob(t *testing.T, ranks int, hardships []string, flags ...string) *exec.Cmd {
	return weft(t, slices.Concat([]string{"run", "-n", strconv.Itoa(ranks), self, "test-doctor"}, hardships, []string{"doctor", "--time", "2ms"}, flags)...)
}

func TestDoctorOnThisHost(t *testing.T) {
	require.Regexp(t, `(?s)^FROM +TO +PATH.*\n0 \S+ +1 \S+ +shm +[\d.]+ us +[\d.]+ MB/s +\w.*pairs tried: 1, failed: 0, problems: 0`,
		succeed(t, weft(t, "doctor", "--time", "2ms")))

	c := examine(t, doctorJob(t, 3, []string{"2:WEFT_PROVIDER=sockets"}), 0)
	require.Equal(t, []string{"shm", "sockets", "sockets"}, []string{c.pairs[0].Path, c.pairs[1].Path, c.pairs[2].Path})
	require.Contains(t, c.pairs[1].Reason, "shm")
}

func TestDoctorSamplesManyRanks(t *testing.T) {
	out := succeed(t, doctorJob(t, fewRanks+1, nil, "--timeout", "30s"))
	require.Contains(t, out, "pairs tried: 17 of 136 (see --all), failed: 0")
}

func TestDoctorFindsLimits(t *testing.T) {
	c := examine(t, doctorJob(t, 2, []string{"1:seccomp", "0:memlock=65536", "1:nofile=30"}), 0)
	c.allWork(t, "shm")
	require.Regexp(t, "seccomp|yama", c.found(t, "ptrace", warning, 1).Text)
	require.Contains(t, c.found(t, "descriptors", warning, 1).Text, "30 files")
	require.Regexp(t, `rank 0 .* locked-memory limit .* 64 ?K`, c.findings["locked-memory"].Text)
}

func TestDoctorBlamesARanksSettings(t *testing.T) {
	c := examine(t, doctorJob(t, 3, []string{"1:WEFT_INTERFACE=nonesuch0"}), 1)
	f := c.found(t, "no-endpoint", problem)
	require.Equal(t, []int{1}, f.Ranks)
	require.Contains(t, f.Text, "nonesuch0")

	c = examine(t, doctorJob(t, 2, []string{"0:WEFT_PROVIDER=shm", "1:WEFT_PROVIDER=sockets"}), 1)
	c.found(t, "no-link", problem, 1)
}

// twoHosts returns the other host, at 10.9.0.2, and its namespace as a path. It returns no path
// in the processes that are not to go on.
func twoHosts(t *testing.T) (other testenv.Host, path string) {
	if testenv.Role(t, "other", func(p *testenv.Pipe) { p.Next(new(int)) }) || !testenv.Isolate(t) {
		return other, ""
	}
	_, other = testenv.StartHost(t, "other")
	testenv.Here(t).Join(other, "eth0", "10.9.0.1/24", "10.9.0.2/24")
	other.Do(func() {
		namespace, err := os.Open("/proc/thread-self/ns/net")
		require.NoError(t, err)
		t.Cleanup(func() { _ = namespace.Close() })
		path = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), namespace.Fd())
	})
	return other, path
}

func filter(h testenv.Host, rule string) {
	h.NFT("flush ruleset", "add table inet t", "add chain inet t in { type filter hook input priority 0; }", "add rule inet t in "+rule)
}

func TestDoctorAmongHosts(t *testing.T) {
	other, namespace := twoHosts(t)
	if namespace == "" {
		return
	}
	job := func(status int, hardships ...string) checkup {
		hardships = append([]string{"0:WEFT_INTERFACE=", "1:WEFT_INTERFACE=", "2:WEFT_INTERFACE=", "2:net=" + namespace}, hardships...)
		return examine(t, doctorJob(t, 3, hardships, "--timeout", []string{"30s", "2s"}[status]), status)
	}
	c := job(0)
	require.Equal(t, []string{"shm", "sockets", "sockets"}, []string{c.pairs[0].Path, c.pairs[1].Path, c.pairs[2].Path})
	c.found(t, "no-shared-memory", warning, 2)
	c.found(t, "not-encrypted", notice, 0, 1, 2)
	c = job(0, "2:WEFT_ENCRYPT=on")
	require.Equal(t, []bool{false, true, true}, []bool{c.pairs[0].Encrypted, c.pairs[1].Encrypted, c.pairs[2].Encrypted})
	require.NotContains(t, c.findings, "not-encrypted")

	const dials = "iifname eth0 tcp flags == syn "
	filter(other, dials+"drop")
	c = job(1)
	require.Contains(t, c.found(t, "filtered-port", problem, 2).Text, "10.9.0.2:")
	require.Equal(t, summaryRow{"summary", 3, 3, 2, 1, c.summary.Warnings}, c.summary)
	require.Positive(t, c.pairs[0].Bandwidth, "the pair that works is measured all the same")

	filter(other, dials+"tcp dport != 7000-7099 reject with tcp reset")
	require.Contains(t, job(1).found(t, "filtered-port", problem, 2).Remedy, "WEFT_PORT_RANGE=7000-7099")
	job(0, "2:WEFT_PORT_RANGE=7000-7099")
	other.NFT("flush ruleset")

	filter(testenv.Here(t), dials+"drop") // the links come up, but only because the lower rank dials
	c = job(1)
	c.found(t, "filtered-port", problem, 0, 1)
	require.Zero(t, c.summary.Failed, c.stdout)
	testenv.Here(t).NFT("flush ruleset")

	job(1, "2:WEFT_INTERFACE=lo").found(t, "no-address", problem, 2)

	filter(other, "iifname eth0 meta length > 1000 drop") // as a switch with a smaller MTU does
	job(1).found(t, "large-messages", problem, 2)
}

func TestDoctorBetweenTwoHosts(t *testing.T) {
	other, namespace := twoHosts(t)
	if namespace == "" {
		return
	}
	client := func(address string, status int) checkup {
		return examine(t, weft(t, "WEFT_INTERFACE=", "doctor", "--connect", address, "--time", "2ms", "--timeout", "2s"), status)
	}
	client("10.9.0.2:7000", 1).found(t, "no-server", problem)
	client("10.8.0.2:7000", 1).found(t, "no-route", problem)

	var server *running
	other.Do(func() { server = start(t, weft(t, "WEFT_INTERFACE=", "doctor", "--listen", ":7000")) })
	require.Contains(t, server.line(), "listening on")
	stranger, err := new(net.Dialer).DialContext(t.Context(), "tcp", "10.9.0.2:7000")
	require.NoError(t, err)
	fmt.Fprint(stranger, "GET / HTTP/1.0\r\n\r\n")
	defer func() { _ = stranger.Close() }()

	filter(other, "iifname eth0 tcp flags == syn tcp dport != 7000 drop")
	c := client("10.9.0.2:7000", 0)
	c.allWork(t, "sockets")
	require.NotContains(t, c.findings, "filtered-port")

	filter(testenv.Here(t), "iifname eth0 tcp flags == syn drop")
	client("10.9.0.2:7000", 0).found(t, "filtered-port", warning, 0)
	testenv.Here(t).NFT("flush ruleset")

	other.NFT("add chain inet t nat { type nat hook prerouting priority -100; }", "add rule inet t nat tcp dport 80 redirect to :7000")
	client("10.9.0.2:80", 0).allWork(t, "sockets")

	filter(other, "tcp dport 7000 drop")
	client("10.9.0.2:7000", 1).found(t, "filtered-port", problem)
	other.NFT("flush ruleset")

	server.signal(os.Interrupt)
	e := server.wait()
	require.Zero(t, e.status, e.stderr)
	require.Contains(t, e.stderr, "is not a weft doctor")
}

func TestDoctorsCommandLine(t *testing.T) {
	for want, args := range map[string][]string{
		"want HOST:PORT":     {"--connect", "node1"},
		"from 1 to 65535":    {"--connect", "127.0.0.1:0"},
		"up to 1m":           {"--timeout", "0"},
		"give that to the c": {"--listen", "127.0.0.1:0", "--all"},
	} {
		e := finish(t, weft(t, append([]string{"doctor"}, args...)...))
		require.Equal(t, 2, e.status)
		require.Contains(t, e.stderr, want)
	}
}

func TestDoctorsPlanGrowsWithTheRanks(t *testing.T) {
	var hosts []uint64
	for rank := range 128 * 64 {
		hosts = append(hosts, uint64(rank/64))
	}
	pairs := choosePairs(hosts, false)
	require.Less(t, len(pairs), 3*len(hosts))
	local, remote := map[int]bool{}, map[int]bool{}
	rounds, count := inRounds(pairs, hosts), 0
	for _, round := range rounds {
		busy := map[uint64]bool{}
		for _, p := range round {
			a, b := hosts[p.from], hosts[p.to]
			require.False(t, busy[a] || busy[b])
			busy[a], busy[b], count = true, true, count+1
			tried := map[bool]map[int]bool{true: local, false: remote}[a == b]
			tried[p.from], tried[p.to] = true, true
		}
	}
	require.Equal(t, []int{len(pairs), len(hosts), len(hosts)}, []int{count, len(local), len(remote)})
	require.Less(t, len(rounds), 8*64)
	require.Len(t, choosePairs(hosts[:100], true), 100*99/2)
}

func TestDoctorSumsUpManyPairs(t *testing.T) {
	reports, places := make([]rankReport, 41), make([]rankPlace, 41)
	for rank := range 40 {
		reports[rank].Host.Name = "node\x1b[2J"
		reports[rank].Pairs = []pairResult{{From: rank, To: rank + 1, Path: "verbs", Latency: 2, Bandwidth: 10000}}
	}
	reports[7].Pairs[0].Bandwidth = 1000
	text := diagnose(reports, places, false).text(false)
	require.Regexp(t, `median +of 40 +verbs +2.00 us +10000.0 MB/s`, text)
	require.Regexp(t, `rank 7 on .* gets 1000 MB/s to rank 8 .*\n  ranks: 7-8\n`, text)
	require.NotContains(t, text, "\x1b")
	require.Less(t, strings.Count(text, "\n"), 25)
}
