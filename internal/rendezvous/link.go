package rendezvous

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A connection starts with a greeting from rank 0, a hello from the other rank, and
// one byte from rank 0 that says whether the proof was right. Then come messages, sealed
// with AES-GCM under keys that only these two have; the first shows that rank 0 has the job's.
//
// The dialer says nothing to a port that does not greet it, and rank 0 says nothing
// that depends on the key to one that has not proved it.

// magic ends in the version of the protocol.
var magic = [8]byte([]byte("weftjob1"))

type greeting struct {
	Magic  [8]byte
	Job    [8]byte // a digest of Config.Job
	Server [8]byte // random, so that rank 0 knows its own port
	Nonce  [16]byte
}

type hello struct {
	Magic [8]byte
	Rank  int32
	Nonce [16]byte
	Proof [sha256.Size]byte
}

var (
	errWrongKey = errors.New("wrong key")
	errStranger = errors.New("what listens there is not this version of weft")
	errOtherJob = errors.New("another job listens there")
)

func jobDigest(job string) [8]byte {
	sum := sha256.Sum256([]byte(job))
	return [8]byte(sum[:])
}

// derive returns a secret for one purpose and one connection.
func derive(key, purpose string, g greeting, h hello) []byte {
	h.Proof = [sha256.Size]byte{}
	mac := hmac.New(sha256.New, []byte(key))
	_ = binary.Write(mac, binary.BigEndian, g) // a hash takes all
	_ = binary.Write(mac, binary.BigEndian, h)
	mac.Write([]byte(purpose))
	return mac.Sum(nil)
}

// challenge is rank 0's side. With errWrongKey, rank is what the dialer claimed.
func challenge(conn net.Conn, key string, g greeting) (_ *link, rank int, err error) {
	rand.Read(g.Nonce[:])
	var h hello
	if err := binary.Write(conn, binary.BigEndian, g); err != nil {
		return nil, 0, err
	} else if err := binary.Read(conn, binary.BigEndian, &h); err != nil {
		return nil, 0, err
	} else if h.Magic != magic {
		return nil, 0, errStranger
	}
	proved := hmac.Equal(h.Proof[:], derive(key, "proof", g, h))
	err = binary.Write(conn, binary.BigEndian, proved)
	if !proved {
		return nil, int(h.Rank), errWrongKey
	}
	return newLink(conn, derive(key, "down", g, h), derive(key, "up", g, h)), int(h.Rank), err
}

func readGreeting(conn net.Conn, job string) (g greeting, err error) {
	if err = binary.Read(conn, binary.BigEndian, &g); err != nil {
		return g, fmt.Errorf("what listens there gave no greeting: %w", err)
	} else if g.Magic != magic {
		return g, errStranger
	} else if g.Job != jobDigest(job) {
		return g, errOtherJob
	}
	return g, nil
}

// respond is the dialer's side, after the greeting.
func respond(conn net.Conn, key string, g greeting, rank int) (*link, error) {
	h := hello{Magic: magic, Rank: int32(rank)}
	rand.Read(h.Nonce[:])
	copy(h.Proof[:], derive(key, "proof", g, h))
	var proved bool
	if err := binary.Write(conn, binary.BigEndian, h); err != nil {
		return nil, err
	} else if err := binary.Read(conn, binary.BigEndian, &proved); err != nil {
		return nil, err
	} else if !proved {
		return nil, errWrongKey
	}
	return newLink(conn, derive(key, "up", g, h), derive(key, "down", g, h)), nil
}

type kind byte

const (
	// To rank 0.
	kindArrive  kind = iota + 1 // number: the size; data: what keeps this rank from joining, if anything
	kindGiveUp                  // on the ranks that have not come
	kindBarrier                 // data: a batch
	kindGet                     // data: a key
	kindFinalize
	kindAbort // number: the status

	// From rank 0, in answer.
	kindOK // data: a value, after a get
	kindAbsent
	kindFailed // data: why
	kindSeated // after an arrival; kindOK follows when all have come
	kindLater  // after an arrival: this port still serves the job before

	// From rank 0, at any time.
	kindAborted  // rank, number: who, and with which status; data: why
	kindBatch    // data: values, for use after the farewell
	kindFarewell // rank 0 has finalized
)

type message struct {
	kind         kind
	rank, number int
	data         []byte
}

const (
	messageHeader = 1 + 4 + 4
	maxSealed     = messageHeader + pmiwire.MaxBatch + aes.BlockSize
)

// A link carries messages. One goroutine may send while another receives.
type link struct {
	net.Conn
	out, in sealer
}

// A sealer numbers the messages of one direction, so none can be repeated or left out.
type sealer struct {
	cipher.AEAD
	count uint64
}

func newLink(conn net.Conn, outKey, inKey []byte) *link {
	return &link{conn, newSealer(outKey), newSealer(inKey)}
}

func newSealer(key []byte) sealer {
	block, _ := aes.NewCipher(key) // neither fails with a key of 32 bytes
	gcm, _ := cipher.NewGCM(block)
	return sealer{AEAD: gcm}
}

func (s *sealer) nextNonce() []byte {
	s.count++
	return binary.BigEndian.AppendUint64(make([]byte, 4, 12), s.count)
}

func (l *link) send(m message) error {
	be := binary.BigEndian
	plain := append(be.AppendUint32(be.AppendUint32([]byte{byte(m.kind)}, uint32(m.rank)), uint32(m.number)), m.data...)
	_, err := l.Write(l.out.Seal(be.AppendUint32(nil, uint32(len(plain)+l.out.Overhead())), l.out.nextNonce(), plain, nil))
	return err
}

func (l *link) receive() (message, error) {
	be := binary.BigEndian
	var length uint32
	if err := binary.Read(l.Conn, be, &length); err != nil {
		return message{}, err
	} else if length > maxSealed {
		return message{}, fmt.Errorf("a message of %d bytes is above the limit of %d", length, maxSealed)
	}
	b := make([]byte, length)
	if _, err := io.ReadFull(l.Conn, b); err != nil {
		return message{}, err
	}
	b, err := l.in.Open(b[:0], l.in.nextNonce(), b, nil)
	if err != nil || len(b) < messageHeader {
		return message{}, errors.New("a message was altered, or sealed with another key")
	}
	return message{kind(b[0]), int(int32(be.Uint32(b[1:]))), int(int32(be.Uint32(b[5:]))), b[messageHeader:]}, nil
}
