package fabric

import (
	"crypto/sha256"
	"net"
	"strconv"
	"strings"
)

// A Name says how to reach an endpoint, and holds the secret that admits to it.
// It is a comparable value with a binary and a text form. Those forms hold the
// secret; String leaves it out.
//
// An ephemeral name belongs to one endpoint, and dies with it. A well-known
// name is a host:port, and reaches whichever endpoint listens there now.
type Name struct {
	data string // the binary form
}

// NameParts is the content of a [Name]. It is for providers.
type NameParts struct {
	// Secret is random in an ephemeral name. In a well-known one it comes from
	// the key, and is zero if there is none.
	Secret [16]byte
	// WellKnown is the host:port of a well-known name.
	WellKnown string
	// Host is equal for endpoints that share a boot and a network namespace.
	Host [8]byte
	// Addresses are those of an ephemeral name, best first.
	Addresses []Address
}

// An Address is one way to reach an endpoint.
type Address struct {
	Transport string // such as "sockets"
	Addr      string // in the transport's own form
	// Local marks an address for peers on the same host. They try it before
	// the others of that transport, and no other peer uses it.
	Local bool
}

// The binary form is a kind, the secret, and then either the host:port, or the
// host, a count and the addresses. Each address is a byte of flags, the
// transport unless it is that of the one before, and the text. Each string has
// its length in a byte before it.
const (
	nameEphemeral = 1
	nameWellKnown = 2

	addressLocal = 1
	addressSame  = 2

	maxAddresses = 32
	maxString    = 255
	nameTextMark = "weft:"
)

// Name returns the name with this content. It allows 32 addresses, and 255
// bytes in each string.
func (p NameParts) Name() (Name, error) {
	b := append([]byte{nameEphemeral}, p.Secret[:]...)
	fits := len(p.Addresses) <= maxAddresses
	put := func(s string) {
		fits = fits && len(s) <= maxString
		b = append(append(b, byte(len(s))), s...)
	}
	if p.WellKnown != "" {
		hostPort, err := cleanHostPort(p.WellKnown)
		if err != nil {
			return Name{}, err
		}
		b[0] = nameWellKnown
		put(hostPort)
	} else {
		b = append(append(b, p.Host[:]...), byte(len(p.Addresses)))
		for i, a := range p.Addresses {
			var flags byte
			if a.Local {
				flags = addressLocal
			}
			if i > 0 && a.Transport == p.Addresses[i-1].Transport {
				b = append(b, flags|addressSame)
			} else {
				b = append(b, flags)
				put(a.Transport)
			}
			put(a.Addr)
		}
	}
	if !fits {
		return Name{}, invalid("a name holds at most %d addresses of %d bytes", maxAddresses, maxString)
	}
	return Name{string(b)}, nil
}

// Parts returns the name's content.
func (n Name) Parts() NameParts {
	p, _ := splitName(n.data)
	return p
}

func splitName(s string) (p NameParts, ok bool) {
	ok = true
	take := func(n int) string {
		if n > len(s) {
			s, ok = "", false
			return strings.Repeat("\x00", n)
		}
		field := s[:n]
		s = s[n:]
		return field
	}
	text := func() string { return take(int(take(1)[0])) }

	kind := take(1)[0]
	copy(p.Secret[:], take(len(p.Secret)))
	switch kind {
	case nameWellKnown:
		p.WellKnown = text()
	case nameEphemeral:
		copy(p.Host[:], take(len(p.Host)))
		p.Addresses = make([]Address, take(1)[0])
		var transport string
		for i := range p.Addresses {
			flags := take(1)[0]
			if flags&addressSame == 0 {
				transport = text()
			}
			p.Addresses[i] = Address{Transport: transport, Addr: text(), Local: flags&addressLocal != 0}
		}
	default:
		ok = false
	}
	return p, ok && s == ""
}

func cleanHostPort(s string) (string, error) {
	host, port, err := net.SplitHostPort(s)
	if err == nil && host != "" && !strings.ContainsFunc(host, func(r rune) bool { return r <= ' ' || r > '~' || r == '/' }) {
		if n, err := strconv.ParseUint(port, 10, 16); err == nil && n != 0 {
			return net.JoinHostPort(host, strconv.FormatUint(n, 10)), nil
		}
	}
	const shown = 24 // less than any text that holds a whole secret
	if len(s) > shown {
		s = s[:shown/2] + "..."
	}
	return "", invalid("%q is not a name: want host:port with a port from 1 to 65535, or an endpoint's name, which starts with %q", s, nameTextMark)
}

// ParseName reads the text form of a name, or a well-known host:port. It
// ignores white space around the text.
func ParseName(text string) (Name, error) {
	text = trimText(text)
	if text == "" {
		return Name{}, invalid("the name is empty: want host:port, or an endpoint's name")
	}
	// A host may be called weft, but then a port follows.
	if body, ok := strings.CutPrefix(text, nameTextMark); !ok || len(body) <= len("65535") {
		return NameParts{WellKnown: text}.Name()
	}
	b, err := decodeText(nameTextMark, "name", text)
	if err != nil {
		return Name{}, err
	}
	var n Name
	err = n.UnmarshalBinary(b)
	return n, err
}

// WithKey returns the well-known name with a key, for an endpoint that has that
// [EndpointConfig.Key]. It returns an ephemeral name as it is.
func (n Name) WithKey(key string) Name {
	if n.IsZero() || n.data[0] != nameWellKnown {
		return n
	}
	var secret [16]byte
	if key != "" {
		sum := sha256.Sum256([]byte("weft key\x00" + key))
		copy(secret[:], sum[:])
	}
	return Name{n.data[:1] + string(secret[:]) + n.data[1+len(secret):]}
}

// IsZero reports whether n is the zero Name, which names nothing.
func (n Name) IsZero() bool { return n.data == "" }

// String describes the name for people, without its secret.
func (n Name) String() string {
	if n.IsZero() {
		return "no name"
	}
	p := n.Parts()
	if p.WellKnown != "" {
		return p.WellKnown
	}
	if len(p.Addresses) == 0 {
		return "an endpoint that only dials"
	}
	var list []string
	for _, a := range p.Addresses {
		list = append(list, a.Transport+"/"+a.Addr)
	}
	return strings.Join(list, " ")
}

// GoString keeps the secret out of %#v.
func (n Name) GoString() string { return n.String() }

// MarshalBinary implements [encoding.BinaryMarshaler].
func (n Name) MarshalBinary() ([]byte, error) {
	if n.IsZero() {
		return nil, invalid("the name is empty")
	}
	return []byte(n.data), nil
}

// UnmarshalBinary implements [encoding.BinaryUnmarshaler].
func (n *Name) UnmarshalBinary(b []byte) error {
	if p, ok := splitName(string(b)); ok {
		// Only the canonical form passes, so that equal names compare equal.
		if name, err := p.Name(); err == nil && name.data == string(b) {
			*n = name
			return nil
		}
	}
	return invalid("these %d bytes are not a name: want what Name.MarshalBinary gave, whole", len(b))
}

// MarshalText implements [encoding.TextMarshaler]. A well-known name with no key
// is its host:port.
func (n Name) MarshalText() ([]byte, error) {
	if p := n.Parts(); p.WellKnown != "" && p.Secret == [16]byte{} {
		return []byte(p.WellKnown), nil
	}
	b, err := n.MarshalBinary()
	if err != nil {
		return nil, err
	}
	return encodeText(nameTextMark, b), nil
}

// UnmarshalText implements [encoding.TextUnmarshaler], with [ParseName].
func (n *Name) UnmarshalText(text []byte) error {
	name, err := ParseName(string(text))
	if err == nil {
		*n = name
	}
	return err
}
