package ofi

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
)

func TestSettingsAsPeopleTypeThem(t *testing.T) {
	t.Setenv("WEFT_OFI_PROVIDER", " Verbs; OFI_rxm ")
	t.Setenv("WEFT_OFI_DEVICE", "mlx5_0")
	t.Setenv("WEFT_OFI_COPY_LIMIT", "64 kib")
	t.Setenv("WEFT_OFI_MIMIC", "Reorder, no_descriptor;")
	s, err := Config{}.complete()
	require.NoError(t, err)
	require.Equal(t, settings{Config{"verbs;ofi_rxm", "mlx5_0", 64 << 10}, fi.Reorder | fi.NoDescriptor}, s)

	s, err = Config{Provider: "efa", CopyLimit: 1}.complete()
	require.NoError(t, err)
	require.Equal(t, Config{"efa", "mlx5_0", 1}, s.Config)
}

func TestBadSettingsAreNamed(t *testing.T) {
	for variable, value := range map[string]string{"WEFT_OFI_PROVIDER": "efa,cxi", "WEFT_OFI_COPY_LIMIT": "-1", "WEFT_OFI_MIMIC": "efa"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			_, err := Provider().Probe(fabric.DomainConfig{})
			require.ErrorIs(t, err, fabric.ErrInvalid)
			require.ErrorContains(t, err, variable)
		})
	}
	_, err := New(Config{CopyLimit: -1}).Probe(fabric.DomainConfig{})
	require.ErrorContains(t, err, "CopyLimit is -1")
}

func TestEncryptionIsRefused(t *testing.T) {
	_, err := New(Config{Provider: "tcp"}).Open(fabric.DomainConfig{Encrypt: true})
	require.ErrorIs(t, err, fabric.ErrNotSupported)
}
