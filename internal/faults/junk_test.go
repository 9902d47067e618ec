package faults

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/shm"
	"github.com/weft-fabric/weft/prov/sockets"
)

// knock connects to the node's own listening socket, as a stranger would.
func knock(t *testing.T, n *testenv.Node) net.Conn {
	a := n.Name().Parts().Addresses[0]
	network, address := "tcp", a.Addr
	if a.Transport == "shm" {
		network, address = "unixpacket", "@weft/"+a.Addr
	}
	require.True(t, a.Local)
	conn, err := net.Dial(network, address)
	require.NoError(t, err)
	require.NoError(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn
}

func TestPortScan(t *testing.T) {
	t.Parallel()
	// On shm's socket, a byte before the stream's says what kind of packet it is.
	for prefix, p := range map[string]fabric.Provider{"": sockets.Provider(), "\x01": shm.Provider()} {
		t.Run(p.Name(), func(t *testing.T) {
			t.Parallel()
			if testenv.Alone(t) {
				portScan(t, p, prefix)
			}
		})
	}
}

func portScan(t *testing.T, p fabric.Provider, prefix string) {
	const (
		handshakeTimeout = time.Second
		probes, silent   = 100, 50
	)
	hello := "WEFT\x01\x01\x20\x00" + string(testenv.Pattern(1, 32))
	junk := []string{
		"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
		string(testenv.Pattern(2, mib)),
		prefix + "GET / HTTP/1.1\r\n\r\n",
		prefix + hello[:20],
		prefix + hello,
		prefix + hello + hello,
		prefix + "WEFT\x01\x01\xff\xff",
		prefix + "WEFT\x63\x01\x20\x00",
		prefix + hello + "WEFT\x01\x03\x61\x00" + string(make([]byte, 0x61)),   // a proof of nothing
		prefix + "\x01\x00\x00\x00\xff\xff\xff\xff" + string(make([]byte, 24)), // a frame of 4 GiB
	}
	server := testenv.Open(t, p, testenv.NodeConfig{
		Domain: fabric.DomainConfig{ConnectTimeout: handshakeTimeout}, Endpoint: fabric.EndpointConfig{ReportLoss: true},
	})
	server.ServeEcho()
	server.Begin(func(id uint64) error { return server.Recv(nil, fabric.RecvOp{Ignore: ^uint64(0) >> 1, Context: id}) })
	regular, newcomer := testenv.Open(t, p, testenv.NodeConfig{}), testenv.Open(t, p, testenv.NodeConfig{})
	to := regular.Insert(server.Name())
	regular.Ping(to, 8)
	descriptors, allocated := testenv.Descriptors(t), totalAllocated()

	for range probes {
		require.NoError(t, knock(t, server).Close())
		regular.Ping(to, 8)
	}
	var strays []net.Conn
	for _, text := range append(junk, make([]string, silent)...) {
		conn := knock(t, server)
		strays = append(strays, conn)
		for ; text != ""; text = text[min(len(text), 64<<10):] {
			_, _ = io.WriteString(conn, text[:min(len(text), 64<<10)]) // it may have hung up already
		}
		regular.Ping(to, 8)
	}
	start := time.Now()
	newcomer.Ping(newcomer.Insert(server.Name()), 8)
	for i, conn := range strays {
		if _, err := io.Copy(io.Discard, conn); !errors.Is(err, syscall.ECONNRESET) {
			require.NoError(t, err, "stray %d", i)
		}
		require.NoError(t, conn.Close())
	}
	require.Less(t, time.Since(start), handshakeTimeout+time.Second)

	require.Less(t, totalAllocated()-allocated, uint64(8*mib))
	server.Until("only the newcomer's two sockets are left", func() bool { return testenv.Descriptors(t) == descriptors+2 })
	regular.Ping(to, someSizes...)
	require.Zero(t, server.Unclaimed())
	stats := server.Stats()
	require.EqualValues(t, probes+len(strays), stats.Rejected)
	require.EqualValues(t, 2, stats.LinksMade)
	require.Zero(t, stats.LinksLost)
}

func totalAllocated() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.TotalAlloc
}

// exhaust leaves the process so many free descriptors, until release is called.
func exhaust(t *testing.T, free int) (release func()) {
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: limit.Max}))
	var held []int
	for {
		fd, err := syscall.Open(os.DevNull, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
		if err != nil {
			require.ErrorIs(t, err, syscall.EMFILE)
			break
		}
		held = append(held, fd)
	}
	closeEach := func(fds []int) {
		for _, fd := range fds {
			require.NoError(t, syscall.Close(fd))
		}
	}
	closeEach(held[:free])
	return func() {
		closeEach(held[free:])
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
	}
}

// Each step from Open to the first message in turn finds no descriptor.
func TestOpenAndDialWithoutDescriptors(t *testing.T) {
	t.Parallel()
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		if playPeer(t, p) || !testenv.Alone(t) {
			return
		}
		server := openPeer(testenv.Start(t, "peer"), testenv.NodeConfig{}).Name
		visit := func() error {
			n, err := testenv.TryOpen(t, p, testenv.NodeConfig{Domain: fabric.DomainConfig{ConnectTimeout: 300 * time.Millisecond}})
			if err != nil {
				return err
			}
			defer func() { require.NoError(t, n.Domain.Close()) }()
			return n.StartPing(n.Insert(server), 8)()
		}
		require.NoError(t, visit())
		before := testenv.Descriptors(t)
		for free := range 12 {
			release := exhaust(t, free)
			err := visit()
			release()
			if err != nil || free == 0 {
				require.ErrorIs(t, err, syscall.EMFILE, "with %d free", free)
				require.Less(t, free, 11, "that should be enough")
			}
			require.Equal(t, before, testenv.Descriptors(t), "with %d free: %v", free, err)
			require.Zero(t, testenv.SharedMappings(t))
		}
	})
}

func TestAcceptWithoutDescriptors(t *testing.T) {
	t.Parallel()
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		if playPeer(t, p) || !testenv.Alone(t) {
			return
		}
		old, late := testenv.Start(t, "peer"), testenv.Start(t, "peer")
		n := testenv.Open(t, p, testenv.NodeConfig{})
		n.ServeEcho()
		to := n.Insert(openPeer(old, testenv.NodeConfig{}).Name)
		openPeer(late, testenv.NodeConfig{})
		n.Ping(to, 8)

		release := exhaust(t, 0)
		late.Say(order{To: n.Name(), Ping: []int{8}})
		n.Until("it says what is wrong", func() bool { return n.Log() != "" })
		require.Contains(t, n.Log(), "ulimit -n")
		const spell = 500 * time.Millisecond
		used := testenv.CPUTime(t)
		time.Sleep(spell)
		require.Less(t, testenv.CPUTime(t)-used, spell/10, "it spins on the listening socket")
		n.Ping(to, someSizes...)

		release()
		testenv.Hear[string](late.Pipe)
		require.EqualValues(t, 2, n.Stats().LinksMade)
	})
}
