package main

import (
	"io"
	"net"
	"net/netip"
	"sync"

	"github.com/weft-fabric/weft/stream"
)

// checkStream has rank 0 dial a well-known address that has a key. The ranks take
// turns at short writes, and then both send many windows at once.
func checkStream(j *job) {
	config := stream.Config{Key: "the same on both sides"}
	var conn net.Conn
	if j.rank == 0 {
		var address netip.AddrPort
		j.hear(&address)
		conn = value(stream.Dial(j.ctx, address.String(), config))
	} else {
		listener := value(stream.Listen("127.0.0.1:0", config))
		j.tell(value(netip.ParseAddrPort(listener.Addr().String())))
		conn = value(listener.Accept())
		must(listener.Close())
	}
	deadline, _ := j.ctx.Deadline()
	must(conn.SetDeadline(deadline))

	for turn := range 200 {
		size := 1 + turn*turn
		if turn%2 == j.rank {
			value(conn.Write(pattern(turn, size)))
		} else {
			buf := make([]byte, size)
			value(io.ReadFull(conn, buf))
			holds(buf, turn, size)
		}
	}

	const bulk = 16 * large
	var writing sync.WaitGroup
	writing.Go(func() {
		value(conn.Write(pattern(j.rank, bulk)))
		must(conn.(*stream.Conn).CloseWrite())
	})
	holds(value(io.ReadAll(conn)), 1-j.rank, bulk)
	writing.Wait()
	j.meet()
	must(conn.Close())
}
