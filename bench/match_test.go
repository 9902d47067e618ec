package bench

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft-fabric/weft/fabric"
)

// BenchmarkMatching reports the cost of one message of 8 bytes, when a window of
// receives is posted first, each for a tag of its own, and the messages then come
// in the same order or in another.
func BenchmarkMatching(b *testing.B) {
	const window = 64
	inOrder := make([]uint64, window)
	for i := range inOrder {
		inOrder[i] = uint64(i)
	}
	reversed, shuffled := slices.Clone(inOrder), slices.Clone(inOrder)
	slices.Reverse(reversed)
	rand.New(rand.NewPCG(1, 1)).Shuffle(window, func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
	orders := []struct {
		name string
		tags []uint64
	}{{"in-order", inOrder}, {"reversed", reversed}, {"shuffled", shuffled}}

	for _, provider := range providers {
		for _, order := range orders {
			b.Run(provider+"/"+order.name, func(b *testing.B) {
				p, out, in := newPair(b, provider), make([]byte, 8), make([][8]byte, window)
				b.ReportAllocs()
				for first := uint64(1); b.Loop(); first += window {
					for _, tag := range inOrder {
						p.sides[1].ok(p.eps[1].Recv(in[tag][:], fabric.RecvOp{Tag: otherTags + tag}))
					}
					for _, tag := range order.tags {
						binary.LittleEndian.PutUint64(out, first+tag)
						p.sides[0].ok(p.eps[0].Send(out, fabric.SendOp{To: p.to[0], Tag: otherTags + tag, Flags: fabric.Inject}))
					}
					await(window, p.sides[:]...)
					for _, tag := range inOrder {
						if binary.LittleEndian.Uint64(in[tag][:]) != first+tag {
							b.Fatal("wrong payload")
						}
					}
				}
				b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*window), "ns/message")
			})
		}
	}
}
