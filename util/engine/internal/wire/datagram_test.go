package wire

import (
	"bytes"
	"testing"
)

func FuzzDatagram(f *testing.F) {
	seed := make([]byte, DatagramHeaderSize+3)
	(&Datagram{Flags: WithData, WellKnown: true, Channel: 7, Key: 1, ReplyKey: 2, Sender: [16]byte{3}, Tag: 4, Data: 5}).Put(seed)
	if !new(Datagram).Parse(seed) {
		f.Fatal("what Put wrote is malformed")
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, packet []byte) {
		var d Datagram
		if !d.Parse(packet) {
			return
		}
		again := append(make([]byte, DatagramHeaderSize), packet[DatagramHeaderSize:]...)
		if d.Put(again); !bytes.Equal(again, packet) {
			t.Fatalf("%x was read as %+v, which is %x", packet, d, again)
		}
		if d.Parse(packet[:len(packet)-1]) || d.Parse(append(again, 0)) {
			t.Fatal("a packet of another length passed")
		}
	})
}
