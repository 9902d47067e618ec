package comm

import (
	"bytes"
	"cmp"
	"context"
	"encoding"
	"encoding/gob"
	"fmt"
	"reflect"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/element"
)

// SendValue sends a value of any type, such as a string, a map or a tree, for [RecvValue]. It is
// [Send] of the value's encoding by package [gob], whose rules hold: the types in interfaces
// must be registered. A cycle is an error. So is a struct's field that gob would leave out,
// since it is not exported or is a function or a channel, unless it is zero.
func SendValue[T any](ctx context.Context, c *Comm, v T, to, tag int) error {
	data, err := encode(v)
	if err != nil {
		return refusal(fabric.OpSend, err)
	}
	_, err = c.exchange(ctx, "SendValue", data, message{fabric.OpSend, element.Encoded[T](), to, tag}, nil)
	return err
}

// RecvValue receives what [SendValue] sent with the same T, as [RecvNew] does. Count is the
// bytes in the encoding.
func RecvValue[T any](ctx context.Context, c *Comm, from, tag int) (v T, _ Status, _ error) {
	data, status, err := receiveNew[byte](ctx, c, "RecvValue", message{fabric.OpRecv, element.Encoded[T](), from, tag})
	if err != nil || from == NoRank {
		return v, status, err
	}
	if v, err = decode[T](data); err != nil {
		err = c.failure(message{op: fabric.OpRecv, rank: status.Rank, tag: status.Tag}, err)
	}
	return v, status, err
}

// BroadcastValue returns the root's v on every rank. The others' v is ignored. It is a
// collective, and encodes as [SendValue] does.
func BroadcastValue[T any](ctx context.Context, c *Comm, v T, root int) (T, error) {
	visit := c.begin("BroadcastValue")
	var data []byte
	var err error
	if c.Rank() == root {
		data, err = encode(v)
	}
	if err == nil {
		data, err = c.broadcastEncoded(ctx, data, element.Encoded[T](), root)
	}
	if err == nil && c.Rank() != root {
		v, err = decode[T](data)
	}
	visit.end(len(data))
	return v, failed("broadcast", c.failCollective(ctx, err))
}

func (c *Comm) broadcastEncoded(ctx context.Context, data []byte, elem element.Type, root int) ([]byte, error) {
	header := []uint64{uint64(elem), uint64(len(data))}
	switch err := coll.Broadcast(ctx, c.group, header, root); {
	case err != nil:
		return nil, err
	case header[0] != uint64(elem):
		return nil, fmt.Errorf("%w: %s broadcasts %v, and %s wants %v", ErrMismatch, c.name(root), element.Type(header[0]), c.name(c.Rank()), elem)
	case header[1] > uint64(c.job.allocationLimit):
		return nil, invalid("the value of %s has %d bytes, and Config.AllocationLimit is %d", c.name(root), header[1], c.job.allocationLimit)
	case c.Rank() != root:
		data = make([]byte, header[1])
	}
	return data, coll.Broadcast(ctx, c.group, data, root)
}

// A box lets a nil pointer or map be encoded.
type box[T any] struct{ Value T }

func encode[T any](v T) ([]byte, error) {
	var b bytes.Buffer
	err := trail{}.check(reflect.ValueOf(&v).Elem())
	if err == nil {
		err = gob.NewEncoder(&b).Encode(&box[T]{v})
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", fabric.ErrInvalid, err)
	}
	return b.Bytes(), nil
}

func decode[T any](data []byte) (T, error) {
	var b box[T]
	if err := gob.NewDecoder(bytes.NewReader(data)).Decode(&b); err != nil {
		return b.Value, fmt.Errorf("%w: %w", ErrMismatch, err)
	}
	return b.Value, nil
}

// A trail has the pointers, maps and slices that lead to a part of a value.
type trail map[reference]bool

type reference struct {
	typ     reflect.Type
	address uintptr
	length  int // of a slice
}

// check looks for a part of v that gob would drop in silence, or follow until the stack overflows.
func (t trail) check(v reflect.Value) error {
	if !v.IsValid() || isPlain(v.Type()) {
		return nil
	}
	if k := v.Kind(); k == reflect.Pointer || k == reflect.Map || k == reflect.Slice {
		r := reference{typ: v.Type(), address: v.Pointer()}
		if k == reflect.Slice {
			r.length = v.Len()
		}
		if t[r] {
			return fmt.Errorf("the value has a cycle through a %v; use indexes for its links, or give it GobEncode and GobDecode", r.typ)
		}
		t[r] = true
		defer delete(t, r)
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		return t.check(v.Elem())
	case reflect.Slice, reflect.Array, reflect.Map:
		if isPlain(v.Type().Elem()) && (v.Kind() != reflect.Map || isPlain(v.Type().Key())) {
			return nil
		}
		for key, part := range v.Seq2() {
			if err := cmp.Or(t.check(key), t.check(part)); err != nil {
				return err
			}
		}
	case reflect.Struct:
		for f, part := range v.Fields() {
			if (!f.IsExported() || part.Kind() == reflect.Func || part.Kind() == reflect.Chan) && !part.IsZero() {
				return fmt.Errorf("the field %s of %v cannot be encoded; export it, or give the type GobEncode and GobDecode", f.Name, v.Type())
			} else if !f.IsExported() {
				continue
			}
			if err := t.check(part); err != nil {
				return err
			}
		}
	}
	return nil
}

// isPlain reports whether a type has no parts, or encodes itself.
func isPlain(t reflect.Type) bool {
	if t.Kind() <= reflect.Complex128 || t.Kind() == reflect.String {
		return true
	}
	p := reflect.PointerTo(t)
	return p.Implements(reflect.TypeFor[gob.GobEncoder]()) || p.Implements(reflect.TypeFor[encoding.BinaryMarshaler]())
}
