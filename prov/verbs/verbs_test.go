package verbs

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/monitor"
)

func TestRegistered(t *testing.T) { require.Contains(t, fabric.Providers(), Provider()) }

func TestBadConfig(t *testing.T) {
	for field, cfg := range map[string]Config{
		"MaxTransfer -1": {MaxTransfer: -1}, "ReceiveBuffers -3": {ReceiveBuffers: -3}, "Vector -2": {Vector: -2}, "VectorPolicy 9": {VectorPolicy: 9},
		"CopyLimit -1": {CopyLimit: -1}, "TrafficClass 256": {TrafficClass: 256}, "ServiceLevel 16": {ServiceLevel: 16},
	} {
		_, err := fabric.Query(New(cfg), fabric.Hints{})
		require.ErrorIs(t, err, fabric.ErrInvalid)
		require.ErrorContains(t, err, field)
	}
}

func TestVariables(t *testing.T) {
	values := map[string]string{
		"MAX_TRANSFER": "64k", "COPY_LIMIT": " 32 KiB\r", "RECEIVE_BUFFERS": "010", "PRECONNECT": "On", "TRAFFIC_CLASS": "0x6a", "SERVICE_LEVEL": "3",
		"STRICT_ORDERING": "1", "VECTOR_POLICY": "Near_CPU", "VECTOR": "2", "CPU": "4", "OWN_CQ": "yes", "MONITOR": "heap-only", "MAX_MAPPINGS": "5",
	}
	for name, value := range values {
		name = "WEFT_VERBS_" + name
		t.Setenv(name, "-1")
		_, err := fabric.Query(Provider(), fabric.Hints{})
		require.ErrorIs(t, err, fabric.ErrInvalid)
		require.ErrorContains(t, err, name+"=")
		t.Setenv(name, value)
	}
	got, err := Config{ServiceLevel: 7}.complete()
	require.NoError(t, err)
	require.Equal(t, Config{
		MaxTransfer: 64 << 10, CopyLimit: 32 << 10, ReceiveBuffers: 10, Preconnect: true, TrafficClass: 106, ServiceLevel: 7, StrictOrdering: true,
		VectorPolicy: cqpool.NearCPU, Vector: 2, CPU: 4, OwnCQ: true, Monitor: monitor.Config{Mode: monitor.HeapOnly, MaxMappings: 5},
	}, got)
	require.Len(t, values, reflect.TypeFor[Config]().NumField()-1+reflect.TypeFor[monitor.Config]().NumField(), "each setting has a variable")
}
