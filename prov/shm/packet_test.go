package shm

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// FuzzPackets sends any packets, with any files, on the socket of a stranger or of
// an admitted peer. Each is a byte that picks the files, a length and the bytes.
func FuzzPackets(f *testing.F) {
	g := geometryFor(fabric.EndpointConfig{})
	script := func(files byte, p packet) []byte {
		return le.AppendUint64(le.AppendUint64(le.AppendUint64([]byte{files, packetSize, p.kind}, p.a), p.b), p.c)
	}
	segment := script(1, packet{kind: packetSegment, a: uint64(g.slots), b: uint64(g.data)})
	for _, seed := range [][]byte{
		{0, 0}, {0, 1, packetBell}, {4, 1, packetBytes}, {0, 3, packetBytes, 'W', 'E'}, {1, 1, packetSegment}, {3, 1, 0xff},
		segment, append(segment, segment...), script(1, packet{kind: packetSegment, a: 1 << 63, b: 1 << 40}),
		script(0, packet{kind: packetMapped}),
		script(2, packet{packetBoard, 1, 1, 2}), script(0, packet{packetBoard, 1, 1, 2}), script(3, packet{packetBoard, 1, 1, 2}),
		script(2, packet{packetBoard, 1, 1, 0}), script(2, packet{packetBoard, 1, 1, 1 << 61}),
	} {
		f.Add(false, seed)
		f.Add(true, seed)
	}
	f.Fuzz(func(t *testing.T, admitted bool, script []byte) {
		s := new(spy)
		peer, victim, bystander := s.open(t, manual), testenv.Open(t, Provider(), manual), testenv.Open(t, Provider(), manual)
		toVictim, _ := connect(bystander, victim)
		good, board, unsealed := memoryFile(t, g.size(), seals), memoryFile(t, boardSize(2), seals), memoryFile(t, pageSize, 0)
		files := [][]int{nil, {good}, {board}, {unsealed}, {good, board, unsealed}}
		raw := dialRaw(t, victim)
		if admitted {
			connect(peer, victim)
			raw = s.port.links[0].value
			victim.Others = victim.Others[:1]
		}
		for len(script) >= 2 {
			var rights []byte
			if fds := files[int(script[0])%len(files)]; fds != nil {
				rights = unix.UnixRights(fds...)
			}
			body := script[2:][:min(int(script[1]), len(script)-2)]
			script = script[2+len(body):]
			_ = unix.Sendmsg(raw.fd, body, rights, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) // the victim may have hung up
			require.NoError(t, victim.Progress())
		}
		require.NoError(t, unix.Shutdown(raw.fd, unix.SHUT_WR))
		hearAll(t, victim, raw, func([]byte) {})

		pass(t, bystander, victim, toVictim, 100)
		require.Zero(t, victim.Unclaimed())
		require.Equal(t, 1, victim.Stats().Links)
		require.Equal(t, bystander.Count("shm.mapped-bytes"), victim.Count("shm.mapped-bytes"))
		require.Equal(t, 3, testFilesHeld(t), "the victim has kept a file, or a mapping of one")
	})
}

// testFilesHeld counts this process's descriptors and mappings of files from memoryFile.
func testFilesHeld(t *testing.T) int {
	const name = "/memfd:test "
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	count := strings.Count(string(maps), name)
	descriptors, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, name) { // that of the listing is closed by now
			count++
		}
	}
	return count
}
