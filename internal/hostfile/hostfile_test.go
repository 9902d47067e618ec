package hostfile

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// deal returns where a file puts the ranks, or with 0 of them as many as it has slots.
func deal(file string, ranks int) (string, error) {
	entries, err := Read(strings.NewReader(file))
	if err != nil {
		return "", err
	}
	if ranks == 0 {
		ranks = Slots(entries)
	}
	hosts, err := Deal(entries, ranks)
	var text []string
	for _, h := range hosts {
		text = append(text, fmt.Sprint(h.Name, h.Ranks))
	}
	return strings.Join(text, " "), err
}

func TestOneMeaningInManySpellings(t *testing.T) {
	for _, file := range []string{
		"n1:2,n2",
		"n1 slots=2\nn2 slots=1 max_slots=4\n",
		"n1 max-slots=2\nn2\nn3 slots=0",
		"# the cluster\n\n  n1\tSlots = 2 # big\nn2:1 ifhn=10.0.0.2 binding=user:0",
		"n1\nN1\nn2\n",
		"n1*2,n2*1",
		"n1 : 2 n2",
		"n1 2\nn2 1",
		"\"n1\";2\r\"n2\";1\r",
		"\ufeffn1\u00a0slots=2\r\nn2\r\n\x1a",
		"\xff\xfen\x001\x00:\x002\x00\r\x00\n\x00n\x002\x00",
		"\xfe\xff\x00n\x001\x00:\x002\x00\n\x00n\x002",
		"n1,n[1-4]\n^n[3-4]",
	} {
		got, err := deal(file, 0)
		require.NoError(t, err, file)
		assert.Equal(t, "n1[0 1] n2[2]", got, file)
	}
}

func TestDealing(t *testing.T) {
	for _, c := range []struct {
		file  string
		ranks int
		want  string
	}{
		{"a,b:4", 0, "a[0] b[1 2 3 4]"},
		{"a:2,b:2,c:2", 3, "a[0 1] b[2]"},
		{"a:2,b", 7, "a[0 1 3 4 6] b[2 5]"},
		{"a\nb\na", 0, "a[0 2] b[1]"},
		{"a slots=1 max_slots=2\nb", 6, "a[0 2] b[1 3 4 5]"},
		{"n[09-10] slots=2", 0, "n09[0 1] n10[2 3]"},
		{"n[1,3]:2", 0, "n1[0 1] n3[2 3]"},
		{"me@a\nb user=you\nc port=2222 user=x", 0, "me@a[0] you@b[1] ssh://x@c:2222[2]"},
		{"10.0.0.1:2 10.0.0.2", 0, "10.0.0.1[0 1] 10.0.0.2[2]"},
		{"::1 slots=2\n[fd00::2]:2\nme@fe80::1%eth0\n[fd00::3]", 0, "::1[0 1] fd00::2[2 3] me@fe80::1%eth0[4] fd00::3[5]"},
	} {
		got, err := deal(c.file, c.ranks)
		require.NoError(t, err, c.file)
		assert.Equal(t, c.want, got, c.file)
	}
	_, err := deal("a max_slots=2\nb max_slots=1", 4)
	assert.EqualError(t, err, "the hosts' max_slots allow 3 ranks, not 4")
}

func TestMistakesAreNamed(t *testing.T) {
	for file, want := range map[string]string{
		"# nothing\n":                   "no host",
		"a\n-oProxyCommand\n":           "line 2: \"-oProxyCommand\": a host's name cannot begin with a dash",
		"-oProxyCommand=x":              "dash",
		"slots=2":                       "name must come first",
		"me@-x":                         "no host's name",
		"a user=-l":                     "dash",
		"a$(b)":                         "no host's name",
		"a:0":                           `from 1 to 65535 in place of "0"`,
		"a:":                            "whole number",
		":2":                            "name is missing",
		"a slots=four":                  `"four"`,
		"a -1":                          `"-1"`,
		"a slot=4":                      "unknown setting",
		"a slots 4":                     "slots=N",
		"a:2 slots=4":                   "already",
		"a,b slots=2":                   "several hosts",
		"a slots=3 max_slots=2":         "above its max_slots",
		"10.0.0.1 a":                    "/etc/hosts",
		"n[4-1]":                        "bad range",
		"a[1-60000]\nb[1-60000]":        "more than 65536",
		strings.Repeat("\n", maxFile+1): "4 MiB",
	} {
		_, err := deal(file, 0)
		assert.ErrorContains(t, err, want, "%.40q", file)
	}
}

func FuzzRead(f *testing.F) {
	f.Add("a:2,n[1-2]*3 # c\nme@b slots=2 max_slots=3 port=22\n[::1]:2\n^a")
	f.Fuzz(func(t *testing.T, file string) {
		entries, err := Read(strings.NewReader(file))
		if err != nil {
			return
		}
		ranks := min(Slots(entries), 100)
		hosts, err := Deal(entries, ranks)
		require.NoError(t, err)
		for _, h := range hosts {
			require.Regexp(t, `^[\w:][\w.@+:%/\[\]-]*$`, h.Name)
			require.NotEmpty(t, h.Ranks)
			ranks -= len(h.Ranks)
		}
		require.Zero(t, ranks)
	})
}
