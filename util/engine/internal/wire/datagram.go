package wire

// DatagramHeaderSize is the bytes before the payload of a datagram.
const DatagramHeaderSize = 56

// MaxDatagram is the most payload that the header can describe.
const MaxDatagram = 1<<16 - 1

const (
	datagramMark  = "wd\x01" // the last byte is the version
	fromWellKnown = 0x80     // among the flags
)

// A Datagram is the header of a message that travels alone.
type Datagram struct {
	Flags     Flags // Untagged and WithData
	WellKnown bool  // the sender has a well-known name
	Channel   uint16
	Key       uint64   // admits to the receiver, or to the group
	ReplyKey  uint64   // admits to the sender
	Sender    [16]byte // stands for its name
	Tag, Data uint64
}

// Put writes the header at the start of a packet, whose payload is all the rest.
func (d *Datagram) Put(packet []byte) {
	_ = packet[DatagramHeaderSize-1]
	copy(packet, datagramMark)
	if packet[3] = byte(d.Flags); d.WellKnown {
		packet[3] |= fromWellKnown
	}
	le.PutUint16(packet[4:], d.Channel)
	le.PutUint16(packet[6:], uint16(len(packet)-DatagramHeaderSize))
	le.PutUint64(packet[8:], d.Key)
	le.PutUint64(packet[16:], d.ReplyKey)
	copy(packet[24:], d.Sender[:])
	le.PutUint64(packet[40:], d.Tag)
	le.PutUint64(packet[48:], d.Data)
}

// Parse reads a packet's header, and reports whether the packet is whole and well formed.
func (d *Datagram) Parse(packet []byte) bool {
	if len(packet) < DatagramHeaderSize || string(packet[:3]) != datagramMark {
		return false
	}
	d.Flags, d.WellKnown = Flags(packet[3]&^fromWellKnown), packet[3]&fromWellKnown != 0
	d.Channel, d.Key, d.ReplyKey = le.Uint16(packet[4:]), le.Uint64(packet[8:]), le.Uint64(packet[16:])
	d.Sender, d.Tag, d.Data = [16]byte(packet[24:]), le.Uint64(packet[40:]), le.Uint64(packet[48:])
	return int(le.Uint16(packet[6:])) == len(packet)-DatagramHeaderSize && d.Channel < MaxChannels &&
		d.Flags&^(Untagged|WithData) == 0 && (d.Flags&Untagged == 0 || d.Tag == 0)
}
