package engine

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

func TestWrongSecretIsRefused(t *testing.T) {
	r := plainRig(t, newSimNet(1))
	p := r.dialIn()
	require.EqualValues(t, handshake.VerdictSecret, p.prove([16]byte{9}, persona{}))
	p.write(rawFrame(wire.KindEager, 0, 0, 0, 0, 0))
	require.True(t, p.dropped())
	require.Zero(t, r.ep.Stats().Unexpected)
	require.EqualValues(t, 1, r.ep.Stats().Rejected)
}

func TestImpostorStaysStranger(t *testing.T) {
	victim := [16]byte{1}
	impostor := persona{secret: [16]byte{2}, claim: nameClaim(victim)}

	t.Run("inserted before", func(t *testing.T) {
		r := plainRig(t, newSimNet(1))
		honest, h := r.admit(victim[0])
		p := r.dialIn()
		require.Zero(t, p.prove(r.ep.identity.Secret, impostor))
		require.NotEqual(t, h, p.sender())
		require.Equal(t, h, honest.sender())
	})
	t.Run("inserted after", func(t *testing.T) {
		r := plainRig(t, newSimNet(1))
		honest, p := r.dialIn(), r.dialIn()
		require.Zero(t, honest.prove(r.ep.identity.Secret, persona{secret: victim, claim: impostor.claim}))
		require.Zero(t, p.prove(r.ep.identity.Secret, impostor))
		h := r.insert(rawName(victim))
		require.NotEqual(t, h, p.sender())
		require.Equal(t, h, honest.sender())
	})

	// In the rest, the victim dials the impostor, who knows the target's name and not the victim's.
	dialed := func(t *testing.T) (target, victim *rig, fromVictim *rawPeer) {
		net := newSimNet(1)
		target, victim = plainRig(t, net), plainRig(t, net)
		require.NoError(t, victim.ep.Send(nil, fabric.SendOp{To: victim.insert(rawName(impostor.secret))}))
		return target, victim, victim.answer()
	}
	t.Run("relayed proof", func(t *testing.T) {
		target, victim, in := dialed(t)
		h, out := target.insert(victim.ep.Name()), target.dialIn()
		hello := in.read()
		out.write(hello)
		challenge := out.read()
		unsigned := challenge[:len(challenge)-32]
		in.write(unsigned, rawMAC(impostor.secret, "weft acceptor ", hello, unsigned))
		proof := in.read()
		body, own := proof[:len(proof)-64], proof[len(proof)-32:]
		out.write(body, rawMAC(target.ep.identity.Secret, "weft dialer ", hello, challenge, body), own)
		require.Zero(t, out.read()[24], "it knows the target's secret, so it is admitted")
		require.NotEqual(t, h, out.sender())
	})
	t.Run("borrowed ticket", func(t *testing.T) {
		target, victim, in := dialed(t)
		in.challenge(in.read(), impostor.secret, target.av.realm[:]) // which any hello reveals
		ticket := in.read()[8+17:][:16]
		require.NoError(t, victim.ep.Send(nil, fabric.SendOp{To: victim.insert(target.ep.Name()), Tag: 5}))
		runAll(target, victim)
		out := target.dialIn()
		require.Zero(t, out.prove(target.ep.identity.Secret, persona{ticket: ticket}))
		require.NotEqual(t, target.insert(victim.ep.Name()), out.sender())
	})
}

func TestReplayedHandshakeIsRefused(t *testing.T) {
	net := newSimNet(1)
	target, dialer := plainRig(t, net), plainRig(t, net)
	require.NoError(t, dialer.ep.Send(nil, fabric.SendOp{To: dialer.insert(target.ep.Name())}))
	in, out := dialer.answer(), target.dialIn()
	hello := in.read()
	out.write(hello)
	in.write(out.read())
	proof := in.read()

	again := target.dialIn()
	again.write(hello)
	again.read()
	again.write(proof)
	require.EqualValues(t, handshake.VerdictSecret, again.read()[24])
	out.write(proof)
	require.EqualValues(t, handshake.VerdictWelcome, out.read()[24])
}

func TestVersionMismatchIsNamed(t *testing.T) {
	const named = "protocol version 3, and this side 1 to 2"
	r := plainRig(t, newSimNet(1))
	future := unhex("57454654 03 01 0000")

	p := r.dialIn()
	p.write(future)
	answer := p.read()
	require.Equal(t, []byte("WEFT\x01"), answer[:5], "the answer must tell this side's version")
	require.EqualValues(t, handshake.VerdictVersion, answer[24])
	require.Contains(t, r.log.String(), named)

	require.NoError(t, r.ep.Send(nil, fabric.SendOp{To: r.insert(rawName([16]byte{1}))}))
	r.answer().write(future)
	err := r.one().Err
	require.ErrorIs(t, err, fabric.ErrNotAdmitted)
	require.ErrorContains(t, err, named)
}

func TestSilentDialersAreBounded(t *testing.T) {
	r := plainRig(t, newSimNet(1))
	first := r.dialIn()
	r.run()
	for range maxIncoming {
		r.dialIn()
	}
	r.run()
	require.EqualValues(t, handshake.VerdictSlow, first.read()[24])
	require.Equal(t, maxIncoming, r.ep.setup.numIncoming)
	for range 2 { // the connect timeout, and then the linger time
		r.net.now += 11 * time.Second
		r.run()
	}
	require.Empty(t, r.port.wires)
}

// Only a peer that has proved its secret may ask for another dial at once.
func TestUnprovedVerdictCannotSpinDialer(t *testing.T) {
	r := plainRig(t, newSimNet(1))
	require.NoError(t, r.ep.Send(nil, fabric.SendOp{To: r.insert(rawName([16]byte{1}))}))
	for i := 0; i < 100 && len(r.done) == 0; i++ {
		r.answer().write(rawGreeting(4, make([]byte, 16), []byte{byte(handshake.VerdictCrossed)}))
	}
	require.ErrorIs(t, r.one().Err, fabric.ErrPeerLost)
}

// The first link's welcome is still on its way when the second link's dial arrives.
func TestRedialOvertakesWelcome(t *testing.T) {
	for _, ids := range [][2]handshake.Instance{{{1}, {2}}, {{2}, {1}}} {
		net := newSimNet(1)
		a, b := plainRig(t, net), plainRig(t, net)
		a.ep.identity.Instance, b.ep.identity.Instance = ids[0], ids[1]
		toB := a.insert(b.ep.Name())
		require.NoError(t, b.ep.Recv(nil, fabric.RecvOp{From: b.insert(a.ep.Name()), Tag: 1}))
		first := b.port.wires[0]
		for a.ep.Stats().Links == 0 {
			first.step(true)
			b.run()
			first.peer.step(true)
			a.run()
		}
		first.stalled = net.now + time.Millisecond
		require.NoError(t, a.ep.Send(nil, fabric.SendOp{To: toB, Tag: 1}))
		require.NoError(t, a.one().Err)
		require.NoError(t, a.ep.Disconnect(toB))
		require.NoError(t, a.ep.Send(nil, fabric.SendOp{To: toB, Tag: 2}))
		runAll(a, b)
		for range 3 {
			net.now += 2 * time.Millisecond
			runAll(a, b)
		}
		require.NoError(t, a.one().Err)
		require.NoError(t, b.one().Err, "what was sent before Disconnect must arrive")
	}
}

// Both dial, and the winner's proof is lost once: TCP takes 200 ms to send it again.
// The loser, who is refused meanwhile, must not give up.
func TestCrossedDialWaitsForSlowWinner(t *testing.T) {
	net := newSimNet(1)
	a, b := plainRig(t, net), plainRig(t, net)
	a.ep.identity.Instance, b.ep.identity.Instance = handshake.Instance{1}, handshake.Instance{2}
	require.NoError(t, a.ep.Send(nil, fabric.SendOp{To: a.insert(b.ep.Name())}))
	winner := a.port.wires[0]
	for !winner.conn.dialer.AwaitsVerdict() {
		winner.step(true)
		winner.peer.step(true)
		b.run()
		a.run()
	}
	winner.peer.stalled = net.now + time.Second
	require.NoError(t, b.ep.Send(nil, fabric.SendOp{To: b.insert(a.ep.Name())}))
	for end := net.now + 2*time.Second; net.now < end; net.now += 50 * time.Microsecond {
		runRound(a, b)
	}
	require.NoError(t, a.one().Err)
	require.NoError(t, b.one().Err)
}

func TestErrorsAndLogsHoldNoSecret(t *testing.T) {
	const key, wrongKey = "open sesame", "open barley"
	net := newSimNet(1)
	server := newRig(t, net, fabric.DomainConfig{}, fabric.EndpointConfig{Listen: "192.0.2.1:7", Key: key, ReportLoss: true})
	client, gone := plainRig(t, net), plainRig(t, net)
	region, err := server.ep.Register(make([]byte, 8), fabric.RegionConfig{Access: fabric.RemoteRead})
	require.NoError(t, err)
	gone.close()

	var text bytes.Buffer
	names := []fabric.Name{server.ep.Name(), server.ep.Name().WithKey(wrongKey), gone.ep.Name(), client.ep.Name()}
	for _, name := range names {
		h := client.insert(name)
		require.NoError(t, client.ep.Write(make([]byte, 8), fabric.RMAOp{Peer: h, Region: region.Handle()}))
		runAll(server, client)
		err := client.one().Err
		require.Error(t, err)
		info, _ := client.ep.PeerInfo(h)
		require.NoError(t, client.av.Remove(h))
		fmt.Fprintf(&text, "%v %+[1]v %#[1]v %+v %v\n", err, info, client.ep.Send(nil, fabric.SendOp{To: h}))
	}
	server.dialIn().prove([16]byte{}, persona{})
	runAll(server, client)
	for _, r := range []*rig{server, client, gone} {
		require.NotZero(t, r.log.Len())
		fmt.Fprintf(&text, "%s %+v", r.log.String(), r.take())
	}

	regionKey := region.Handle().Parts().Key
	forms := []string{key, wrongKey, fmt.Sprint(regionKey), fmt.Sprintf("%x", regionKey)}
	for _, name := range names {
		secret := name.Parts().Secret
		whole, err := name.MarshalText()
		require.NoError(t, err)
		forms = append(forms, string(whole[:24]), string(secret[:]), hex.EncodeToString(secret[:8]),
			base64.RawURLEncoding.EncodeToString(secret[:9]), fmt.Sprint(secret), fmt.Sprintf("%#v", secret[:4])[len("[]byte{"):][:16])
	}
	for _, form := range forms {
		require.NotContains(t, text.String(), form)
	}
}

// FuzzHandshake gives arbitrary bytes to either role, at either of its two steps.
// In mode 2 they are the content of a proof by one who knows the secret.
func FuzzHandshake(f *testing.F) {
	for _, data := range [][]byte{
		rawGreeting(1, make([]byte, 32)), rawGreeting(2, make([]byte, 80)), rawGreeting(3, rawTerms, make([]byte, 97)),
		rawGreeting(4, rawTerms, []byte{0}), append(rawGreeting(4, rawTerms, []byte{0}), rawFrame(wire.KindEager, 0, 0, 1, 2, 0)...),
		slices.Concat(rawTerms, make([]byte, 33)), []byte("GET / HTTP/1.1\r\n"), unhex("57454654 01 03 ffff"),
	} {
		for mode := range byte(5) {
			f.Add(mode, data)
		}
	}
	f.Fuzz(func(t *testing.T, mode byte, data []byte) {
		r := plainRig(t, newSimNet(uint64(mode)))
		secret := [16]byte{1}
		h := r.insert(rawName(secret))
		require.NoError(t, r.ep.Send([]byte("payload"), fabric.SendOp{To: h, Context: 1}))
		out, in := r.answer(), r.dialIn()
		hello, proved := rawGreeting(1, make([]byte, 32)), false
		switch mode % 5 {
		case 0:
			in.write(data)
		case 1:
			in.write(hello, data)
		case 2:
			in.write(hello)
			proof := rawGreeting(3, data, make([]byte, 64))
			proof, proved = proof[:len(proof)-64], true
			in.write(proof, rawMAC(r.ep.identity.Secret, "weft dialer ", hello, in.read(), proof), make([]byte, 32))
		case 3:
			out.write(data)
		case 4:
			out.challenge(out.read(), secret, make([]byte, 16))
			out.write(data)
			proved = true
		}
		require.True(t, proved || r.ep.Stats().LinksMade == 0, "admitted without a secret")
		require.NotContains(t, string(in.read()), "payload")
		require.True(t, mode%5 == 4 || !bytes.Contains(out.read(), []byte("payload")), "a payload left before admission")
		for c := range r.ep.conns.All() {
			require.Less(t, len(c.unsent), 1024) // FuzzReceive in package handshake bounds the rest
		}
		p, other := r.admit(2)
		ended := r.take()
		require.Equal(t, other, p.sender(), "bad bytes must cost one connection")
		r.close()
		require.Len(t, append(ended, r.take()...), 1, "the send must end once")
		require.Empty(t, r.port.wires)
	})
}
