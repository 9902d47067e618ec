package pmix

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A Server is where this host's PMIx server is, and who this process is to it.
type Server struct {
	encoding
	address   netip.AddrPort
	namespace string
	rank      uint32
}

// Find reads the variables that a PMIx server gives its processes. The error matches
// [pmiwire.ErrUnsupported] if the server wants what this client does not speak.
func Find(get func(string) string) (Server, error) {
	refuse := func(why string) (Server, error) {
		return Server{}, fmt.Errorf("%w: a PMIx launcher started this process (PMIX_RANK is set), and %s", pmiwire.ErrUnsupported, why)
	}
	i := slices.IndexFunc(encodings, func(e encoding) bool { return get(e.variable) != "" })
	if i < 0 {
		return refuse("none of PMIX_SERVER_URI41, 4, 3 and 21 is set: weft needs a server of PMIx 2.1 or later, on TCP")
	}
	s := Server{encoding: encodings[i], namespace: get("PMIX_NAMESPACE")}
	var ok bool
	if s.address, ok = parseURI(get(s.variable)); !ok {
		return refuse(fmt.Sprintf("%s=%.100q is no TCP address", s.variable, get(s.variable)))
	}
	for _, need := range [][2]string{
		{"PMIX_SECURITY_MODE", "native"}, {"PMIX_GDS_MODULE", "hash"}, {"PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC"},
	} {
		if offer := get(need[0]); offer != "" && !slices.Contains(strings.Split(offer, ","), need[1]) {
			return refuse(fmt.Sprintf("%s=%.100q, where weft needs %s", need[0], offer, need[1]))
		}
	}
	rank, err := strconv.ParseUint(get("PMIX_RANK"), 10, 31)
	if err != nil {
		return Server{}, fmt.Errorf("pmi: PMIX_RANK=%q: want a whole number, 0 or more", get("PMIX_RANK"))
	}
	s.rank = uint32(rank)
	if s.namespace == "" {
		return Server{}, fmt.Errorf("pmi: rank %d: PMIX_RANK is set, and PMIX_NAMESPACE is not", rank)
	}
	return s, nil
}

// parseURI reads "NAME;tcp4://ADDRESS:PORT", or tcp6, whose address may lack brackets.
func parseURI(uri string) (netip.AddrPort, bool) {
	_, uri, _ = strings.Cut(uri, ";")
	scheme, place, _ := strings.Cut(uri, "://")
	colon := strings.LastIndexByte(place, ':')
	if scheme != "tcp4" && scheme != "tcp6" || colon < 0 {
		return netip.AddrPort{}, false
	}
	address, err := netip.ParseAddrPort(net.JoinHostPort(strings.Trim(place[:colon], "[]"), place[colon+1:]))
	return address, err == nil
}

// Rank is the number of this process in the job.
func (s Server) Rank() int { return int(s.rank) }

// dial connects and greets. It returns the number by which the server knows this client.
func (s Server) dial(ctx context.Context) (conn net.Conn, index uint32, err error) {
	if conn, err = new(net.Dialer).DialContext(ctx, "tcp", s.address.String()); err == nil {
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		if index, err = s.greet(conn); stop() && err == nil {
			return conn, index, nil
		}
		_ = conn.Close()
	}
	if ctx.Err() != nil {
		return nil, 0, ctx.Err()
	}
	return nil, 0, fmt.Errorf("%w: its PMIx server at %s did not admit rank %d: %w", pmiwire.ErrLost, s.address, s.rank, err)
}

func (s Server) greet(conn net.Conn) (index uint32, err error) {
	const plainClient = 0
	be, native := binary.BigEndian, binary.NativeEndian
	credential := native.AppendUint32(native.AppendUint32(nil, uint32(os.Geteuid())), uint32(os.Getegid()))
	hello := append(be.AppendUint32([]byte("native\x00"), uint32(len(credential))), credential...)
	hello = be.AppendUint32(append(append(hello, plainClient), s.namespace+"\x00"...), s.rank)
	hello = append(append(hello, s.version+"\x00"+s.name+"\x00"...), undescribed)
	hello = append(hello, "hash\x00"...)
	// Only this header is in the machine's byte order. It has no index and no tag yet.
	header := native.AppendUint64(native.AppendUint64(nil, 1<<64-1), uint64(len(hello)))
	if _, err := conn.Write(append(header, hello...)); err != nil {
		return 0, err
	}
	var code status
	if err := binary.Read(conn, be, &code); err != nil {
		if errors.Is(err, io.EOF) {
			err = fmt.Errorf("it hung up, as it does on a process of another user or job: %w", err)
		}
		return 0, err
	} else if code != 0 {
		return 0, code
	}
	err = binary.Read(conn, be, &index)
	return index, err
}
