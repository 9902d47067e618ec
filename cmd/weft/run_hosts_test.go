package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A place is where a test's ranks run: on this machine, or on hosts that a script stands in for.
type place struct {
	t      *testing.T
	folder string // for the ranks to share
	temp   string // the hosts' TMPDIR
	rsh    string // "" for this machine
}

// fakeHosts logs in as ssh would, with a banner, in another folder and with few variables.
// Before that it runs first. The host's name is then in $AT.
func fakeHosts(t *testing.T, first string) place {
	p := place{t: t, folder: t.TempDir(), temp: t.TempDir(), rsh: filepath.Join(t.TempDir(), "fake ssh")}
	require.NoError(t, os.WriteFile(p.rsh, fmt.Appendf(nil, `shell=sh; %s
		printf Welcome; echo Authorized use only >&2; cd /
		exec env -i PATH="$PATH" HOME=/there AT="$1" TMPDIR='%s' %s=1 GORACE="$GORACE" $shell -c "$2"`, first, p.temp, asCommand), 0o600))
	p.rsh = "sh '" + p.rsh + "'"
	t.Cleanup(func() { assert.Empty(t, p.leftovers()) })
	return p
}

// everywhere checks that a job behaves the same on several hosts as on one.
func everywhere(t *testing.T, test func(*testing.T, place)) {
	t.Parallel()
	t.Run("here", func(t *testing.T) {
		t.Parallel()
		test(t, place{t: t, folder: t.TempDir(), temp: t.TempDir()})
	})
	t.Run("hosts", func(t *testing.T) {
		t.Parallel()
		test(t, fakeHosts(t, ""))
	})
}

func (p place) run(args ...string) *exec.Cmd {
	if p.rsh != "" {
		args = append([]string{"--rsh", p.rsh, "--hosts", "a,b"}, args...)
	}
	return weft(p.t, append([]string{"run"}, args...)...)
}

// bash is like shellJob. $1 is the place's folder.
func (p place) bash(ranks int, script string, flags ...string) *exec.Cmd {
	return p.run(append(flags, "-n", strconv.Itoa(ranks), "bash", "-c", script, self, p.folder)...)
}

func (p place) leftovers() []string {
	names, _ := filepath.Glob(p.temp + "/*")
	return names
}

func TestHostsShareOneJob(t *testing.T) {
	p := fakeHosts(t, "")
	assert.Equal(t, perRank(5, "rank %d of 5"), sortedLines(succeed(t, p.run("-n", "5", self, "test-exchange"))))
	e := finish(t, p.run("-n", "3", self, "test-abort"))
	assert.Equal(t, 42, e.status)
	assert.Contains(t, e.stderr, "rank 1 (on b) aborted")

	file := filepath.Join(p.folder, "hosts")
	require.NoError(t, os.WriteFile(file, []byte("\ufeff# ours\r\nn[08-09] slots=2\r\nlast\r\n"), 0o600))
	out := succeed(t, weft(t, "run", "--rsh", p.rsh, "--hostfile", file, "--label", "printenv", "AT"))
	assert.Equal(t, []string{"0: n08", "1: n08", "2: n09", "3: n09", "4: last"}, sortedLines(out))
}

func TestHostsThatAreThisMachineNeedNoLogin(t *testing.T) {
	cmd := weft(t, "PATH="+t.TempDir(), "run", "--hosts", "LocalHost:2", self, "test-exchange")
	assert.Equal(t, perRank(2, "rank %d of 2"), sortedLines(succeed(t, cmd)))
}

func TestHostsGetArgumentsAndVariablesUnchanged(t *testing.T) {
	texts := []string{"", " a  b ", `'"\`, "one\ntwo\n", "$HOME `id` $(id) !! *", "\xff\xfe\x01", "-n"}
	for _, shell := range []string{"sh", "bash", "tcsh", "fish", "zsh"} {
		t.Run(shell, func(t *testing.T) {
			if _, err := exec.LookPath(shell); err != nil {
				t.Skip(shell, "is not installed")
			}
			log := filepath.Join(t.TempDir(), "log")
			p := fakeHosts(t, fmt.Sprintf(`shell="env HOME=%s %s"; echo $# "$@" >>'%s'`, t.TempDir(), shell, log))
			cmd := p.run(append([]string{"-n", "1", "sh", "-c", `printf '[%s]' "$WEFT_JOB_KEY" "${EMPTY-unset}" "$SSH_TTY" "$PWD" "$(umask)" "$@"`, "sh"}, texts...)...)
			secret := "s3cret" + strings.Join(texts, "")
			cmd.Env, cmd.Dir = append(cmd.Env, "WEFT_JOB_KEY="+secret, "EMPTY=", "SSH_TTY=ours"), p.folder
			want := slices.Concat([]string{secret, "", "", p.folder, "0027"}, texts)
			assert.Equal(t, ending{"[" + strings.Join(want, "][") + "]", "", 0}, finish(t, wrap(t, cmd, `umask 27; exec "$@"`)))
			line, _ := os.ReadFile(log)
			assert.Regexp(t, `^2 a exec /bin/sh -c '[^'\\!\n]*'\n$`, string(line))
			assert.NotContains(t, string(line), "s3cret")
		})
	}
}

func TestHostsCountTheirOwnProcessors(t *testing.T) {
	p := fakeHosts(t, fmt.Sprintf(`shell="%s test-one-cpu /bin/sh"`, self))
	cmd := p.bash(3, `echo $AT $GOMAXPROCS`)
	cmd.Env = append(cmd.Env, "GOMAXPROCS=")
	assert.Equal(t, []string{"a 1", "a 1", "b"}, sortedLines(succeed(t, cmd)))
}

func TestHostsWithASharedPathGetNoCopy(t *testing.T) {
	p := fakeHosts(t, "")
	const agent = `readlink /proc/$PPID/exe`
	assert.Equal(t, self+"\n", succeed(t, p.bash(1, agent, "--shared")))
	assert.Regexp(t, "^"+p.temp+`/.*/weft \(deleted\)\n$`, succeed(t, p.bash(1, agent)))
}

func TestHostThatCannotStartIsNamed(t *testing.T) {
	for name, c := range map[string]struct{ b, says string }{
		"refusal": {`echo "ssh: no route to b" >&2; exit 255`, `cannot start on host b: .* \(exit status 255\)\n  ssh: no route to b\n$`},
		"silence": {`sleep 300; exit`, `cannot start on host .: no answer in 2s`},
		"no sh":   {`echo This account is not available.; exit 0`, `(?s)cannot start on host b: .*not available`},
		"foreign": {`echo weft-shell Linux vax; exec cat 3>&1 >/dev/null`, `host b: it is "Linux vax".*--shared`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := fakeHosts(t, `[ $1 = b ] && { `+c.b+"; }")
			cmd := p.bash(2, "echo started")
			if name == "silence" {
				cmd.Env = append(cmd.Env, "WEFT_CONNECT_TIMEOUT=1s")
			}
			e := finish(t, cmd)
			assert.Equal(t, 1, e.status)
			assert.Regexp(t, c.says, e.stderr)
			assert.Empty(t, e.stdout)
		})
	}
	e := finish(t, fakeHosts(t, "").run("-n", "1", "no-such-program"))
	assert.Equal(t, 127, e.status)
	assert.Contains(t, e.stderr, `host a: cannot start "no-such-program"`)
}

func TestHostLoginThatHangsIsEnded(t *testing.T) {
	for _, s := range []unix.Signal{unix.SIGINT, unix.SIGKILL} {
		fifo := filepath.Join(t.TempDir(), "fifo")
		require.NoError(t, unix.Mkfifo(fifo, 0o600))
		r := start(t, fakeHosts(t, `sleep 300 & echo $! >`+fifo+`; wait`).bash(1, "true"))
		text, _ := os.ReadFile(fifo)
		pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
		require.NoError(t, err)
		r.signal(s)
		assert.NotZero(t, r.wait().status)
		awaitDeath(t, pid)
	}
}

func TestHostThatIsLostEndsTheJob(t *testing.T) {
	for s, says := range map[unix.Signal]string{unix.SIGKILL: "closed", unix.SIGTERM: "terminated", unix.SIGSTOP: "silent for 3s"} {
		t.Run(unix.SignalName(s), func(t *testing.T) {
			t.Parallel()
			cmd := fakeHosts(t, "").bash(2, `sleep 300 & echo $!; echo $$; [ $AT = a ] || echo -$PPID; wait`)
			cmd.Env = append(cmd.Env, "WEFT_PEER_TIMEOUT=3s")
			r := start(t, cmd)
			pids := slices.Sorted(slices.Values(r.pids(5)))
			pids[0] = -pids[0] // the agent on b
			require.NoError(t, unix.Kill(pids[0], s))
			e := r.wait()
			assert.Equal(t, 1, e.status)
			assert.Regexp(t, "(?s)^weft run: lost host b: .*"+says, e.stderr)
			for _, pid := range pids {
				awaitDeath(t, pid)
			}
		})
	}
}

func TestHostsWaitForALauncherThatIsStopped(t *testing.T) {
	t.Parallel()
	cmd := fakeHosts(t, "").bash(2, `exec "$0" test-signals SIGUSR1`)
	cmd.Env = append(cmd.Env, "WEFT_PEER_TIMEOUT=3s")
	r := start(t, cmd)
	pids := r.pids(2)
	r.signal(unix.SIGTSTP)
	for _, pid := range append(pids, r.Process.Pid) {
		awaitState(t, pid, "T")
	}
	time.Sleep(4 * time.Second)
	r.signal(unix.SIGCONT)
	r.signal(unix.SIGUSR1)
	assert.Equal(t, ending{"SIGUSR1\nSIGUSR1\n", "", 0}, r.wait())
}

func TestRunNamesBadFlags(t *testing.T) {
	for line, says := range map[string]string{
		"--rsh false --hosts -F":                 "dash",
		"--rsh false --hosts=":                   "no host",
		"--rsh false --hosts a:x":                `"x"`,
		"--rsh false --hosts a:5000":             "give -n",
		"--rsh false --hostfile /no/such":        "/no/such",
		"--rsh false --hosts a --hostfile hosts": "either",
		"--rsh false -n 2":                       "needs --hosts",
		"--rsh= -n 2":                            "want a command",
		"-n 1 --timeout soon":                    "30s",
		"-n 1 --grace -1":                        "30s",
	} {
		e := finish(t, weft(t, strings.Fields("run "+line+" true")...))
		assert.Equal(t, 2, e.status, line)
		assert.Contains(t, e.stderr, says, line)
	}
}
