package hostlist

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestExpand(t *testing.T) {
	for list, want := range map[string]string{
		"a":                        "a",
		" a,b\tc,\n":               "a b c",
		"node[01-03,07],login":     "node01 node02 node03 node07 login",
		"n[9-11]":                  "n9 n10 n11",
		"n[099-100].example":       "n099.example n100.example",
		"rack[1-2]gpu[0, 3 - 4]-x": "rack1gpu0-x rack1gpu3-x rack1gpu4-x rack2gpu0-x rack2gpu3-x rack2gpu4-x",
	} {
		got, err := Expand(list)
		require.NoError(t, err)
		assert.Equal(t, strings.Fields(want), got)
	}
}

func TestBadLists(t *testing.T) {
	for list, want := range map[string]string{
		"n[1-2":                  "brackets",
		"n1-2]":                  "brackets",
		"n[]":                    "bad range",
		"n[4-1]":                 `"4-1"`,
		"n[a-c]":                 "bad range",
		"n[[1]]":                 "bad range",
		"n[0-999][0-999]":        "more than 65536",
		strings.Repeat("n", 256): "at most 255",
	} {
		_, err := Expand(list)
		assert.ErrorContains(t, err, want, list)
	}
}

func TestFirst(t *testing.T) {
	first, err := First("n[007-999999999],a")
	require.NoError(t, err)
	assert.Equal(t, "n007", first)
	_, err = First(" ")
	assert.ErrorContains(t, err, "empty")
}

func FuzzExpand(f *testing.F) {
	f.Add("a,node[01-04,7]x[1-2] b")
	f.Fuzz(func(t *testing.T, list string) {
		hosts, err := Expand(list)
		if err != nil {
			return
		}
		again, err := Expand(strings.Join(hosts, ","))
		require.NoError(t, err)
		require.Equal(t, hosts, again)
	})
}
