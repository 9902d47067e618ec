//go:build !ofi || !cgo

package ofi

import (
	"errors"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine"
)

var errUnbuilt = errors.New("this program was built without cgo or the build tag ofi: install libfabric-dev, and build with CGO_ENABLED=1 and -tags ofi")

func probe(settings, fabric.DomainConfig) (engine.Traits, error) { return engine.Traits{}, errUnbuilt }

func open(settings, fabric.DomainConfig) (engine.Device, error) { return nil, errUnbuilt }
