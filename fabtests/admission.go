package fabtests

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"log/slog"
	"sync"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func admissionCases() []*spec {
	return []*spec{
		{name: "admission/wrong-secret", guarantee: admission, variants: mixed, body: wrongSecret,
			checks: "a name with the right address and the wrong secret delivers nothing, and errors and logs leave secrets out"},
		{name: "admission/unproven-peer", guarantee: admission, variants: mixed, bare: true, body: unprovenPeer,
			checks: "a link counts as an inserted peer only if it proves that peer's secret"},
		{name: "admission/well-known", guarantee: admission, variants: everyWay, bare: true, body: openToAll,
			checks: "a well-known address without a key admits anyone, and cannot be taken twice"},
		{name: "admission/key", guarantee: admission, variants: mixed, bare: true, body: keyed,
			checks: "a well-known address with a key admits those who know it, and no others"},
		{name: "admission/dial-only", guarantee: answerable, variants: mixed, bare: true, needs: fabric.DialOnly, body: dialOnly,
			checks: "an endpoint that only dials has no address, is known by its name, and is answered over its own link"},
	}
}

// otherSecret returns a name with the same addresses and another secret.
func (r *rank) otherSecret(name fabric.Name) fabric.Name {
	parts := name.Parts()
	parts.Secret[7] ^= 1
	changed, err := parts.Name()
	require.NoError(r, err)
	return changed
}

// A journal is a log that a case can read.
type journal struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (j *journal) Write(b []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(b)
}

func (j *journal) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.String()
}

// keepsSecret requires that text holds a name's secret in none of the usual forms.
func (r *rank) keepsSecret(text string, name fabric.Name) {
	secret := name.Parts().Secret
	whole, err := name.MarshalText()
	require.NoError(r, err)
	for _, form := range []string{string(secret[8:]), hex.EncodeToString(secret[8:]), fmt.Sprintf("%d", secret[8:])[1:], string(whole[:26])} {
		require.False(r, bytes.Contains([]byte(text), []byte(form)), "an error or the log holds a secret")
	}
}

func wrongSecret(r *rank) {
	log := new(journal)
	r.rejoin(func(s *settings) {
		s.domain.Logger = slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	})
	require.NotEqual(r, [16]byte{}, r.names[1].Parts().Secret)
	require.False(r, r.names[0].Parts().Secret == r.names[1].Parts().Secret, "two endpoints have one secret")
	wrong := r.otherSecret(r.names[1])
	r.on(0, func() {
		p := r.insert(wrong)
		require.NotEqual(r, r.other, p)
		r.send([]byte{1}, fabric.SendOp{To: p, Tag: 1})
		err := r.lost(fabric.OpSend, 0, p).Err
		require.ErrorIs(r, err, fabric.ErrNotAdmitted)
		fmt.Fprintf(log, "%v %+v", err, r.link(p))
	})
	r.on(1, func() {
		r.until("the rejection to be counted", func() bool { return r.ep.Stats().Rejected > 0 })
		require.Zero(r, r.ep.Stats().Links)
	})
	r.greet()
	r.nothingToPeek(fabric.RecvOp{Ignore: anyTag})
	for _, name := range []fabric.Name{r.names[0], r.names[1], wrong} {
		r.keepsSecret(log.String(), name)
	}
}

func unprovenPeer(r *rank) {
	r.strangers()
	name := share(r, 1, r.ep.Name())
	var inserted fabric.Peer
	r.on(0, func() { inserted = r.insert(r.otherSecret(name)) })
	r.both(func() {
		require.NotEqual(r, inserted, r.expect(fabric.AnyPeer, 1, 8))
		require.NotEqual(r, fabric.LinkUp, r.link(inserted).State)
	}, func() { r.give(r.other, 1, 8) })
}

// serveAndCall opens a well-known endpoint on rank 1 and an ephemeral one on
// rank 0, and returns the address.
func (r *rank) serveAndCall(key string) string {
	if r.id == 0 {
		r.node = r.open(nil)
		return hear[string](r, 1)
	}
	r.node = r.listen(r.anyPort(), key)
	address := r.ep.Name().Parts().WellKnown
	require.True(r, r.ep.Name() == r.wellKnown(address, key), "the endpoint's name is %v", r.ep.Name())
	return share(r, 1, address)
}

// call passes a request and its reply between rank 0 and a server on rank 1.
func (r *rank) call(server fabric.Name) {
	r.both(func() {
		p := r.insert(server)
		r.give(p, 1, 8)
		r.expect(p, 2, large)
	}, func() { r.give(r.expect(fabric.AnyPeer, 1, 8), 2, large) })
}

func openToAll(r *rank) {
	address := r.serveAndCall("")
	r.on(0, func() {
		_, err := r.tryListen(address, "")
		require.Error(r, err, "a second endpoint at %s", address)
	})
	r.call(r.wellKnown(address, ""))
}

func keyed(r *rank) {
	const key = "open sesame"
	address := r.serveAndCall(key)
	r.on(0, func() {
		for _, wrong := range []string{"", "open barley"} {
			p := r.insert(r.wellKnown(address, wrong))
			r.send([]byte{1}, fabric.SendOp{To: p, Tag: 1})
			err := r.lost(fabric.OpSend, 0, p).Err
			require.ErrorIs(r, err, fabric.ErrNotAdmitted)
			require.NotContains(r, err.Error(), "barley")
		}
	})
	r.call(r.wellKnown(address, key))
}

func dialOnly(r *rank) {
	r.node = r.open(func(s *settings) { s.endpoint.DialOnly = r.id == 0 })
	client, server := share(r, 0, r.ep.Name()), share(r, 1, r.ep.Name())
	require.Empty(r, client.Parts().Addresses)
	var known fabric.Peer
	r.on(1, func() {
		known = r.insert(client)
		r.send([]byte{1}, fabric.SendOp{To: known, Tag: 1})
		require.ErrorContains(r, r.lost(fabric.OpSend, 0, known).Err, "only dials")
	})
	r.both(func() {
		p := r.insert(server)
		r.give(p, 1, 8)
		r.expect(p, 2, large)
	}, func() {
		require.Equal(r, known, r.expect(fabric.AnyPeer, 1, 8))
		r.give(known, 2, large)
	})
}
