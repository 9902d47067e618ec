package main

import (
	"io"
	"net"
	"net/netip"
	"sync"

	"github.com/weft-fabric/weft/stream"
)

// openStream has rank 0 dial a well-known address that has a key.
func openStream(j *job) net.Conn {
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
	return conn
}

// checkStream has the ranks take turns at short writes, and then both send many
// windows at once.
func checkStream(j *job) {
	conn := openStream(j)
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

	for writer := range 2 {
		checkFarewell(j, writer)
	}
}

// checkFarewell has the writer close its last connection, and so its endpoint, before
// the other rank reads.
func checkFarewell(j *job, writer int) {
	const size = 400 << 10
	conn := openStream(j)
	if j.rank == writer {
		value(conn.Write(pattern(writer, size)))
		must(conn.Close())
	}
	j.meet()
	if j.rank != writer {
		holds(value(io.ReadAll(conn)), writer, size)
		must(conn.Close())
	}
}
