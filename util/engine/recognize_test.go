package engine

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

const jobKey = "open sesame"

// translatedRig listens on one address, and is known to others by a second.
func translatedRig(t *testing.T, net *simNet, n int, key string) (*rig, fabric.Name) {
	r := newRig(t, net, fabric.DomainConfig{}, fabric.EndpointConfig{Listen: fmt.Sprintf("192.0.2.%d:7", n), Key: key})
	outside := fmt.Sprintf("198.51.100.%d:70", n)
	net.ports[outside] = r.port
	return r, wellKnown(outside, key)
}

func wellKnown(hostPort, key string) fabric.Name {
	name, err := fabric.ParseName(hostPort)
	check(err)
	return name.WithKey(key)
}

// settle lets a time pass, with the medium at work.
func settle(d time.Duration, rigs ...*rig) {
	for runAll(rigs...); d > 0; d -= 10 * time.Millisecond {
		rigs[0].net.now += 10 * time.Millisecond
		runAll(rigs...)
	}
}

// succeeded returns the completions since the last call, by context.
func (r *rig) succeeded() map[uint64]fabric.Completion {
	r.t.Helper()
	all := map[uint64]fabric.Completion{}
	for _, c := range r.take() {
		require.NoError(r.t, c.Err)
		all[c.Context] = c
	}
	return all
}

// senderOf sends a message, and returns the handle under which it arrives.
func senderOf(from *rig, to fabric.Peer, at *rig, wait time.Duration, others ...*rig) fabric.Peer {
	check(at.ep.Recv(nil, fabric.RecvOp{Tag: 99}))
	check(from.ep.Send(nil, fabric.SendOp{To: to, Tag: 99, Flags: fabric.Quiet}))
	settle(wait, append(others, from, at)...)
	return at.one().Peer
}

func TestTranslatedPeersAreRecognised(t *testing.T) {
	for seed := range uint64(30) {
		net := newSimNet(seed)
		var rigs []*rig
		var names []fabric.Name
		for i := range 4 {
			r, name := translatedRig(t, net, i+1, jobKey)
			rigs, names = append(rigs, r), append(names, name)
		}
		peers := map[*rig][]fabric.Peer{}
		for _, r := range rigs {
			for _, name := range names {
				peers[r] = append(peers[r], r.insert(name))
			}
		}
		for i, r := range rigs {
			for _, to := range peers[r] {
				check(r.ep.Recv(nil, fabric.RecvOp{Ignore: ^uint64(0)}))
				check(r.ep.Send(nil, fabric.SendOp{To: to, Tag: uint64(i), Flags: fabric.Quiet}))
				for range net.rng.IntN(4) {
					runRound(rigs...)
				}
			}
		}
		settle(100*time.Millisecond, rigs...)
		for _, r := range rigs {
			done := r.take()
			require.Len(t, done, len(rigs))
			for _, c := range done {
				require.Equal(t, peers[r][c.Tag], c.Peer)
			}
			require.EqualValues(t, len(rigs), r.ep.Stats().LinksMade)
			require.NotContains(t, r.log.String(), "refused")
		}
	}
}

func TestInstanceAloneMakesNobodyAnInsertedPeer(t *testing.T) {
	for _, insertFirst := range []bool{true, false} {
		net := newSimNet(1)
		a, _ := translatedRig(t, net, 1, "")
		victim, name := translatedRig(t, net, 2, jobKey)
		impostor, _ := translatedRig(t, net, 3, "another key")
		impostor.ep.identity.Instance, impostor.ep.identity.Claims = victim.ep.identity.Instance, victim.ep.identity.Claims
		use := func() fabric.Peer {
			h := a.insert(name)
			check(a.ep.Recv(nil, fabric.RecvOp{From: h, Tag: 99}))
			settle(0, a, victim, impostor)
			return h
		}
		if insertFirst {
			use()
		}
		check(impostor.ep.Send(nil, fabric.SendOp{To: impostor.insert(a.ep.Name()), Tag: 99}))
		settle(0, a, victim, impostor)
		h := use()
		seen, found, err := a.ep.Peek(fabric.RecvOp{Tag: 99})
		require.NoError(t, err)
		require.True(t, found, "a receive from the victim has taken the message")
		require.NotEqual(t, h, seen.From)
	}
}

func TestSharedKeyMakesNobodyAnotherPeer(t *testing.T) {
	net := newSimNet(1)
	a, _ := translatedRig(t, net, 1, jobKey)
	b, name := translatedRig(t, net, 2, jobKey)
	c, _ := translatedRig(t, net, 3, jobKey)
	h := a.insert(name)
	require.NotEqual(t, h, senderOf(c, c.insert(a.ep.Name()), a, 0, b))
	require.Zero(t, b.ep.Stats().Rejected+b.ep.Stats().LinksMade, "an inquiry leaves no trace")
}

func TestStoppedSuspectsDelayADialerBriefly(t *testing.T) {
	net := newSimNet(1)
	a, _ := translatedRig(t, net, 1, "")
	c, _ := translatedRig(t, net, 2, "")
	for i := range maxInquiries + 1 {
		_, name := translatedRig(t, net, 3+i, "")
		a.insert(name)
	}
	ephemeral := plainRig(t, net)
	senderOf(ephemeral, ephemeral.insert(a.ep.Name()), a, 0)
	require.Len(t, a.port.wires, 1, "it proves no inserted name's secret")

	senderOf(c, c.insert(a.ep.Name()), a, inquiryWait)
	require.Len(t, a.port.wires, 2+maxInquiries)
	settle(2*inquiryTime, a, c)
	settle(2*partingTime, a, c)
	require.Len(t, a.port.wires, 2)
}

func TestStrangerMergesWithALaterInsert(t *testing.T) {
	net := newSimNet(1)
	a, _ := translatedRig(t, net, 1, jobKey)
	b, name := translatedRig(t, net, 2, jobKey)
	toA := b.insert(a.ep.Name())
	stranger := senderOf(b, toA, a, 0)
	region, err := b.ep.Register([]byte("region"), fabric.RegionConfig{Access: fabric.RemoteRead})
	require.NoError(t, err)

	large := []byte(strings.Repeat("large", 20_000))
	check(b.ep.Send([]byte("small"), fabric.SendOp{To: toA, Tag: 1}))
	check(b.ep.Send(large, fabric.SendOp{To: toA, Tag: 1, Context: 1}))
	check(a.ep.Recv(nil, fabric.RecvOp{From: stranger, Tag: 2, Context: 1}))
	check(a.ep.Send(large, fabric.SendOp{To: stranger, Tag: 3, Context: 2}))
	settle(0, a, b)

	h := a.insert(name)
	require.NotEqual(t, stranger, h)
	first, second, read := make([]byte, 5), make([]byte, len(large)), make([]byte, 6)
	check(a.ep.Recv(first, fabric.RecvOp{From: h, Tag: 1, Context: 3}))
	check(a.ep.Recv(second, fabric.RecvOp{From: h, Tag: 1, Context: 4}))
	check(a.ep.Read(read, fabric.RMAOp{Peer: h, Region: region.Handle(), Context: 5}))
	check(a.ep.Send([]byte("after"), fabric.SendOp{To: h, Tag: 3, Flags: fabric.Fence, Context: 6}))

	// The Flush begins before the merge, which brings it an older send.
	a.port.pause = func() {
		for _, w := range net.wires {
			w.step(true)
		}
		b.run()
		if a.ep.linkOf(h).up && a.ep.pending == 1 && b.ep.recvs == 0 {
			check(b.ep.Recv(make([]byte, len(large)), fabric.RecvOp{From: toA, Tag: 3, Context: 2}))
		}
	}
	require.NoError(t, a.ep.Flush(context.Background(), h))
	require.Zero(t, a.ep.pending)
	a.port.pause = nil

	check(a.ep.Recv(nil, fabric.RecvOp{From: stranger, Tag: 2, Context: 7}))
	check(a.ep.Send(nil, fabric.SendOp{To: stranger, Tag: 4, Context: 8}))
	check(b.ep.Recv(make([]byte, 5), fabric.RecvOp{From: toA, Tag: 3, Context: 3}))
	check(b.ep.Recv(nil, fabric.RecvOp{From: toA, Tag: 4, Context: 4}))
	for range 2 {
		check(b.ep.Send(nil, fabric.SendOp{To: toA, Tag: 2}))
	}
	settle(10*time.Millisecond, a, b)
	done := a.succeeded()
	require.Len(t, done, 8)
	require.Len(t, b.succeeded(), 5)
	require.Equal(t, h, done[7].Peer)
	require.Equal(t, "small region", string(first)+" "+string(read))
	require.Equal(t, large, second)
	require.EqualValues(t, 1, a.ep.Stats().LinksMade)
	require.Zero(t, a.ep.Stats().LinksLost)

	check(a.ep.Disconnect(stranger))
	require.ErrorIs(t, a.ep.Send(nil, fabric.SendOp{To: stranger}), fabric.ErrBadPeer)
	strangers, _ := a.av.table.Audit()
	require.Empty(t, strangers)
}

func TestMessagesOfAStrangerWithNoLinkMerge(t *testing.T) {
	net := newSimNet(1)
	a, _ := translatedRig(t, net, 1, "")
	b, name := translatedRig(t, net, 2, "")
	toA := b.insert(a.ep.Name())
	check(b.ep.Send([]byte("left"), fabric.SendOp{To: toA}))
	settle(0, a, b)
	check(b.ep.Disconnect(toA))
	settle(100*time.Millisecond, a, b)
	require.Zero(t, a.ep.Stats().Links)

	h := a.insert(name)
	check(a.ep.Recv(make([]byte, 4), fabric.RecvOp{From: h}))
	settle(0, a, b)
	require.Equal(t, h, a.succeeded()[0].Peer)
	require.Equal(t, h, senderOf(b, toA, a, 0))
}

func TestHostNameIsLookedUpAgain(t *testing.T) {
	for _, silent := range []bool{false, true} {
		net := newSimNet(1)
		a := plainRig(t, net)
		var last atomic.Uint32
		last.Store(2)
		a.av.table.Resolver.LookupIP = func(context.Context, string, string) ([]netip.Addr, error) {
			if last.Load() == 0 {
				return nil, syscall.ENOENT
			}
			return []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(last.Load())})}, nil
		}
		name := wellKnown("store.test:7", "")
		h := a.insert(name)
		if silent {
			translatedRig(t, net, 2, "") // which never polls
		}
		moved, _ := translatedRig(t, net, 3, "")
		send := func() error {
			check(a.ep.Send(nil, fabric.SendOp{To: h}))
			for len(a.done) == 0 {
				settle(10*time.Millisecond, a, moved)
				for l := a.ep.linkOf(h); l != nil && !l.up && l.setup.search.renewal.lookup != nil; {
					if done, _ := l.setup.search.renewal.lookup.Result(); done { // it runs in real time
						break
					}
				}
			}
			return a.one().Err
		}
		if !silent {
			last.Store(0)
			err := send()
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			require.ErrorIs(t, err, syscall.ENOENT)
		}
		last.Store(3)
		require.NoError(t, send())
		require.Equal(t, h, a.insert(name))
		require.Equal(t, h, a.insert(moved.ep.Name()))
		require.NotEqual(t, h, a.insert(wellKnown("192.0.2.2:7", "")))
	}
}

func TestRefusalsAreLoggedAtABoundedRate(t *testing.T) {
	const dials = 3 * logQuota
	net := newSimNet(1)
	server, name := translatedRig(t, net, 1, jobKey)
	client := plainRig(t, net)
	h := client.insert(name.WithKey("old key"))
	records := func() int { return strings.Count(server.log.String(), `level=WARN msg="connection refused"`) }
	refuse := func() {
		check(client.ep.Send(nil, fabric.SendOp{To: h}))
		runAll(server, client)
		require.ErrorIs(t, client.one().Err, fabric.ErrNotAdmitted)
	}
	for range dials {
		refuse()
	}
	require.EqualValues(t, dials, server.ep.Stats().Rejected)
	require.Equal(t, logQuota, records())
	require.Contains(t, server.log.String(), "another key")

	server.pass(logPeriod)
	require.Contains(t, server.log.String(), fmt.Sprint("count=", dials-logQuota))
	refuse()
	require.Equal(t, logQuota+1, records())
}

func TestDialerMayPartAfterItsHello(t *testing.T) {
	for _, c := range []struct {
		parting  []byte
		rejected uint64
		record   string
	}{
		{rawGreeting(4, make([]byte, 16), []byte{byte(handshake.VerdictCrossed)}), 0, ""},
		{rawGreeting(4, make([]byte, 16), []byte{byte(handshake.VerdictSecret)}), 1, "it has another key"},
		{rawGreeting(4, rawTerms, []byte{byte(handshake.VerdictWelcome)}), 1, "out of turn"},
		{nil, 1, "it may have another key"},
	} {
		r := plainRig(t, newSimNet(1))
		r.log.Reset()
		p := r.dialIn()
		p.write(rawGreeting(1, make([]byte, 32)), c.parting)
		p.w.cut()
		runAll(r)
		require.Equal(t, c.rejected, r.ep.Stats().Rejected)
		require.Contains(t, r.log.String(), c.record)
		require.Equal(t, c.record == "", r.log.Len() == 0)
		require.Empty(t, r.port.wires)
	}
}
