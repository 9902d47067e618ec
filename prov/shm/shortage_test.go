package shm

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// withDescriptors runs f while the process can open only so many more.
func withDescriptors(t *testing.T, free int, f func()) {
	var old syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &old))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: old.Max}))
	var held []int
	for fd, err := syscall.Dup(0); err == nil; fd, err = syscall.Dup(0) {
		held = append(held, fd)
	}
	release := func(fds []int) {
		for _, fd := range fds {
			require.NoError(t, syscall.Close(fd))
		}
	}
	release(held[:free])
	f()
	release(held[free:])
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &old))
}

func (m *member) tryOffload() error {
	_, err := m.Endpoint.(fabric.BarrierOffloader).OffloadBarrier(m.cfg)
	return err
}

func TestBoardThatCannotBeTaken(t *testing.T) {
	for name, play := range map[string]func(t *testing.T, leader, other *member){
		"by the leader": func(t *testing.T, leader, other *member) {
			withDescriptors(t, 0, func() { require.ErrorIs(t, leader.tryOffload(), syscall.EMFILE) })
			require.ErrorIs(t, other.tryOffload(), fabric.ErrNotSupported)
		},
		"while it is in the socket": func(t *testing.T, leader, other *member) {
			leader.offload(t)
			withDescriptors(t, 0, func() { require.ErrorIs(t, other.tryOffload(), syscall.EMFILE) })
		},
		"after the member has entered": func(t *testing.T, leader, other *member) {
			other.offload(t)
			leader.offload(t)
			first, second := leader.enter(), other.enter()
			withDescriptors(t, 0, func() { require.ErrorIs(t, other.Await(second).Err, syscall.EMFILE) })
			require.ErrorIs(t, leader.Await(first).Err, syscall.EMFILE)
		},
	} {
		t.Run(name, func(t *testing.T) {
			if !testenv.Alone(t) {
				return
			}
			members := gather(t, 2, manual)
			leader, other := members[0], members[1]
			play(t, leader, other)
			pass(t, leader.Node, other.Node, leader.cfg.Members[1], 8)
			require.Zero(t, leader.Stats().LinksLost+other.Stats().LinksLost)
		})
	}
}

func TestOpenBarrierNeedsNoDescriptor(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	members := offloaded(t, 2, manual)
	withDescriptors(t, 0, func() {
		first, second := members[0].enter(), members[1].enter()
		members[0].Finish(first)
		members[1].Finish(second)
	})
}

// One descriptor is enough for either side's socket, and leaves none for the segment.
func TestNoDescriptorForTheSegment(t *testing.T) {
	for _, short := range []string{"dialer", "acceptor"} {
		t.Run(short, func(t *testing.T) {
			cfg := testenv.NodeConfig{Domain: fabric.DomainConfig{ConnectTimeout: manual.Domain.Linger * 10}}
			play := func(side string, other *testenv.Pipe) {
				n := testenv.Open(t, Provider(), cfg)
				n.ServeEcho()
				other.Say(n.Name())
				peer := n.Insert(testenv.Hear[fabric.Name](other))
				try := func() {
					other.Meet()
					if side == "dialer" {
						err := n.Await(n.StartSend(peer, 1, nil)).Err
						require.ErrorIs(t, err, syscall.EMFILE)
						require.ErrorContains(t, err, "ulimit -n")
					}
					other.Meet()
				}
				if side == short {
					withDescriptors(t, 1, try)
				} else {
					try()
				}
				other.Meet()
				n.Ping(peer, 8)
				other.Meet()
			}
			if !testenv.Role(t, "short", func(parent *testenv.Pipe) { play(short, parent) }) {
				play(map[string]string{"dialer": "acceptor", "acceptor": "dialer"}[short], testenv.Start(t, "short").Pipe)
			}
		})
	}
}
