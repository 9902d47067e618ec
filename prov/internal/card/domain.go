package card

import (
	"cmp"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/mrcache"
)

// NewCache returns a registration cache with the domain's limits.
func NewCache[H any](domain fabric.DomainConfig, cfg mrcache.Config[H]) (*mrcache.Cache[H], error) {
	cfg.MaxBytes = int64(cmp.Or(domain.CacheBytes, min(LockLimit()/2, mrcache.DefaultMaxBytes)))
	if n := domain.CacheEntries; n != 0 {
		cfg.MaxEntries = new(max(n, 0))
	}
	return mrcache.New(cfg)
}

// RefuseEncryption returns an error that names the medium, if the domain demands encryption.
func RefuseEncryption(domain fabric.DomainConfig, medium string) error {
	if !domain.Encrypt && domain.TLS == nil {
		return nil
	}
	return fmt.Errorf("%w: %s moves bytes in the clear, and encryption is demanded (WEFT_ENCRYPT, or DomainConfig); use sockets or auto", fabric.ErrNotSupported, medium)
}
