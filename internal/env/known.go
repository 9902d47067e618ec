package env

import (
	"os"
	"slices"
	"strings"
)

// An Entry describes a variable.
type Entry struct {
	Name    Variable
	Default string // in words, if it is not a value
	Secret  bool   // its value is never shown
}

// Known lists every variable, for weft info. Any other that starts with WEFT_ draws a warning.
var Known = []Entry{
	{Name: Provider, Default: "the best"},
	{Name: Transports, Default: "all"},
	{Name: Interface, Default: "all that other hosts may reach"},
	{Name: PortRange, Default: "any free port"},
	{Name: Advertise, Default: "none"},
	{Name: SharedDir, Default: "none"},
	{Name: Encrypt, Default: "off"},
	{Name: Log, Default: "off"},
	{Name: PeerTimeout, Default: "30s"},
	{Name: ConnectTimeout, Default: "10s"},
	{Name: Linger, Default: "5s, or no limit in comm"},
	{Name: EagerLimit, Default: "16K, or more where that pays"},
	{Name: Wait, Default: "50us, or 1ms in comm"},
	{Name: UnexpectedBytes, Default: "64M"},
	{Name: CacheEntries, Default: "the cache's own"},
	{Name: CacheBytes, Default: "the cache's own"},

	{Name: VerbsMaxTransfer, Default: "1M"},
	{Name: VerbsCopyLimit, Default: "measured"},
	{Name: VerbsReceiveBuffers, Default: "192"},
	{Name: VerbsPreconnect, Default: "off"},
	{Name: VerbsTrafficClass, Default: "the kernel's"},
	{Name: VerbsServiceLevel, Default: "the kernel's"},
	{Name: VerbsStrictOrdering, Default: "off"},
	{Name: VerbsVectorPolicy, Default: "least-loaded"},
	{Name: VerbsVector, Default: "0"},
	{Name: VerbsCPU, Default: "0"},
	{Name: VerbsOwnCQ, Default: "off"},
	{Name: VerbsMonitor, Default: "auto"},
	{Name: VerbsMaxMappings, Default: "4096"},

	{Name: OFIProvider, Default: "the first of efa, cxi, opx and verbs"},
	{Name: OFIDevice, Default: "by the interface, or in turn"},
	{Name: OFICopyLimit, Default: "256K"},
	{Name: OFIMimic, Default: "none"},

	{Name: ReportAfter},
	{Name: Profile},
	{Name: ReduceOrder, Default: "ranks"},
	{Name: Multicast, Default: "off"},
	{Name: Goroutines},

	{Name: Rendezvous},
	{Name: Rank},
	{Name: Size},
	{Name: JobKey, Secret: true},
	{Name: JoinTimeout, Default: "5m, with no launcher"},
}

const prefix = "WEFT_"

// A Typo is a variable that is set, and looks like one of weft's, but is not.
type Typo struct {
	Name    string
	Nearest Variable // or empty, if none is near
}

// Typos lists them, by name.
func Typos() (typos []Typo) {
	for _, pair := range slices.Sorted(slices.Values(os.Environ())) {
		name, _, _ := strings.Cut(pair, "=")
		rest, ours := strings.CutPrefix(strings.ToUpper(name), prefix)
		if ours && !slices.ContainsFunc(Known, func(e Entry) bool { return string(e.Name) == name }) {
			typos = append(typos, Typo{name, nearest(rest)})
		}
	}
	return typos
}

// nearest returns the variable that has the most in common with a name, after the
// prefix. It takes two thirds of the shorter of the two, so that an abbreviation will do.
func nearest(typed string) (best Variable) {
	bestScore := 0.0
	for _, e := range Known {
		known := strings.TrimPrefix(string(e.Name), prefix)
		common := commonLetters(typed, known)
		score := float64(common) / float64(len(typed)+len(known))
		if len(typed) >= 3 && strings.HasPrefix(known, typed[:3]) { // people get the start right
			score *= 1.5
		}
		if 3*common >= 2*min(len(typed), len(known)) && score > max(bestScore, 0.25) {
			best, bestScore = e.Name, score
		}
	}
	return best
}

// commonLetters is the length of the longest common subsequence.
func commonLetters(a, b string) int {
	row := make([]int, len(b)+1)
	for i := range len(a) {
		diagonal := 0
		for j := range len(b) {
			if a[i] == b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], max(diagonal, row[j], row[j+1])
		}
	}
	return row[len(b)]
}
