// Package samples has what the manual's fragments take for given.
package samples

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"expvar"
	"log"
	"net/http"
	"testing"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/comm"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/metrics"
	"github.com/weft-fabric/weft/stream"
	"github.com/weft-fabric/weft/util/dispatch"
	"github.com/weft-fabric/weft/util/mrcache"
)

type MR struct{}

var (
	ctx context.Context
	err error

	dom                          fabric.Domain
	cq                           fabric.CQ
	av                           fabric.AddressVector
	ep                           fabric.Endpoint
	d                            *dispatch.Dispatcher
	name                         fabric.Name
	names                        []fabric.Name
	peer, server, next, previous fabric.Peer
	c, completion                fabric.Completion
	buf, in, out, request, reply []byte
	id                           uint64
	rank, mine                   int

	cert    tls.Certificate
	pool    *x509.CertPool
	handler http.Handler

	answer     func([]byte) []byte
	known      func([]byte) bool
	solve      func(context.Context, *comm.Comm) error
	register   func([]byte, mrcache.Access) (*MR, error)
	deregister func(*MR) error
	post       func([]byte, *MR)
)
