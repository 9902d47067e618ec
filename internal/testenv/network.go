package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// isolatedVariable is set in the processes that have no way out to the machine's network.
const isolatedVariable = "TESTENV_ISOLATED"

func isolated() bool { return os.Getenv(isolatedVariable) != "" }

// Isolate is [Alone] as root of new user, mount and network namespaces, with
// loopback up. It skips the test where those, or the ip command, are not to be had.
func Isolate(t testing.TB) bool {
	t.Helper()
	if Role(t, "isolated", (*Pipe).close) {
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			t.Skipf("a user namespace gives no rights here: %v", err)
		}
		Here(t).IP("link set lo up")
		return true
	}
	p, err := start(t, "isolated", &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}, isolatedVariable+"=1")
	if err != nil {
		t.Skipf("cannot make user and network namespaces: %v", err)
	}
	p.adopt()
	return false
}

// A Host is a network namespace of an isolated test.
type Host struct {
	t   testing.TB
	pid int
}

// Here returns the namespace of this process.
func Here(t testing.TB) Host {
	require.True(t, isolated(), "only a test that called Isolate may change its network")
	return Host{t, os.Getpid()}
}

// StartHost is [Start] in a new network namespace, with loopback up.
func StartHost(t testing.TB, role string) (*Process, Host) {
	t.Helper()
	h := Here(t)
	p, err := start(t, role, &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET})
	require.NoError(t, err)
	h.pid = p.cmd.Process.Pid
	h.IP("link set lo up")
	return p, h
}

// Do runs f on a thread that is in the namespace. The sockets that it opens, and
// the commands that it starts, stay there.
func (h Host) Do(f func()) {
	h.t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	require.NoError(h.t, err)
	there, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", h.pid))
	require.NoError(h.t, err)
	defer closeAll(home, there)
	require.NoError(h.t, unix.Setns(int(there.Fd()), unix.CLONE_NEWNET))
	defer func() { require.NoError(h.t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET)) }()
	f()
}

// lacks is how ip and nft say that the kernel was built without a feature.
var lacks = []string{"Unknown device type", "not supported", "Could not process rule: No such file"}

func (h Host) run(tool, input string, args ...string) string {
	h.t.Helper()
	path, err := exec.LookPath(tool)
	if err != nil {
		if path, err = exec.LookPath("/usr/sbin/" + tool); err != nil {
			h.t.Skipf("the %s command is not installed", tool)
		}
	}
	cmd := exec.Command(path, args...)
	cmd.Stdin = strings.NewReader(input + "\n")
	var output []byte
	h.Do(func() { output, err = cmd.CombinedOutput() })
	for _, text := range lacks {
		if err != nil && strings.Contains(string(output), text) {
			h.t.Skipf("the kernel lacks what %s needs: %q", tool, output)
		}
	}
	require.NoError(h.t, err, "%s %s: %s", tool, input, output)
	return string(output)
}

// IP runs commands of ip(8).
func (h Host) IP(commands ...string) {
	h.t.Helper()
	h.run("ip", strings.Join(commands, "\n"), "-batch", "-")
}

// NFT runs commands of nft(8), and returns their output.
func (h Host) NFT(commands ...string) string {
	h.t.Helper()
	return h.run("nft", strings.Join(commands, "\n"), "-f", "-")
}

// Sysctl changes a setting under /proc/sys/net, such as "ipv4/ip_forward".
func (h Host) Sysctl(name, value string) {
	h.t.Helper()
	h.Do(func() {
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil {
			h.t.Skipf("cannot change a network setting: %v", err)
		}
	})
}

// Raise gives an interface an address, such as "10.0.0.1/24", and brings it up.
func (h Host) Raise(name, prefix string) {
	h.t.Helper()
	if strings.Contains(prefix, ":") {
		h.Sysctl("ipv6/conf/"+name+"/accept_dad", "0")
		prefix += " nodad"
	}
	h.IP("address add "+prefix+" dev "+name, "link set dev "+name+" up")
}

// Join connects two hosts with a veth pair, which has the same name on both.
func (h Host) Join(other Host, name, prefix, otherPrefix string) {
	h.t.Helper()
	h.IP(fmt.Sprintf("link add name %s type veth peer name %[1]s netns %d", name, other.pid))
	h.Raise(name, prefix)
	other.Raise(name, otherPrefix)
}

// Plug connects another host to one of this host's bridges, by an interface of the given name.
func (h Host) Plug(other Host, bridge, name, prefix string) {
	h.t.Helper()
	h.IP(fmt.Sprintf("link add name port%d type veth peer name %s netns %[1]d", other.pid, name),
		fmt.Sprintf("link set dev port%d master %s up", other.pid, bridge))
	other.Raise(name, prefix)
}
