package pmiserver

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

func talk(s *Server, requests string) (string, error) {
	var replies strings.Builder
	err := s.Serve(0, struct {
		io.Reader
		io.Writer
	}{strings.NewReader(requests), &replies})
	return replies.String(), err
}

func TestAnswers(t *testing.T) {
	var requests, want string
	for _, turn := range [][2]string{
		{"init pmi_version=2 pmi_subversion=0", "response_to_init pmi_version=1 pmi_subversion=1 rc=-1"},
		{"init pmi_version=1 pmi_subversion=1", "response_to_init pmi_version=1 pmi_subversion=1 rc=0"},
		{"get_maxes", "maxes kvsname_max=256 keylen_max=64 vallen_max=1024"},
		{"get_appnum", "appnum appnum=0"},
		{"get_universe_size", "universe_size size=1"},
		{"get_my_kvsname", "my_kvsname kvsname=job"},
		{"put kvsname=job key=k value=v", "put_result rc=0 msg=success"},
		{"put kvsname=job key=k value=w", "put_result rc=-1 msg=duplicate_key"},
		{"put kvsname=other key=l value=w", "put_result rc=-1 msg=unknown_kvsname"},
		{"put kvsname=job key=l value=" + strings.Repeat("x", 1024), "put_result rc=-1 msg=bad_key_or_value_length"},
		{"barrier_in", "barrier_out"},
		{"get kvsname=job key=k", "get_result rc=0 msg=success value=v"},
		{"get kvsname=job key=l", "get_result rc=-1 msg=key_not_found value=unknown"},
		{"finalize", "finalize_ack"},
	} {
		requests += "cmd=" + turn[0] + "\n"
		want += "cmd=" + turn[1] + "\n"
	}
	got, err := talk(New("job", 1), requests)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestEndings(t *testing.T) {
	_, err := talk(New("job", 1), "")
	require.NoError(t, err)
	_, err = talk(New("job", 1), "cmd=get_maxes\n")
	require.ErrorIs(t, err, ErrUnfinished)
	_, err = talk(New("job", 1), "cmd=abort exitcode=7\n")
	require.Equal(t, &AbortError{7}, err)
	_, err = talk(New("job", 1), "cmd=spawn\n")
	require.ErrorContains(t, err, `unknown request "spawn"`)
	_, err = talk(New("job", 1), strings.Repeat("x", 1<<20))
	require.ErrorIs(t, err, pmiwire.ErrTooLong)
}

func TestBarrierDoesNotWaitForARankThatLeft(t *testing.T) {
	s := New("job", 2)
	go s.Leave(1)
	replies, err := talk(s, "cmd=barrier_in\n")
	require.Equal(t, &StrandedError{Missing: 1}, err)
	require.Empty(t, replies)
}

func TestStoreIsBounded(t *testing.T) {
	var requests strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&requests, "cmd=put kvsname=job key=%d value=%01000d\n", i, 0)
	}
	s := New("job", 1)
	replies, _ := talk(s, requests.String())
	require.Contains(t, replies, "rc=-1 msg=this_rank_has_put_4_MiB")
	require.Less(t, len(s.values)*1000, maxStored)
}

// FuzzServe checks that each reply is one well-formed line, and has a request.
func FuzzServe(f *testing.F) {
	f.Add("cmd=init pmi_version=1\ncmd=put kvsname=job key=a.0 value=z00\ncmd=barrier_in\ncmd=get kvsname=job key=a\ncmd=abort\n")
	f.Fuzz(func(t *testing.T, requests string) {
		s := New("job", 1)
		s.Watch(func(int, string, []byte) bool { return true })
		replies, _ := talk(s, requests)
		require.LessOrEqual(t, strings.Count(replies, "\n"), strings.Count(requests, "\n"))
		for line := range strings.Lines(replies) {
			require.NotEmpty(t, pmiwire.Parse(line)["cmd"])
		}
	})
}

func TestWatcherSeesWholeValuesAndMayDiscardThem(t *testing.T) {
	s, seen := New("job", 1), map[string]string{}
	s.Watch(func(_ int, key string, value []byte) bool {
		seen[key] = string(value)
		return key != "kept"
	})
	var requests strings.Builder
	for i := range 5000 { // more than a rank may store
		fmt.Fprintf(&requests, "cmd=put kvsname=job key=%d.0 value=m%01000d\ncmd=put kvsname=job key=%[1]d.1 value=z21\n", i, 0)
	}
	for _, put := range []string{"kept.0 value=z6869", "gap.1 value=z00", "nohex.0 value=zz", "plain value=z"} {
		requests.WriteString("cmd=put kvsname=job key=" + put + "\n")
	}
	replies, _ := talk(s, requests.String())
	require.NotContains(t, replies, "rc=-1")
	require.Len(t, seen, 5001)
	require.Equal(t, strings.Repeat("\x00", 500)+"!", seen["4999"])
	require.Equal(t, "hi", seen["kept"])
	require.Len(t, s.values, 4)
}
