package address

import (
	"context"
	"crypto/rand"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/seeded"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

func secretOf(n int) handshake.Secret { return handshake.Secret{byte(n), byte(n >> 8)} }

func nameOf(t require.TestingT, n int) fabric.Name {
	name, err := fabric.NameParts{Secret: secretOf(n)}.Name()
	require.NoError(t, err)
	return name
}

func insert(t require.TestingT, v *Vector, name fabric.Name) fabric.Peer {
	peers, err := v.Insert(context.Background(), name)
	require.NoError(t, err)
	return peers[0]
}

func forgetNothing(fabric.Peer) {}

// credential runs a handshake in which the owner of one name claims others.
func credential(t require.TestingT, owner, pseudonym int, claimed ...int) handshake.Credential {
	random := func(b []byte) { _, _ = rand.Read(b) }
	self := &handshake.Identity{Secret: secretOf(owner), Instance: handshake.Instance{1}, Newest: handshake.Newest}
	for _, n := range claimed {
		self.Claims = append(self.Claims, secretOf(n).Claim())
	}
	d, a := handshake.NewDialer(self, &handshake.Remote{}, random), handshake.NewAcceptor(&handshake.Identity{Newest: handshake.Newest}, random)
	challenge, _, _, err := a.Receive(d.Hello())
	require.NoError(t, err)
	_, _, err = d.Receive(challenge)
	require.NoError(t, err)
	_, applicant, _, err := a.Receive(d.Prove(handshake.Terms{Window: handshake.MinWindow, Depth: 1}))
	require.NoError(t, err)
	applicant.Credential.Pseudonym = handshake.Pseudonym(secretOf(pseudonym))
	return applicant.Credential
}

// A modelEntry is a live handle. The model is a list of them, oldest first.
type modelEntry struct {
	handle         fabric.Peer
	name           int // if it has inserts
	inserts, holds int

	pseudonym       int // these are a stranger's
	claimed, owners []int
}

func TestVectorAgainstList(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var (
			v     Vector
			live  []*modelEntry
			stale []fabric.Peer
		)
		small := rapid.IntRange(1, 3)
		newest := func(match func(*modelEntry) bool) *modelEntry {
			for _, e := range slices.Backward(live) {
				if match(e) {
					return e
				}
			}
			return nil
		}
		add := func(e *modelEntry) *modelEntry {
			require.NotContains(t, stale, e.handle)
			require.Nil(t, newest(func(other *modelEntry) bool { return Slot(other.handle) == Slot(e.handle) }))
			live = append(live, e)
			return e
		}
		pick := func(t *rapid.T) *modelEntry {
			if len(live) == 0 {
				t.Skip("no handle to act on")
			}
			return rapid.SampledFrom(live).Draw(t, "entry")
		}
		end := func(e *modelEntry) {
			live, stale = slices.DeleteFunc(live, func(other *modelEntry) bool { return other == e }), append(stale, e.handle)
		}
		t.Repeat(map[string]func(*rapid.T){
			"insert": func(t *rapid.T) {
				n := small.Draw(t, "name")
				h := insert(t, &v, nameOf(t, n))
				e := newest(func(e *modelEntry) bool { return e.inserts > 0 && e.name == n })
				if e == nil {
					e = newest(func(e *modelEntry) bool {
						return e.inserts == 0 && slices.Contains(e.claimed, n) && slices.Min(e.owners) == n && slices.Max(e.owners) == n
					})
				}
				if e == nil {
					e = add(&modelEntry{handle: h})
				}
				require.Equal(t, e.handle, h)
				e.name = n
				e.inserts++
			},
			"identify": func(t *rapid.T) {
				owner, pseudonym, claimed := small.Draw(t, "owner"), rapid.IntRange(1, 8).Draw(t, "pseudonym"), rapid.SliceOfN(small, 0, 3).Draw(t, "claimed")
				h := v.Identify(credential(t, owner, pseudonym, claimed...))
				e := newest(func(e *modelEntry) bool { return e.inserts > 0 && e.name == owner && slices.Contains(claimed, owner) })
				if e == nil {
					e = newest(func(e *modelEntry) bool { return e.inserts == 0 && e.pseudonym == pseudonym })
				}
				if e == nil {
					e = add(&modelEntry{handle: h, pseudonym: pseudonym, claimed: claimed})
				}
				require.Equal(t, e.handle, h)
				e.owners = append(e.owners, owner)
				e.holds++
			},
			"release": func(t *rapid.T) {
				e := pick(t)
				if e.holds == 0 {
					require.True(t, v.Hold(e.handle))
					e.holds++
				}
				require.Equal(t, e.inserts == 0, v.ReleaseStranger(e.handle))
				if e.inserts > 0 {
					v.Release(e.handle)
				}
				e.holds--
				if e.holds == 0 && e.inserts == 0 {
					end(e)
				}
			},
			"remove": func(t *rapid.T) {
				e := pick(t)
				err := v.Remove(e.handle, func(fabric.Peer) { end(e) })
				if e.inserts == 0 {
					require.ErrorIs(t, err, fabric.ErrBadPeer)
					return
				}
				require.NoError(t, err)
				e.inserts--
				require.Equal(t, e.inserts > 0, slices.Contains(live, e))
			},
			"": func(t *rapid.T) {
				strangers, holds := v.Audit()
				for _, e := range live {
					got, err := v.Lookup(e.handle)
					require.NoError(t, err)
					require.Equal(t, e.inserts > 0, got.Name == nameOf(t, e.name))
					require.Equal(t, e.inserts == 0, slices.Contains(strangers, e.handle))
					holds -= e.holds
				}
				require.Zero(t, holds)
				for _, h := range stale {
					require.False(t, v.Hold(h))
				}
			},
		})
	})
}

// Strangers that prove one name leave in any order. Inserts adopt the rest, newest first.
func TestNewestStrangerIsAdopted(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var v Vector
		var handles []fabric.Peer
		for i := range 6 {
			handles = append(handles, v.Identify(credential(t, 1, i, 1)))
		}
		for _, h := range rapid.SliceOfDistinct(rapid.SampledFrom(slices.Clone(handles)), rapid.ID).Draw(t, "leaving") {
			v.Release(h)
			handles = slices.DeleteFunc(handles, func(other fabric.Peer) bool { return other == h })
		}
		for _, h := range slices.Backward(handles) {
			require.Equal(t, h, insert(t, &v, nameOf(t, 1)))
			require.NoError(t, v.Remove(h, forgetNothing))
		}
	})
}

func TestWellKnownNames(t *testing.T) {
	v := Vector{Resolver: testResolver}
	at := func(hostPort, key string) fabric.Peer {
		name, err := fabric.ParseName(hostPort)
		require.NoError(t, err)
		return insert(t, &v, name.WithKey(key))
	}
	require.Equal(t, at("192.0.2.1:7", ""), at("many.test:7", ""))
	require.Equal(t, at("127.0.0.1:7", ""), at("0.0.0.0:7", ""))
	require.NotEqual(t, at("192.0.2.1:7", ""), at("192.0.2.1:7", "key"))
}

func TestFailedCallsChangeNothing(t *testing.T) {
	var v Vector
	_, err := v.Insert(t.Context(), nameOf(t, 1), fabric.Name{})
	require.ErrorIs(t, err, fabric.ErrInvalid)
	require.Empty(t, v.slots)
	_, err = v.Lookup(fabric.AnyPeer)
	require.ErrorIs(t, err, fabric.ErrBadPeer)

	h := insert(t, &v, nameOf(t, 1))
	require.NoError(t, v.Close())
	_, insertErr := v.Insert(t.Context(), nameOf(t, 2))
	_, lookupErr := v.Lookup(h)
	for _, err := range []error{insertErr, lookupErr, v.Remove(h, forgetNothing), v.Close()} {
		require.ErrorIs(t, err, fabric.ErrClosed)
	}
}

func TestSlotIsKeptUntilForgotten(t *testing.T) {
	var v Vector
	h := insert(t, &v, nameOf(t, 1))
	require.NoError(t, v.Remove(h, func(fabric.Peer) {
		require.False(t, v.Hold(h))
		require.NotEqual(t, Slot(h), Slot(insert(t, &v, nameOf(t, 1))))
	}))
	require.Equal(t, Slot(h), Slot(insert(t, &v, nameOf(t, 2))))
}

func TestStrangerKeepsBoundedCredentials(t *testing.T) {
	var v Vector
	cred := credential(t, 1, 1, 1)
	first := v.Identify(cred)
	for range maxCredentials - 1 {
		require.Equal(t, first, v.Identify(cred))
	}
	second := v.Identify(cred)
	require.NotEqual(t, first, second)
	for range maxCredentials {
		v.Release(first)
	}
	require.Equal(t, second, v.Identify(cred), "the end of the first must not take the pseudonym from the second")
}

// Checking a proof allocates, so allocations count the checks.
func TestImpostorsDoNotSlowInserts(t *testing.T) {
	cost := func(impostors int) float64 {
		var v Vector
		for i := range impostors {
			v.Identify(credential(t, 2, i, 1))
		}
		name := nameOf(t, 1)
		return testing.AllocsPerRun(10, func() { require.NoError(t, v.Remove(insert(t, &v, name), forgetNothing)) })
	}
	require.Less(t, cost(300), 2*cost(0))
}

func TestFloodOfStrangersIsGivenBack(t *testing.T) {
	var v Vector
	var handles []fabric.Peer
	for i := range 300 {
		handles = append(handles, v.Identify(credential(t, 1, i, 1, 2)))
	}
	for _, h := range handles {
		v.Release(h)
	}
	require.Zero(t, v.strangers)
	require.Len(t, v.free, len(handles))
}
