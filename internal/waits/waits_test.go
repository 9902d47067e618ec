package waits

import (
	"encoding/json"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func waiting(rank int, w Wait) Report {
	return Report{Rank: rank, Calls: []string{"comm.Recv at main.go:7"}, Waits: []Wait{w}}
}

func on(rank, other int) Report { return waiting(rank, Wait{What: "a message", Ranks: []int{other}}) }

func inBarrier(rank int) Report {
	return waiting(rank, Wait{What: "a barrier", Ranks: []int{0, 1, 2, 3}, Guess: true, Collective: "b"})
}

func add(t *testing.T, c *Collector, reports ...Report) *Collector {
	for _, r := range reports {
		value, err := json.Marshal(r)
		require.NoError(t, err)
		require.True(t, c.Add(Key(r.Rank, 1), value))
	}
	return c
}

func TestSummary(t *testing.T) {
	computing := Report{Rank: 2, Place: "main.go:77\x1b"}
	moving := on(2, 1)
	moving.Moving = true
	for want, reports := range map[string][]Report{
		"ranks 0, 1, 3 wait for rank 2, which is in no call of comm, but at main.go:77 ":  {on(0, 1), on(1, 2), computing, on(3, 0)},
		"rank 0 waits for rank 3, which gave no report":                                   {on(0, 3), computing},
		"ranks 0, 1, 3 wait for rank 2, which is in no call":                              {inBarrier(0), inBarrier(1), computing, inBarrier(3)},
		"deadlock: ranks 1, 2 wait for each other\nrank 1 waits for rank 2, in comm.Recv": {on(0, 1), on(1, 2), on(2, 1)},
		"deadlock: ranks 0, 2 wait for each other":                                        {inBarrier(0), inBarrier(1), on(2, 0), inBarrier(3)},
		"ranks 1, 2 wait for each other at this moment":                                   {on(1, 2), moving},
		"deadlock: rank 1 waits for itself":                                               {on(1, 1)},
		"rank 1 waits in comm, and no report says for whom":                               {on(1, 99)},
		"no rank that reported is waiting":                                                {computing},
	} {
		got := add(t, New(4), reports...).Summary()
		require.True(t, strings.HasPrefix(got, want), "got %q; want %q", got, want)
	}
}

func TestOldReportsAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := add(t, New(2), on(0, 1))
		time.Sleep(time.Minute)
		require.Contains(t, add(t, c, on(1, 0)).Summary(), "rank 1 waits for rank 0, which gave no report")
	})
}

func TestRanks(t *testing.T) {
	require.Equal(t, "ranks 0-3, 5, 6, 9", Ranks([]int{0, 1, 2, 3, 5, 6, 9}))
	var even []int
	for i := range 20 {
		even = append(even, 2*i)
	}
	require.True(t, strings.HasSuffix(Ranks(even), "28, 30, and 4 more"))
}

func FuzzSummary(f *testing.F) {
	f.Add(`{"Rank":0,"Calls":["a"],"Waits":[{"Ranks":[1,-1]}]}`, `{"Rank":1,"Calls":["b"],"Waits":[{"Ranks":[0],"Guess":true}]}`)
	f.Fuzz(func(t *testing.T, a, b string) {
		c := New(3)
		c.Add(Key(0, 0), []byte(a))
		c.Add(Key(1, 0), []byte(b))
		require.NotEmpty(t, c.Summary())
	})
}
