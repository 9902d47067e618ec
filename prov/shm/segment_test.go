package shm

import (
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/util/engine"
)

func memoryFile(t testing.TB, size, seals int) int {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	t.Cleanup(func() { sys.Close(fd) })
	require.NoError(t, unix.Ftruncate(fd, int64(size)))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	require.NoError(t, err)
	return fd
}

// A forger is a dialer that offers a file of the test's choice.
type forger struct {
	*link
	file func(size int) int
}

func (f forger) Admit() error {
	f.geometry = geometryFor(f.port.host.Endpoint)
	fd := f.file(f.geometry.size())
	f.mem, _ = mapSegment(fd, f.geometry.size()) // only a good one is needed again
	return f.sendPacket(packet{kind: packetSegment, a: uint64(f.geometry.slots), b: uint64(f.geometry.data)}, fd)
}

func TestOnlyASealedSegmentIsAccepted(t *testing.T) {
	server := testenv.Open(t, Provider(), testenv.NodeConfig{})
	server.ServeEcho()
	offer := func(file func(size int) int) error {
		s := &spy{wrap: func(l *link) engine.Link { return forger{l, file} }}
		client := s.open(t, manual)
		return client.StartPing(client.Insert(server.Name()), 8)()
	}
	for name, file := range map[string]func(size int) int{
		"unsealed":   func(size int) int { return memoryFile(t, size, 0) },
		"can shrink": func(size int) int { return memoryFile(t, size, seals&^unix.F_SEAL_SHRINK) },
		"read-only":  func(size int) int { return memoryFile(t, size, seals|unix.F_SEAL_WRITE) },
		"short":      func(size int) int { return memoryFile(t, size-pageSize, seals) },
		"long":       func(size int) int { return memoryFile(t, size+pageSize, seals) },
		"missing":    func(int) int { return -1 },
		"on disk": func(size int) int {
			f, err := os.Create(filepath.Join(t.TempDir(), "segment"))
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, f.Close()) })
			require.NoError(t, f.Truncate(int64(size)))
			return int(f.Fd())
		},
	} {
		require.ErrorIs(t, offer(file), fabric.ErrPeerLost, name)
		require.Zero(t, server.Stats().LinksMade, name)
		require.Zero(t, server.Count("shm.mapped-bytes"), name)
	}
	require.Contains(t, server.Log(), "not sealed")
	require.NoError(t, offer(func(size int) int { return memoryFile(t, size, seals) }))
}

// dialRaw connects to a node's socket without a link.
func dialRaw(t testing.TB, n *testenv.Node) *link {
	fd, err := newSocket()
	require.NoError(t, err)
	t.Cleanup(func() { sys.Close(fd) })
	require.NoError(t, unix.Connect(fd, socketName(n.Name().Parts().Addresses[0].Addr)))
	return &link{fd: fd, port: new(port)}
}

// hearAll drives n until it hangs up on a raw socket, on which no file may come.
// It passes each packet to answer.
func hearAll(t testing.TB, n *testenv.Node, raw *link, answer func([]byte)) {
	n.Until("it hangs up", func() bool {
		b, file, err := raw.readPacket()
		require.Equal(t, -1, file, "a stranger was given a file")
		if err == nil {
			answer(b)
		}
		return err == io.EOF //nolint:errorlint // never wrapped
	})
}

// handshakeMessage has the right form, and proves nothing.
func handshakeMessage(kind byte, size int) [][]byte {
	return [][]byte{append([]byte{'W', 'E', 'F', 'T', 1, kind, byte(size), 0}, make([]byte, size)...)}
}

func TestNoSegmentBeforeAdmission(t *testing.T) {
	t.Run("from a false dialer", func(t *testing.T) {
		n := testenv.Open(t, Provider(), manual)
		raw, g := dialRaw(t, n), geometryFor(fabric.EndpointConfig{})
		require.NoError(t, raw.sendPacket(packet{kind: packetSegment, a: uint64(g.slots), b: uint64(g.data)}, memoryFile(t, g.size(), seals)))
		raw.sendBytes(handshakeMessage(1, 32))
		hearAll(t, n, raw, func([]byte) {
			require.Zero(t, n.Count("shm.mapped-bytes"))
			raw.sendBytes(handshakeMessage(3, 97))
		})
		require.Contains(t, n.Log(), "the key is wrong")
		require.Zero(t, n.Count("shm.mapped-bytes"))
	})

	t.Run("for a false acceptor", func(t *testing.T) {
		gone := testenv.Open(t, Provider(), manual)
		parts := gone.Name().Parts()
		parts.Addresses[0].Addr += "-false"
		name, err := parts.Name()
		require.NoError(t, err)
		listener, err := newSocket()
		require.NoError(t, err)
		defer sys.Close(listener)
		require.NoError(t, unix.Bind(listener, socketName(parts.Addresses[0].Addr)))
		require.NoError(t, unix.Listen(listener, 1))

		n := testenv.Open(t, Provider(), manual)
		send := n.StartSend(n.Insert(name), 1, nil)
		raw := &link{port: new(port)}
		n.Until("it dials", func() bool {
			raw.fd, _, err = unix.Accept4(listener, unix.SOCK_CLOEXEC)
			return err == nil
		})
		defer sys.Close(raw.fd)
		hearAll(t, n, raw, func([]byte) { raw.sendBytes(handshakeMessage(2, 80)) })
		require.ErrorIs(t, n.Await(send).Err, fabric.ErrNotAdmitted)
		require.Zero(t, n.Count("shm.mapped-bytes"))
	})
}

func TestSharedMemoryGrowsWithTheLinksInUse(t *testing.T) {
	for name, c := range map[string]struct {
		cfg  fabric.EndpointConfig
		most uint64 // for each link
	}{"default": {most: mib}, "smallest": {fabric.EndpointConfig{Window: 1, Depth: 1}, 32 << 10}} {
		t.Run(name, func(t *testing.T) {
			cfg := testenv.NodeConfig{Endpoint: c.cfg}
			hub := testenv.Open(t, Provider(), cfg)
			var peers []fabric.Peer
			for range 4 {
				n := testenv.Open(t, Provider(), cfg)
				n.ServeEcho()
				peers = append(peers, hub.Insert(n.Name()))
			}
			require.Zero(t, hub.Count("shm.mapped-bytes"))

			hub.Ping(peers[0], 8)
			each := hub.Count("shm.mapped-bytes")
			require.Positive(t, each)
			require.LessOrEqual(t, each, c.most)
			require.Contains(t, hub.Link(peers[0]).Detail, fmt.Sprintf("%d KiB shared", each>>10))
			for _, peer := range peers[:3] {
				hub.Ping(peer, 8, mib)
			}
			require.Equal(t, 3*each, hub.Count("shm.mapped-bytes"))
			require.NoError(t, hub.Disconnect(peers[1]))
			hub.Until("the segment is unmapped", func() bool { return hub.Count("shm.mapped-bytes") == 2*each })
		})
	}
}

func TestCrashesLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	addresses := [...]string{"127.0.0.1:7000", "127.0.0.1:7001", "127.0.0.1:7002"}
	listenAs := func(rank int) (*testenv.Node, []fabric.Peer) {
		n := testenv.Open(t, Provider(), testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Listen: addresses[rank]}})
		n.ServeEcho()
		var peers []fabric.Peer
		for _, address := range addresses {
			name, err := fabric.ParseName(address)
			require.NoError(t, err)
			peers = append(peers, n.Insert(name))
		}
		return n, peers
	}
	if testenv.Role(t, "rank", func(parent *testenv.Pipe) {
		rank := testenv.Hear[int](parent)
		n, peers := listenAs(rank)
		parent.Meet()
		for size := 0; parent.Next(&size); parent.Meet() {
			n.Ping(peers[3-rank], size)
		}
	}) || !testenv.Isolate(t) {
		return
	}
	if err := unix.Mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m"); err != nil {
		t.Skipf("cannot mount a /dev/shm of its own: %v", err)
	}
	sockets := func() string {
		table, err := os.ReadFile("/proc/self/net/unix")
		require.NoError(t, err)
		return string(table)
	}

	survivor, peers := listenAs(0)
	descriptors := testenv.Descriptors(t)
	const restarts = 20
	for round := 0; round <= restarts; round++ {
		ranks := []*testenv.Process{testenv.Start(t, "rank"), testenv.Start(t, "rank")}
		for i, p := range ranks {
			p.Say(1 + i)
			p.Meet()
			survivor.Ping(peers[1+i], 8)
		}
		size, end := 100_000, (*testenv.Process).Kill
		if round == restarts {
			size, end = 8*mib, (*testenv.Process).Wait
		}
		ranks[round%2].Say(size)
		ranks[round%2].Meet()
		for i, p := range ranks {
			end(p)
			require.Error(t, awaitLoss(t, survivor, peers[1+i]))
		}
	}
	require.Equal(t, descriptors, testenv.Descriptors(t))
	require.Zero(t, testenv.SharedMappings(t))
	require.Contains(t, sockets(), "weft")
	require.NoError(t, survivor.Close())
	require.NotContains(t, sockets(), "weft")
	files, err := os.ReadDir("/dev/shm")
	require.NoError(t, err)
	require.Empty(t, files)
}

// An oldDialer offers its segment as the first release does.
type oldDialer struct {
	*link
	t *testing.T
}

func (d oldDialer) Admit() error {
	const kind, slots, data = 2, 64, 4 << 10
	return d.sendPacket(packet{kind: kind, a: slots, b: data}, memoryFile(d.t, pageSize+2*(slots*lineSize+data), seals))
}

func TestOldLayoutIsRefused(t *testing.T) {
	server := testenv.Open(t, Provider(), manual)
	old := (&spy{wrap: func(l *link) engine.Link { return oldDialer{l, t} }}).open(t, manual)
	old.Others = []*testenv.Node{server}
	require.ErrorIs(t, old.StartPing(old.Insert(server.Name()), 8)(), fabric.ErrPeerLost)
	require.Zero(t, server.Stats().LinksMade)
	require.Zero(t, server.Count("shm.mapped-bytes"))
	require.Contains(t, server.Log(), "an older build, with another layout of shared memory; sockets reach it")
}

func TestLinksShareTheMemoryOfAFew(t *testing.T) {
	full := geometry{slots: 256, data: 256 << 10}
	for links, want := range map[int]geometry{
		-1: full, 0: full, 8: full, 9: {128, 128 << 10}, 16: {128, 128 << 10}, 17: {64, 64 << 10},
		64: {32, 32 << 10}, 65: {32, 16 << 10}, 1 << 20: {32, 16 << 10},
	} {
		require.Equal(t, want, full.shared(links), "%d links", links)
	}
	for _, g := range []geometry{{minSlots, minData}, {16, 8 << 10}, full, {maxSlots, maxData}} {
		for links := 1; links <= 16*fullLinks; links++ {
			each := g.shared(links)
			require.True(t, each.valid(), "the peer would refuse %+v", each)
			require.LessOrEqual(t, each.size(), g.size())
			require.LessOrEqual(t, each.data, max(fullLinks*g.data/links, minData))
		}
	}
}

// One side goes to sleep while the other writes. If neither sees the other, a wake-up is lost.
func TestOneOfTwoAnnouncementsIsSeen(t *testing.T) {
	mem, err := unix.Mmap(-1, 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(mem)) }()
	var missed [2]map[uint64]bool
	var wg sync.WaitGroup
	for side := range missed {
		missed[side] = map[uint64]bool{}
		wg.Go(func() {
			own, theirs := word(mem, side*apart), word(mem, (1-side)*apart)
			defer own.Store(math.MaxUint64)
			for round, start := uint64(1), time.Now(); round%64 != 0 || time.Since(start) < time.Second/2; round++ {
				if announce(own, round); theirs.Load() < round {
					missed[side][round] = true
				}
				for theirs.Load() < round {
					runtime.Gosched()
				}
			}
		})
	}
	wg.Wait()
	for round := range missed[0] {
		require.False(t, missed[1][round], "round %d", round)
	}
}
