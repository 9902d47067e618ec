package launch

import (
	"crypto/sha256"
	"io"
	"os"
	"time"

	"github.com/weft-fabric/weft/internal/launch/internal/local"
)

// The launcher and an agent talk over the standard input and output of ssh. After
// the agent's greeting that is a mux.Conn. On its control stream, in gob, the launcher
// sends one setup and then local.Orders, and the agent sends news.

const (
	// agentVerb is the only argument of an agent process.
	agentVerb = "internal-job-agent"
	// agentGreeting and agentVersion make an agent's first line. Two builds meet
	// only if a shared path is not shared after all.
	agentGreeting = "weft-agent "
	agentVersion  = "1"
	// folderPrefix begins the name of the temporary folder that holds the copies.
	folderPrefix = "weft-job."
)

const (
	controlStream = iota
	programStream
	inputStream
	firstRankStream

	streamCount = firstRankStream + 3*MaxRanks
)

func rankStreams(rank int) (stdout, stderr, pmi int) {
	first := firstRankStream + 3*rank
	return first, first + 1, first + 2
}

// A setup is all that an agent needs to know.
type setup struct {
	// Plan.Path is the program on the launcher's host, or "" if that has none.
	// Plan.Env is what to add to the agent's own environment.
	Plan     local.Plan
	Dir      string
	Umask    int
	Patience time.Duration
	// Copied says that the agent runs from a folder of its own, and may ask for the program.
	Copied bool
	Digest []byte // of the program; nil if it cannot be read
	System bool   // the program came with the operating system, so the host's own will do
}

type news struct {
	Kind  newsKind
	Event local.Event
}

type newsKind int

const (
	happened    newsKind = iota // Event did
	wantProgram                 // on programStream
	attached                    // the streams of Event.Rank are in use
	swept                       // nothing is left on the host, but for output to deliver
	notSwept                    // processes have survived
)

// digest returns nil for a file that cannot be read.
func digest(path string) []byte {
	sum := sha256.New()
	if sendFile(sum, path) != nil {
		return nil
	}
	return sum.Sum(nil)
}

func sendFile(to io.Writer, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	_, err = io.Copy(to, f)
	return err
}
