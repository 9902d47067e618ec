package shm

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

func skipIfDenied(t *testing.T, n *testenv.Node) {
	if n.Count("shm.pulls-denied") > 0 {
		t.Skip("process_vm_readv is denied on this machine")
	}
}

// offers has two nodes each offer the other a message, which is when they pull.
type offers struct {
	sender, receiver *testenv.Node
	toReceiver       fabric.Peer
	out, in          []byte
	send             uint64
	link             *link // the receiver's
}

func offerBothWays(t *testing.T, size int) *offers {
	s := new(spy)
	o := &offers{sender: testenv.Open(t, Provider(), manual), receiver: s.open(t, manual)}
	var toSender fabric.Peer
	o.toReceiver, toSender = connect(o.sender, o.receiver)
	o.link = s.port.links[0].value
	o.out, o.in = testenv.Pattern(1, size), make([]byte, size)
	o.send = o.sender.StartSend(o.toReceiver, 1, o.out)
	o.receiver.StartSend(toSender, 2, make([]byte, size))
	o.receiver.Arrived(toSender, 1)
	return o
}

func TestPullIntoPieces(t *testing.T) {
	const size = 9*mib + 5
	for name, cuts := range map[string][]int{"whole": {size}, "pieces": {1, 3 * mib, 3*mib + 7, size}, "truncated": {mib, 5*mib + 1}} {
		t.Run(name, func(t *testing.T) {
			o := offerBothWays(t, size)
			var pieces [][]byte
			end := 0
			for _, cut := range cuts {
				pieces, end = append(pieces, o.in[end:cut]), cut
			}
			c := o.receiver.Await(o.receiver.Begin(func(id uint64) error {
				return o.receiver.Recv(pieces[0], fabric.RecvOp{Tag: 1, Context: id, Rest: pieces[1:]})
			}))
			require.Equal(t, end < size, c.Err != nil, c.Err)
			o.sender.Finish(o.send)
			clear(o.out[end:])
			testenv.Same(t, o.out, o.in)
			skipIfDenied(t, o.receiver)
			require.EqualValues(t, 1, o.receiver.Count("shm.pulls"))
		})
	}
}

// A sender that has its buffer back may change it, so the pull must not count.
func TestPullFromASenderThatLeft(t *testing.T) {
	for name, leave := range map[string]func(*offers) error{
		"close":      func(o *offers) error { return o.sender.Close() },
		"disconnect": func(o *offers) error { return o.sender.Disconnect(o.toReceiver) },
	} {
		for when, polls := range map[string]int{"before": 0, "midway": 1} {
			t.Run(name+" "+when, func(t *testing.T) {
				o := offerBothWays(t, 16*mib)
				o.sender.Others = nil
				recv := o.receiver.StartRecv(fabric.AnyPeer, 1, o.in)
				for range polls {
					require.NoError(t, o.receiver.Progress())
				}
				if o.receiver.Count("shm.pulls") > 0 {
					testenv.Same(t, o.out, o.in)
					t.Skip("one poll pulled the whole message")
				}
				_ = leave(o) // Close says that not all was delivered
				require.Error(t, o.sender.Await(o.send).Err)
				clear(o.out)

				// The socket's news comes late, as it would during a copy.
				l := o.link
				l.port.host.Unwatch(l.fd)
				for range 100 {
					require.NoError(t, o.receiver.Progress())
				}
				if !l.dead {
					require.NoError(t, l.port.host.Watch(l.fd, unix.EPOLLIN, l.socketReady))
				}
				require.ErrorIs(t, o.receiver.Await(recv).Err, fabric.ErrPeerLost)
				require.Zero(t, o.receiver.Count("shm.pulls"))
			})
		}
	}
}

// A denial says from which round on a process may not use cross-memory attach.
type denial struct {
	From  int
	Errno unix.Errno
}

const swapRounds = trialLength // after which the receiver tries the ring

func TestCrossMemoryAttachDenied(t *testing.T) {
	never := denial{From: swapRounds}
	for name, sides := range map[string][2]denial{
		"both sides": {{0, unix.EPERM}, {0, unix.ENOSYS}},
		"one side":   {{0, unix.EPERM}, never},
		"midway":     {{1, unix.EPERM}, {1, unix.EPERM}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if testenv.Role(t, "sibling", func(parent *testenv.Pipe) { swap(t, parent) }) {
				return
			}
			a, b := testenv.Start(t, "sibling"), testenv.Start(t, "sibling")
			a.Say(sides[0])
			b.Say(sides[1])
			for { // pass on what each says to the other
				var fromA, fromB string
				if !a.Next(&fromA) || !b.Next(&fromB) {
					return
				}
				a.Say(fromB)
				b.Say(fromA)
			}
		})
	}
}

func swap(t *testing.T, other *testenv.Pipe) {
	const size = 8 * mib
	deny := testenv.Hear[denial](other)
	n := testenv.Open(t, Provider(), testenv.NodeConfig{CQ: manual.CQ})
	other.Say(n.Name())
	other.Say(n.Expose(make([]byte, size)).Handle())
	peer, region := n.Insert(testenv.Hear[fabric.Name](other)), testenv.Hear[fabric.Handle](other)
	meetInFabric := func() { n.Finish(n.StartSend(peer, 0, nil), n.StartRecv(peer, 0, nil)) }
	meetInFabric()

	in := make([]byte, size)
	for round := range swapRounds {
		if round == deny.From {
			require.NoError(t, testenv.DenySyscalls(deny.Errno, unix.SYS_PROCESS_VM_READV, unix.SYS_PROCESS_VM_WRITEV))
		}
		out := testenv.Pattern(uint64(round), size)
		send := n.StartSend(peer, 1, out)
		n.Arrived(peer, 1)
		other.Meet() // both offers stand when the receives are posted
		n.Finish(n.StartRecv(peer, 1, in), send)
		testenv.Same(t, out, in)

		clear(in)
		n.Finish(n.StartWrite(peer, region, 0, out))
		n.Finish(n.StartRead(peer, region, 0, in))
		testenv.Same(t, out, in)
		meetInFabric()
	}

	pulls, reports := n.Count("shm.pulls"), strings.Count(n.Log(), "process_vm_readv")
	if pulls > 0 || reports == 0 { // or else this machine denies it from the start, between processes
		require.GreaterOrEqual(t, pulls, uint64(deny.From))
		require.Equal(t, min(swapRounds-deny.From, 1), reports, n.Log())
	}
	require.LessOrEqual(t, reports, 1)
	require.EqualValues(t, reports, n.Count("shm.pulls-denied"))
	require.Zero(t, n.Stats().Errors)
}
