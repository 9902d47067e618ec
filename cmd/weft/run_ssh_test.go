package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/testenv"
)

const sshd = "/usr/sbin/sshd"

// A cluster is two hosts, a and b. Each has its own network, processes and mounts,
// runs sshd, and cannot see the folder that has weft and the program.
type cluster struct {
	t                  *testing.T
	config, home, ours string // folders
	hosts              []testenv.Host
	daemons            []int
}

func (c *cluster) write(name, text string) string {
	path := filepath.Join(c.config, name)
	require.NoError(c.t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{t: t, config: t.TempDir(), home: t.TempDir(), ours: t.TempDir()}
	key := filepath.Join(c.config, "key") // of the user and of the hosts
	succeed(t, exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key))
	public, err := os.ReadFile(key + ".pub")
	require.NoError(t, err)
	users := c.write("passwd", "root:x:0:0::"+c.config+":/bin/sh\nworker:NP:1000:1000::"+c.home+":/bin/sh\n")
	require.NoError(t, unix.Mount(users, "/etc/passwd", "", unix.MS_BIND, ""))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount("/etc/passwd", unix.MNT_DETACH)) })
	c.write("ssh", fmt.Sprintf("User worker\nIdentityFile %s\nIdentityAgent none\nUserKnownHostsFile %s\n"+
		"Host a\nHostName 10.0.0.2\nHost b\nHostName 10.0.1.2\n", key, c.write("known", "* "+string(public))))
	config := c.write("sshd", fmt.Sprintf("HostKey %s\nAuthorizedKeysFile %[1]s.pub\nPort 2222\nPidFile none\nStrictModes no\n"+
		"Banner %s\nSetEnv TMPDIR=%s\n", key, c.write("banner", "Welcome\n"), c.home))

	for i := range 2 {
		_, host := testenv.StartHost(t, "host")
		testenv.Here(t).Join(host, fmt.Sprint("login", i), fmt.Sprintf("10.0.%d.1/24", i), fmt.Sprintf("10.0.%d.2/24", i))
		// As root, sshd would change to users that a user namespace does not have.
		cmd, ids := weft(t, "test-host", c.ours, sshd, "-D", "-e", "-f", config), []syscall.SysProcIDMap{{ContainerID: 1000, Size: 1}}
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
			UidMappings: ids, GidMappings: ids, AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN},
		}
		log, err := cmd.StderrPipe()
		require.NoError(t, err)
		host.Do(func() { require.NoError(t, cmd.Start()) })
		t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it by now
		line, _ := bufio.NewReader(log).ReadString('\n')
		if strings.Contains(line, "operation not permitted") {
			t.Skip("cannot mount /proc in a namespace:", line)
		}
		require.Contains(t, line, "Server listening")
		go func() { _, _ = io.Copy(io.Discard, log) }()
		c.hosts, c.daemons = append(c.hosts, host), append(c.daemons, cmd.Process.Pid)
	}
	c.hosts[0].Join(c.hosts[1], "fabric", "10.1.0.1/24", "10.1.0.2/24")
	return c
}

func (c *cluster) run(args ...string) *exec.Cmd {
	cmd := weft(c.t, append([]string{"WEFT_INTERFACE=fabric", "run", "--rsh", "ssh -p 2222 -F " + c.config + "/ssh"}, args...)...)
	cmd.Path, cmd.Dir = filepath.Join(c.ours, "weft"), c.ours+"/work"
	return cmd
}

// leftovers returns the files on the hosts, and their processes other than sshd.
func (c *cluster) leftovers() []string {
	left, _ := filepath.Glob(c.home + "/*")
	for _, daemon := range c.daemons {
		processes, _ := filepath.Glob(fmt.Sprintf("/proc/%d/root/proc/[0-9]*/exe", daemon))
		assert.NotEmpty(c.t, processes)
		for _, process := range processes {
			if program, err := os.Readlink(process); err == nil && !strings.Contains(program, "sshd") {
				left = append(left, program)
			}
		}
	}
	return left
}

func (c *cluster) awaitClean() {
	c.t.Helper()
	require.EventuallyWithT(c.t, func(t *assert.CollectT) { assert.Empty(t, c.leftovers()) }, time.Minute, 10*time.Millisecond)
}

func TestJobsThroughSSH(t *testing.T) {
	if testenv.Role(t, "host", func(p *testenv.Pipe) { p.Next(new(string)) }) {
		return
	}
	for _, program := range []string{sshd, "ssh", "ssh-keygen"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skip(program, "is not installed (Debian's openssh-server)")
		}
	}
	if t.Parallel(); !testenv.Isolate(t) {
		return
	}
	c := startCluster(t)
	buildProgram(t, c.ours, "cmd/weft")
	require.NoError(t, os.Mkdir(c.ours+"/work", 0o700))
	heat := []string{buildProgram(t, c.ours, "examples/heat"), "--size", "101", "--steps", "40"}
	alone := exec.Command(heat[0], heat[1:]...)
	alone.Env = []string{"WEFT_INTERFACE=lo"}
	checksum := succeed(t, alone)
	require.Regexp(t, `^checksum=[0-9a-f]+\n$`, checksum)
	for _, provider := range []string{"sockets", "auto"} {
		cmd := c.run(slices.Concat([]string{"--hosts", "a:2,b:3"}, heat)...)
		cmd.Env = append(cmd.Env, "WEFT_PROVIDER="+provider)
		assert.Equal(t, ending{checksum, "", 0}, finish(t, cmd), provider)
		assert.Empty(t, c.leftovers())
	}

	e := finish(t, c.run("--hosts", "a", "--shared", heat[0]))
	assert.Regexp(t, "(?s)cannot start on host a.*weft: not found", e.stderr)

	sleepers := func(env ...string) *running {
		cmd := c.run("--hosts", "a,b", "sh", "-c", "setsid sleep 300 & pwd; sleep 300")
		cmd.Env = append(cmd.Env, env...)
		r := start(t, cmd)
		require.Equal(t, c.home+c.home, r.line()+r.line())
		require.NotEmpty(t, c.leftovers())
		return r
	}
	sleepers().signal(unix.SIGKILL)
	c.awaitClean()

	r := sleepers("WEFT_PEER_TIMEOUT=3s")
	c.hosts[1].IP("link set login1 down")
	e = r.wait()
	assert.Equal(t, 1, e.status)
	assert.Contains(t, e.stderr, "lost host b: it was silent for 3s")
	c.awaitClean()
}
