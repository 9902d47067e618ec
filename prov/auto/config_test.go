package auto_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/prov/verbs"
)

func TestVerbsSettingsReachVerbs(t *testing.T) {
	_, err := fabric.Query(auto.New(auto.Config{Verbs: verbs.Config{ServiceLevel: 99}}), fabric.Hints{})
	require.ErrorContains(t, err, "ServiceLevel 99")
	t.Setenv("WEFT_VERBS_TRAFFIC_CLASS", "gold")
	_, err = fabric.Query(auto.Provider(), fabric.Hints{})
	require.ErrorContains(t, err, "WEFT_VERBS_TRAFFIC_CLASS")
}
