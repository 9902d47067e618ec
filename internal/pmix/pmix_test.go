package pmix

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// scripts/test-launchers runs the client against real servers. These tests hold bytes that
// such servers sent and took, and try what they do not do.

var v41, v3 = encodings[0], encodings[2]

func unhex(text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func find(words string) (Server, error) {
	vars := pmiwire.Parse(words + " PMIX_RANK=0 PMIX_NAMESPACE=1265631233")
	return Find(func(name string) string { return vars[name] })
}

func TestFind(t *testing.T) {
	const uri = "=job.0;tcp4://127.0.0.1:4000 "
	for words, want := range map[string]string{
		"PMIX_SERVER_URI21" + uri + "PMIX_SERVER_URI3" + uri + "PMIX_SERVER_URI41" + uri:        "v41 127.0.0.1:4000",
		"PMIX_SERVER_URI21" + uri + "PMIX_SECURITY_MODE=munge,native PMIX_GDS_MODULE=ds21,hash": "v21 127.0.0.1:4000",
		"PMIX_SERVER_URI3=job.0;tcp6://[::1]:4000":                                              "v3 [::1]:4000",
		"PMIX_SERVER_URI4=job.0;tcp6://::1:4000":                                                "v4 [::1]:4000",
	} {
		s, err := find(words)
		require.NoError(t, err, words)
		assert.Equal(t, want, s.name+" "+s.address.String())
	}
	for words, want := range map[string]string{
		"PMIX_SERVER_URI2" + uri:                                                         "2.1 or later",
		"PMIX_SERVER_URI3=job:0:/tmp/socket":                                             "no TCP address",
		"PMIX_SERVER_URI3" + uri + "PMIX_SECURITY_MODE=munge":                            `"munge"`,
		"PMIX_SERVER_URI3" + uri + "PMIX_GDS_MODULE=ds21":                                `"ds21"`,
		"PMIX_SERVER_URI3" + uri + "PMIX_BFROP_BUFFER_TYPE=PMIX_BFROP_BUFFER_FULLY_DESC": "FULLY_DESC",
	} {
		_, err := find(words)
		assert.ErrorIs(t, err, pmiwire.ErrUnsupported, words)
		assert.ErrorContains(t, err, want)
	}
}

// serve is a server that sends these bytes after the hello, and answers each request by
// a function. It hangs up on an answer of nil, and sends none of no bytes.
func serve(t *testing.T, e encoding, words string, welcome []byte, answer func(request []byte) []byte) (*Client, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var served sync.WaitGroup
	t.Cleanup(served.Wait)
	served.Go(func() {
		conn, err := l.Accept()
		if assert.NoError(t, l.Close()); !assert.NoError(t, err) {
			return
		}
		defer func() { assert.NoError(t, conn.Close()) }()
		var head [2]uint64
		assert.NoError(t, binary.Read(conn, binary.NativeEndian, &head))
		hello, _ := io.ReadAll(io.LimitReader(conn, int64(head[1])))
		assert.True(t, bytes.HasSuffix(hello, []byte(e.name+"\x00\x01hash\x00")), "%q", hello)
		for _, err = conn.Write(welcome); err == nil && len(welcome) > 0; {
			tag, request, err := readMessage(conn)
			if err != nil {
				return
			}
			if body := answer(request); body == nil {
				return
			} else if len(body) > 0 {
				news := []header{{Tag: 0}, {Tag: tag, Length: uint32(len(body))}}
				if tag == firstTag {
					news = news[1:]
				}
				message, _ := binary.Append(nil, binary.BigEndian, news)
				_, _ = conn.Write(append(message, body...)) // the client may have gone
			}
		}
	})
	server, err := find(words + " " + e.variable + "=job.0;tcp4://" + l.Addr().String())
	require.NoError(t, err)
	c, err := Connect(t.Context(), server)
	if err == nil {
		t.Cleanup(func() { assert.NoError(t, c.Close()) })
	}
	return c, err
}

var admitted = make([]byte, 8)

func success(e encoding) *packer { return (&packer{encoding: e}).one().integer(signed32, 0) }

// got is the answer to a get, with the keys and values that fill adds.
func got(e encoding, rank uint32, fill func(*packer)) []byte {
	part := (&packer{encoding: e}).one().text("job").integer(unsigned32, int64(rank))
	fill(part)
	return success(e).one().bytes(part.b).b
}

func sizeIs(e encoding, n int64) []byte {
	return got(e, everyRank, func(p *packer) { p.one().text("pmix.job.size").kind(kindUint32).integer(unsigned32, n) })
}

// inTurn answers with these, and then hangs up. It checks each request that is given before its answer.
func inTurn(t *testing.T, pairs ...[]byte) func([]byte) []byte {
	return func(request []byte) (answer []byte) {
		if len(pairs) == 0 {
			return nil
		}
		if pairs[0] != nil {
			assert.Equal(t, pairs[0], request)
		}
		answer, pairs = pairs[1], pairs[2:]
		return answer
	}
}

func TestBytesOfRealServers(t *testing.T) {
	c, err := serve(t, v41, "", admitted, inTurn(t, // PMIx 4.2.2
		unhex("02040216313236353633313233330002feffffff0f0201021e706d69782e696d6d65646961746500000101021c706d69782e6a6f622e73697a6500"),
		unhex("0200022402163132363536333132333300feffffff0f021c706d69782e6a6f622e73697a65000e02"),
		unhex("020202010201110218776566742e76616c756573001b010002020201110218776566742e76616c756573001b0100"), unhex("0200"),
		unhex("0203020102163132363536333132333300feffffff0f0201021a706d69782e636f6c6c65637400000101"), unhex("0200")))
	require.NoError(t, err)
	require.Equal(t, 2, c.Size())
	require.NoError(t, c.Barrier(t.Context(), nil))

	// PMIx 3.1.2 has a third word in its handshake, and later ones do not.
	for _, welcome := range [][]byte{unhex("00000000 00000000 00000001"), admitted} {
		c, err = serve(t, v3, "", welcome, inTurn(t,
			unhex("0000000104000000010000000b313236353633313233330000000001fffffffe00000001000f0000000000000001000000010000000f"+
				"706d69782e696d6d6564696174650000000000000101000000010000000e706d69782e6a6f622e73697a6500"), sizeIs(v3, 3)))
		require.NoError(t, err)
		require.Equal(t, 3, c.Size())
		require.NoError(t, c.Finalize(t.Context()), "it hangs up in place of an answer")
		require.ErrorIs(t, c.Finalize(t.Context()), pmiwire.ErrLost)
	}
}

func TestGetAsksTheLikelyRankFirst(t *testing.T) {
	var asked []uint64
	c, err := serve(t, v41, "", admitted, func(request []byte) []byte {
		u := unpacker{encoding: v41, b: request}
		if command(u.one().integer(byte8)) != commandGet {
			return success(v41).b
		}
		u.one().text()
		rank := u.one().integer(unsigned32)
		if rank == everyRank {
			return sizeIs(v41, 4)
		}
		asked = append(asked, rank)
		batch := pmiwire.Batch{}.Append("k"+string(rune('0'+rank)), nil).Append(string(rune('a'+rank)), []byte{byte(rank)})
		return got(v41, uint32(rank), func(p *packer) { p.one().text(batchKey).padded(batch) })
	})
	require.NoError(t, err)
	get := func(key string, wantFound bool, wantAsked ...uint64) {
		asked = nil
		_, found, err := c.Get(t.Context(), key)
		require.NoError(t, err)
		require.Equal(t, wantFound, found, key)
		require.Equal(t, wantAsked, asked, key)
	}
	get("k2", false)
	require.NoError(t, c.Barrier(t.Context(), nil))
	get("k2", true, 2)
	get("c", true)
	get("b", true, 0, 1)
	get("absent", false, 3)
	get("absent", false)
	require.NoError(t, c.Barrier(t.Context(), nil))
	get("later99999999999", false, 3, 0, 1, 2)
}

func TestOpenMPI5KeepsValuesInItsDirectory(t *testing.T) {
	const name = "weft/job@1/k"
	var commands []command
	answers := inTurn(t, nil, sizeIs(v41, 2), nil, success(v41).b, nil, success(v41).b,
		nil, success(v41).one().size(1).one().text("job@1").integer(unsigned32, 1).text(name).padded([]byte("v")).b,
		nil, (&packer{encoding: v41}).one().integer(signed32, int64(statusNotFound)).b)
	c, err := serve(t, v41, "PMIX_NAMESPACE=job@1", admitted, func(request []byte) []byte {
		commands = append(commands, command(request[1]))
		return answers(request)
	})
	require.NoError(t, err)
	require.NoError(t, c.Barrier(t.Context(), pmiwire.Batch{}.Append("k", []byte("v"))))
	value, _, err := c.Get(t.Context(), "k")
	require.NoError(t, err)
	require.Equal(t, "v", string(value))
	_, found, err := c.Get(t.Context(), "absent")
	require.NoError(t, err)
	require.False(t, found)
	require.Equal(t, []command{commandGet, commandPublish, commandFence, commandLookUp, commandLookUp}, commands)
}

func TestAbortOvertakesAFence(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	answers := inTurn(t, nil, sizeIs(v41, 2), nil, success(v41).b, nil, []byte{}, nil, success(v41).b)
	var last []byte
	c, err := serve(t, v41, "", admitted, func(request []byte) []byte {
		if last = request; command(request[1]) == commandFence {
			cancel()
		}
		return answers(request)
	})
	require.NoError(t, err)
	require.ErrorIs(t, c.Barrier(ctx, nil), context.Canceled)
	require.NoError(t, c.Abort(t.Context(), 42))
	require.Equal(t, unhex("0201 0254"), last[:4])
}

func TestServerMisbehaves(t *testing.T) {
	for _, welcome := range [][]byte{nil, unhex("fffffff4"), append(admitted[:8:8], unhex("00000000 00000064 ffffffff 00000000")...)} {
		_, err := serve(t, v41, "", welcome, inTurn(t))
		assert.ErrorIs(t, err, pmiwire.ErrLost, "%x", welcome)
	}
	whole := sizeIs(v41, 2)
	for _, answer := range [][]byte{nil, {9}, success(v41).b, whole[:len(whole)-1], sizeIs(v41, 0), sizeIs(v41, 1<<31)} {
		_, err := serve(t, v41, "", admitted, inTurn(t, nil, answer))
		assert.ErrorIs(t, err, pmiwire.ErrLost, "%x", answer)
	}
	_, err := serve(t, v41, "", admitted, inTurn(t, nil, got(v41, everyRank, func(p *packer) { p.one().text("new").kind(499) })))
	assert.ErrorIs(t, err, pmiwire.ErrUnsupported)
	assert.ErrorContains(t, err, "type 499")
}

// samples are values in both forms, worked out from the packing functions of OpenPMIx.
var samples = []struct{ name, varints, fixed string }{
	{"nothing", "00", "0000"},
	{"bool", "01 01", "0001 01"},
	{"no string", "03 00", "0003 00000000"},
	{"size", "04 ac02", "0004 000f 000000000000012c"},
	{"pid", "05 0e 07", "0005 000e 00000007"},
	{"int", "06 01", "0006 0009 ffffffff"},
	{"largest", "0f ffffffffffffffffff", "000f ffffffffffffffff"},
	{"float", "10 04 3100", "0010 00000002 3100"},
	{"timeval", "12 02 04", "0012 0000000000000001 0000000000000002"},
	{"process", "16 04 6100 05", "0016 00000002 6100 00000005"},
	{"variable", "2e 04 6100 00 3a", "002e 00000002 6100 00000000 3a"},
	{"empty array", "27 04 00", "0027 0004 000f 0000000000000000"},
	{"sizes", "27 04 02 01 02", "0027 0004 000f 0000000000000002 000f 0000000000000001 0000000000000002"},
	{"infos", "27 18 01 04 6100 00 0d 09", "0027 0018 000f 0000000000000001 00000002 6100 00000000 000d 0009"},
	{"regex", "31 7261773a6100", "0031 7261773a6100"},
	{"packed regex", "31 626c6f623a00 7a3a00 73697a653d323a00 0001", "0031 626c6f623a00 7a3a00 73697a653d323a00 0001"},
}

func TestEachValueIsPassedOver(t *testing.T) {
	for _, s := range samples {
		for e, text := range map[encoding]string{v41: s.varints, v3: s.fixed} {
			b := unhex(text)
			u := unpacker{encoding: e, b: append(b, 0xee)}
			v := u.value(0)
			require.NoError(t, u.err, "%s %s", e.name, s.name)
			require.Equal(t, []byte{0xee}, u.b, "%s %s", e.name, s.name)
			if s.name == "int" || s.name == "largest" {
				require.EqualValues(t, uint64(1<<64-1), v.number)
			}
			u = unpacker{encoding: e, b: b[:len(b)-1]}
			u.value(0)
			require.Error(t, u.err, "%s %s, cut short", e.name, s.name)
		}
	}
	for _, b := range [][]byte{slices.Repeat([]byte{byte(kindValue)}, 1<<20), unhex("27 01 ffffffffffffffffff 00")} {
		u := unpacker{encoding: v41, b: b}
		u.value(0)
		require.ErrorIs(t, u.err, errMalformed)
	}
}

// FuzzAnswer checks that what is found in an answer is part of it.
func FuzzAnswer(f *testing.F) {
	for _, s := range samples {
		for e, text := range map[encoding]string{v41: s.varints, v3: s.fixed} {
			f.Add(e.varints, got(e, 0, func(p *packer) {
				p.b = append(p.one().text("other").b, unhex(text)...)
				p.one().text("k").padded([]byte("v"))
			}))
		}
	}
	f.Add(true, success(v41).one().size(1).one().text("job").integer(unsigned32, 1).text("k").padded(nil).b)
	f.Fuzz(func(t *testing.T, varints bool, b []byte) {
		u := unpacker{encoding: encoding{varints: varints}, b: b}
		u.one().integer(signed32)
		again := u
		v, _ := u.find(0, "k")
		published, _ := again.lookedUp("k")
		require.True(t, bytes.Contains(b, v.bytes) && bytes.Contains(b, published))
	})
}
