package handshake

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/internal/seeded"
)

func TestResolve(t *testing.T) {
	lower, peer, higher, restarted := Instance{1}, Instance{2}, Instance{3}, Instance{4}
	applicant := &Applicant{Instance: peer, Terms: Terms{Serial: 5}}
	for _, c := range []struct {
		name    string
		s       Situation
		action  Action
		verdict Verdict
	}{
		{"first contact", Situation{}, Admit, VerdictWelcome},
		{"closing", Situation{Closing: true, Full: true}, Refuse, VerdictClosing},
		{"full", Situation{Full: true}, Refuse, VerdictBusy},
		{"closing, with sends for it", Situation{Closing: true, Link: Dialing}, Admit, VerdictWelcome},
		{"own dial is behind", Situation{Self: lower, Link: Dialing}, Admit, VerdictWelcome},
		{"own dial wins", Situation{Self: lower, Link: AwaitingVerdict, LinkPeer: peer}, Refuse, VerdictCrossed},
		{"own dial loses", Situation{Self: higher, Link: AwaitingVerdict, LinkPeer: peer}, WaitForVerdict, 0},
		{"own dial is to another life", Situation{Self: lower, Link: AwaitingVerdict, LinkPeer: restarted}, Admit, VerdictWelcome},
		{"own dial has failed", Situation{Link: DialFailed}, WaitForLinkEnd, 0},
		{"older than the link", Situation{Link: Established, LinkPeer: peer, LinkSerial: 6}, Refuse, VerdictCrossed},
		{"newer than the link", Situation{Link: Established, LinkPeer: peer, LinkSerial: 4}, WaitForLinkEnd, 0},
		{"link is to another life", Situation{Link: Established, LinkPeer: restarted, LinkSerial: 6}, WaitForLinkEnd, 0},
	} {
		action, verdict := Resolve(c.s, applicant)
		require.Equal(t, c.action, action, c.name)
		require.Equal(t, c.verdict, verdict, c.name)
	}
}

func TestCrossingHasOneWinner(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		ids := rapid.SliceOfNDistinct(rapid.Make[Instance](), 2, 2, rapid.ID).Draw(t, "instances")
		decide := func(self, peer Instance) Action {
			action, _ := Resolve(Situation{Self: self, Link: AwaitingVerdict, LinkPeer: peer}, &Applicant{Instance: peer})
			return action
		}
		require.ElementsMatch(t, []Action{Refuse, WaitForVerdict}, []Action{decide(ids[0], ids[1]), decide(ids[1], ids[0])})
	})
}
