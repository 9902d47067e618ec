package sockets

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

const (
	maxSegments  = 64 // packets that every kernel cuts one message into
	sendMessages = 64 // in one system call
	readMessages = 8  // likewise
	readsAtOnce  = 32 // system calls, so that a flood leaves time for other work
)

// udpIO is a udpPort's state for moving packets.
type udpIO struct {
	out, in *sys.Datagrams
	counts  [sendMessages]int // of the packets in each message of out
	buffers [][]byte
	from    engine.Destination
	hot     *udpSocket // read by each poll, as a busy link is
	partner partner
	blocked bool
	// Until some packet needs them, the socket forbids fragments, which spares each packet its IP identifier.
	fragments bool

	largestSegment          int // that the kernel has not refused
	sends, reads, overflows uint64
}

type udpSocket struct {
	port       *udpPort
	fd         int
	receive    engine.PacketReceiver
	watcher    engine.Watcher
	events     uint32 // that are watched
	idle, hits int    // empty reads in a row; full ones since the last sleep
	drops      uint32

	// Either makes each read cost more. The kernel joins runs of packets from the first burst on.
	joins, tellsLocal bool
}

func (p *udpPort) init() {
	p.out, p.in = sys.NewDatagrams(sendMessages), sys.NewDatagrams(readMessages)
	p.buffers = slices.Collect(slices.Chunk(make([]byte, readMessages<<16), 1<<16))
	_ = unix.SetsockoptInt(p.main.fd, unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO) // see fragments
	// A kernel that does not know the option would send a run as one packet.
	if _, err := unix.GetsockoptInt(p.main.fd, unix.SOL_UDP, unix.UDP_SEGMENT); err == nil {
		p.largestSegment = maxPacket
	}
}

// run returns how many leading packets the kernel can cut from one message, and their bytes.
func (p *udpPort) run(packets []engine.Packet) (count, bytes int) {
	first := packets[0]
	if first.Size > p.largestSegment {
		return 1, first.Size
	}
	for _, next := range packets[:min(len(packets), maxSegments)] {
		if next.To != first.To || next.Size > first.Size || bytes+next.Size > maxPacket-udpHeaders && count > 0 {
			break
		}
		if count, bytes = count+1, bytes+next.Size; next.Size < first.Size {
			break
		}
	}
	return count, bytes
}

func (p *udpPort) Send(data []byte, packets []engine.Packet) (sent int, err error) {
	if len(packets) == 1 && p.sendToPartner(data, packets[0].To) {
		p.sends++
		return 1, nil
	}
	for limit := p.largestSegment; sent < len(packets); {
		for i, rest, left := 0, data, packets[sent:]; i < sendMessages && len(left) > 0; i++ {
			count, bytes := p.run(left)
			to := left[0].To
			m := sys.Datagram{Data: rest[:bytes], Remote: to.Remote, Scope: to.Queue, Local: to.Local}
			if count > 1 {
				m.Segment = left[0].Size
			}
			p.out.Add(&m)
			p.counts[i], rest, left = count, rest[bytes:], left[count:]
		}
		p.sends++
		n, errno := p.out.Send(p.main.fd)
		switch {
		case errno == 0:
		case errno == unix.EAGAIN:
			p.blocked = true
			return sent, p.main.rewatch()
		case errno == unix.ENOBUFS: // a queue on the way was full, which is a loss like any other
			n = 1
		case p.counts[0] > 1: // perhaps the path is too narrow for segments, or its device has no checksums
			p.largestSegment = packets[sent].Size - 1
		case errno == unix.EMSGSIZE && !p.fragments: // the path is narrower than the interface
			p.fragments = true
			_ = unix.SetsockoptInt(p.main.fd, unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_WANT) // or else the error comes again
		default: // so segments were not the trouble
			p.largestSegment = limit
			return sent, os.NewSyscallError("sendmsg", errno)
		}
		for _, count := range p.counts[:n] {
			for _, packet := range packets[sent:][:count] {
				data = data[packet.Size:]
			}
			sent += count
		}
	}
	return sent, nil
}

// read takes what one system call gives, and reports whether there was anything.
func (s *udpSocket) read() bool {
	p, buffers := s.port, s.port.buffers
	if s.idle > 0 { // a lone packet should not wait for a second, empty read
		buffers = buffers[:1]
	}
	var n int
	if s.idle > 0 && !s.joins && !s.tellsLocal {
		n = p.in.RecvPlain(s.fd, buffers[0])
	} else if n = p.in.Recv(s.fd, buffers); n == readMessages && !s.joins {
		s.joins = true // if the kernel cannot, that costs only speed
		_ = unix.SetsockoptInt(s.fd, unix.SOL_UDP, unix.UDP_GRO, 1)
	}
	if n == 0 {
		s.idle++
		return false
	}
	s.idle = 0
	p.reads++
	if s == p.hot {
		if s.hits++; s.hits == leaveEpoll {
			_ = s.rewatch() // ending a watch cannot fail
		}
	}
	var m sys.Datagram
	for i := range n {
		p.in.Received(i, &m)
		if m.Drops != 0 {
			p.overflows, s.drops = p.overflows+uint64(m.Drops-s.drops), m.Drops
		}
		p.from = engine.Destination{Remote: m.Remote, Local: m.Local, Queue: m.Scope}
		for ; m.Segment > 0 && len(m.Data) > m.Segment; m.Data = m.Data[m.Segment:] {
			s.receive(m.Data[:m.Segment], &p.from)
		}
		s.receive(m.Data, &p.from)
	}
	return true
}

func (s *udpSocket) ready(events uint32) {
	p := s.port
	if events&unix.EPOLLOUT != 0 && p.blocked {
		p.blocked = false
		_ = s.rewatch() // changing a watch cannot fail
		p.writable()
	}
	for i := 0; i < readsAtOnce && s.read(); i++ {
		if p.hot != s && !p.host.Crowded() && (p.hot == nil || p.hot.idle >= replaceIdle) && p.hot.cool() {
			p.hot = s
		}
	}
}

// cool leaves a socket to epoll again, unless epoll refuses it. It does nothing to nil.
func (s *udpSocket) cool() bool {
	if s != nil {
		if s.hits = 0; s.rewatch() != nil {
			return false
		}
		s.port.hot = nil
	}
	return true
}

// rewatch takes a busy socket out of the epoll set, which saves its sender the wake-up.
func (s *udpSocket) rewatch() (err error) {
	var events uint32
	if p := s.port; s == p.main && p.blocked {
		events = unix.EPOLLIN | unix.EPOLLOUT
	} else if s.hits < leaveEpoll {
		events = unix.EPOLLIN
	}
	if events == 0 {
		s.port.host.Unwatch(s.fd)
	} else if events != s.events {
		err = s.port.host.Watch(s.fd, events, s.watcher)
	}
	if err == nil {
		s.events = events
	}
	return err
}

func (p *udpPort) Poll(thorough bool) bool {
	if p.partner.run >= partnerAfter {
		p.choosePartner()
	}
	s := p.hot
	if s == nil {
		return false
	}
	if !s.read() {
		if s.idle > coolAfter || p.host.Crowded() {
			s.cool()
		}
		return false
	}
	for i := 1; thorough && i < readsAtOnce && s.read(); i++ {
		continue
	}
	return true
}

// Arm leaves the last look to the engine's, at the epoll set.
func (p *udpPort) Arm() bool {
	if p.hot == nil {
		return true
	}
	p.hot.hits = 0
	return p.hot.rewatch() == nil
}

func (p *udpPort) Report(add func(string, uint64)) {
	add("sends", p.sends)
	add("reads", p.reads)
	add("overflows", p.overflows)
}

func (s *udpSocket) close() {
	if s.port.hot == s {
		s.port.hot = nil
	}
	s.port.host.Unwatch(s.fd)
	sys.Close(s.fd)
}
