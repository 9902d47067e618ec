package engine

import (
	"context"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestInsertContextGivesUpOnLookup(t *testing.T) {
	r := plainRig(t, newSimNet(1))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	r.av.table.Resolver.LookupIP = func(ctx context.Context, _, host string) ([]netip.Addr, error) {
		if host == "quick.test" {
			return []netip.Addr{netip.MustParseAddr("192.0.2.1")}, nil
		}
		cancel()
		<-ctx.Done()
		return nil, ctx.Err()
	}
	quick, err := fabric.ParseName("quick.test:7")
	require.NoError(t, err)
	slow, err := fabric.ParseName("slow.test:7")
	require.NoError(t, err)

	peers, err := r.av.InsertContext(ctx, quick, r.ep.Name())
	require.NoError(t, err)
	require.Len(t, peers, 2)

	_, err = r.av.InsertContext(ctx, quick, slow)
	require.ErrorIs(t, err, context.Canceled)
	require.EqualError(t, err, "weft: insert: the host of slow.test:7: context canceled")

	require.NoError(t, r.av.Remove(peers[0]))
	_, err = r.av.Lookup(peers[0])
	require.ErrorIs(t, err, fabric.ErrBadPeer, "the call that failed must not have counted an insert")
}
