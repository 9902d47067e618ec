package wire

import (
	"errors"
	"fmt"
)

// A NoteKind is the first byte of a note. The length of its body follows in three more.
type NoteKind byte

// The kinds of note.
const (
	Greeting NoteKind = 'O' // a [Hello], which each side sends first
	Bell     NoteKind = 'b' // wakes a process that has no descriptor to wait on
	Ping     NoteKind = 'p' // asks for a Pong
	Pong     NoteKind = 'q' // a packet of the kind Ack
	Packet   NoteKind = 'd' // one that has been given to libfabric too
)

const (
	noteHeader = 4
	// MaxPacket is the size of the longest packet, and of the longest body of a note.
	MaxPacket = 64 << 10
	// MinPacket is the size that any receiver takes.
	MinPacket = 1 << 10
)

// AppendNote encodes a note.
func AppendNote(b []byte, kind NoteKind, body []byte) []byte {
	return append(le.AppendUint32(b, uint32(kind)|uint32(len(body))<<8), body...)
}

// Notes cuts a stream into notes.
type Notes struct {
	partial []byte
}

// Read calls take for each note that data completes. It keeps at most one note's bytes.
func (n *Notes) Read(data []byte, take func(NoteKind, []byte) error) error {
	if len(n.partial) > 0 {
		data = append(n.partial, data...)
	}
	whole := len(data)
	for len(data) >= noteHeader {
		size := int(le.Uint32(data) >> 8)
		if size > MaxPacket {
			return fmt.Errorf("a note of %d bytes", size)
		}
		if len(data) < noteHeader+size {
			break
		}
		if err := take(NoteKind(data[0]), data[noteHeader:][:size]); err != nil {
			return err
		}
		data = data[noteHeader+size:]
	}
	if len(n.partial) > 0 && len(data) == whole {
		n.partial = data
	} else {
		n.partial = append([]byte(nil), data...)
	}
	return nil
}

// Version is that of all these formats.
const Version = 1

// A Hello says how to reach its sender over libfabric.
type Hello struct {
	Token     uint64 // for the packets of this link
	Packet    int    // the size of its receive buffers
	NeedsBell bool
	OnDevice  bool   // its reads and writes need no process
	Provider  string // as libfabric names it
	Name      string // of its endpoint
}

const helloSize = 15

// Append encodes h.
func (h Hello) Append(b []byte) []byte {
	var flags byte
	if h.NeedsBell {
		flags |= 1
	}
	if h.OnDevice {
		flags |= 2
	}
	b = le.AppendUint32(le.AppendUint64(append(b, Version, flags), h.Token), uint32(h.Packet))
	return append(append(append(b, byte(len(h.Provider))), h.Provider...), h.Name...)
}

// ParseHello decodes what Append wrote.
func ParseHello(b []byte) (Hello, error) {
	if len(b) > 0 && b[0] != Version {
		return Hello{}, fmt.Errorf("it speaks version %d of the ofi protocol, not %d", b[0], Version)
	}
	if len(b) < helloSize || b[1] > 3 || len(b) < helloSize+int(b[helloSize-1]) {
		return Hello{}, errors.New("a malformed hello")
	}
	end := helloSize + int(b[helloSize-1])
	packet := le.Uint32(b[10:])
	if packet < MinPacket || packet > MaxPacket || len(b)-end > maxName {
		return Hello{}, errors.New("a hello with sizes out of range")
	}
	return Hello{le.Uint64(b[2:]), int(packet), b[1]&1 != 0, b[1]&2 != 0, string(b[helloSize:end]), string(b[end:])}, nil
}
