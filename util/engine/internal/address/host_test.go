package address

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

var errNoHost = errors.New("no such host")

var testResolver = Resolver{Timeout: time.Hour, LookupIP: func(ctx context.Context, _, host string) (ips []netip.Addr, err error) {
	switch host {
	case "many.test":
		for _, ip := range []string{"2001:db8::1", "192.0.2.2", "::ffff:192.0.2.1", "192.0.2.2"} {
			ips = append(ips, netip.MustParseAddr(ip))
		}
		return ips, nil
	case "slow.test":
		<-ctx.Done()
	}
	return nil, errNoHost
}}

func TestResolve(t *testing.T) {
	for _, c := range []struct {
		hostPort, want string
		err            error
	}{
		{"192.0.2.1:7", "[192.0.2.1:7]", nil},
		{":7", "[[::]:7]", nil},
		{"many.test:7", "[192.0.2.1:7 192.0.2.2:7 [2001:db8::1]:7]", nil},
		{"missing.test:7", "[]", errNoHost},
		{"192.0.2.1", "[]", fabric.ErrInvalid},
		{"192.0.2.1:65536", "[]", fabric.ErrInvalid},
	} {
		addrs, err := testResolver.Resolve(t.Context(), c.hostPort)
		require.ErrorIs(t, err, c.err, c.hostPort)
		require.Equal(t, c.want, fmt.Sprint(addrs))
	}
}

func TestLookupEnds(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := testResolver.Resolve(ctx, "slow.test:7")
	require.ErrorIs(t, err, context.DeadlineExceeded, "whatever the resolver says")
	_, err = testResolver.Resolve(ctx, "192.0.2.1:7")
	require.NoError(t, err, "a literal address needs no look-up")

	impatient := testResolver
	impatient.Timeout = time.Millisecond
	_, err = impatient.Resolve(t.Context(), "slow.test:7")
	require.ErrorIs(t, err, errNoHost)
}
