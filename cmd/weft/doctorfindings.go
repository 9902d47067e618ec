package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/internal/units"
)

const (
	ampleLockLimit   = 1 << 30
	spareDescriptors = 32
	slowFactor       = 4
)

type severity string

const (
	problem severity = "problem" // a job would fail
	warning severity = "warning" // it would be slower than it could be, or fail at scale
	notice  severity = "note"
)

// A finding is one thing that is wrong, on one or more ranks. Its text is that of the first.
type finding struct {
	Type     string   `json:"type"`
	Severity severity `json:"severity"`
	Kind     string   `json:"kind"`
	Ranks    []int    `json:"ranks"`
	Hosts    []string `json:"hosts"`
	Text     string   `json:"text"`
	Remedy   string   `json:"remedy"`
}

type diagnosis struct {
	reports    []rankReport
	places     []rankPlace // nil if the ranks could not join
	withServer bool

	pairs    []pairResult
	findings []finding
}

func diagnose(reports []rankReport, places []rankPlace, withServer bool) *diagnosis {
	d := &diagnosis{reports: reports, places: places, withServer: withServer}
	exists := func(rank int) bool { return rank >= 0 && rank < len(places) }
	for rank := range reports {
		r := &reports[rank]
		r.Knocks = slices.DeleteFunc(r.Knocks, func(k knock) bool { return !exists(k.To) })
		d.pairs = append(d.pairs, slices.DeleteFunc(r.Pairs, func(p pairResult) bool { return p.From != rank || !exists(p.To) })...)
	}
	slices.SortFunc(d.pairs, func(a, b pairResult) int { return cmp.Or(a.From-b.From, a.To-b.To) })
	for _, p := range d.pairs {
		d.judgeConnection(p)
		d.judgePath(p)
	}
	d.judgeSpeed()
	d.judgeHosts()
	d.judgeEncryption()
	return d
}

// note adds a finding, or adds its ranks to one that has the same remedy.
func (d *diagnosis) note(f finding) {
	i := slices.IndexFunc(d.findings, func(g finding) bool { return g.Kind == f.Kind && g.Severity == f.Severity && g.Remedy == f.Remedy })
	if i < 0 {
		d.findings = append(d.findings, f)
	} else {
		d.findings[i].Ranks = append(d.findings[i].Ranks, f.Ranks...)
	}
}

func (d *diagnosis) add(s severity, kind string, rank int, text, remedy string) {
	d.note(finding{Severity: s, Kind: kind, Ranks: []int{rank}, Text: text, Remedy: remedy})
}

func (d *diagnosis) who(rank int) string {
	role := fmt.Sprint("rank ", rank)
	if d.withServer {
		role = []string{"the client", "the server"}[rank]
	}
	return role + " on " + d.reports[rank].Host.Name
}

const (
	openPorts  = "let TCP through the firewalls, to a few ports if need be: set WEFT_PORT_RANGE=7000-7099, and open those"
	chooseWay  = "choose a network that the hosts share with WEFT_INTERFACE, or name a translated address in WEFT_ADVERTISE"
	seeVerbose = "run it again with WEFT_LOG=debug, and see weft info on both hosts"
)

// explain gives the kind of a finding, what was seen, and the remedy.
func (o knockOutcome) explain() (kind, seen, remedy string) {
	switch o {
	case knockSilent:
		return "filtered-port", "nothing answers, so a firewall filters the port, or packets are lost on the way", openPorts
	case knockRefused:
		return "filtered-port", "it is refused, so a firewall filters the port, or the address leads to another host", openPorts
	case knockForbidden:
		return "filtered-port", "this host's own firewall or policy filters the port", openPorts
	case knockHostUnreachable:
		return "no-route", "the host is unreachable, so it is on another network, or a firewall filters the port", chooseWay + "; or " + openPorts
	case knockNoRoute:
		return "no-route", "there is no route to that network", chooseWay
	}
	return "no-address", "it offers no address beyond loopback", "bring a network interface up, and see that WEFT_INTERFACE allows it"
}

func serverUnreachable(address string, err error) finding {
	f := finding{Severity: problem, Kind: "no-server", Text: err.Error(), Remedy: "check the host's name and the port"}
	switch outcome := knockOutcomeOf(err); {
	case errors.As(err, new(*net.DNSError)):
		f.Kind = "unknown-host"
	case outcome == knockRefused:
		f.Text = address + " refuses connections: nothing listens there, or a firewall filters the port"
		f.Remedy = "start weft doctor --listen there, and let that TCP port through the firewalls"
	case outcome != 0:
		var seen string
		f.Kind, seen, _ = outcome.explain()
		f.Text, f.Remedy = "cannot connect to "+address+": "+seen, "check the address and the routes, and let that TCP port through the firewalls"
	}
	return f
}

func (d *diagnosis) judgeConnection(p pairResult) {
	explained := false
	for _, way := range []rankPair{{p.From, p.To}, {p.To, p.From}} {
		knocks := d.reports[way.from].Knocks
		i := slices.IndexFunc(knocks, func(k knock) bool { return k.To == way.to })
		if i < 0 {
			continue
		}
		kind, seen, remedy := knocks[i].Outcome.explain()
		text := fmt.Sprintf("%s cannot connect to %s: %s", d.who(way.from), strings.TrimSuffix(d.who(way.to)+" at "+knocks[i].Addresses, " at "), seen)
		s := problem
		switch forward := way.from == p.From; {
		case forward && p.Step == stepConnect:
			explained = true
		case !forward && d.withServer:
			s, text = warning, text+". A client and its server do not mind, but the ranks of a job dial each other"
		case p.Path != "" && (p.Path != "sockets" || forward): // the link has found a way that a plain dial has not
			s = warning
		}
		d.add(s, kind, way.to, text, remedy)
	}
	if p.Failure == "" || explained {
		return
	}
	between := d.who(p.From) + " and " + d.who(p.To)
	switch {
	case p.NotAdmitted:
		d.add(problem, "not-admitted", p.To, between+" refuse each other: "+p.Failure, "give all ranks one build, and see that the address leads to that rank")
	case p.Step == stepConnect:
		d.add(problem, "no-link", p.To, between+" cannot connect: "+p.Failure, "give all ranks a transport in common (WEFT_PROVIDER, WEFT_TRANSPORTS); "+seeVerbose)
	case p.Failure == errAltered.Error():
		d.add(problem, "altered", p.To, "between "+between+", "+p.Failure, "suspect memory, an adapter's offloads or a device on the way")
	case p.Step == stepLarge:
		d.add(problem, "large-messages", p.To, "between "+between+", small messages pass and large ones do not: "+p.Failure,
			"give both hosts and all switches between them one MTU (ip link), and let ICMP through; on a very slow path, raise --timeout")
	default:
		d.add(problem, "stalled", p.To, "the link between "+between+" worked, and then failed under load: "+p.Failure, "look for lost packets (ip -s link); on a very slow path, raise --timeout")
	}
}

func (d *diagnosis) judgePath(p pairResult) {
	from, to := d.reports[p.From], d.reports[p.To]
	between := d.who(p.From) + " and " + d.who(p.To)
	switch oneKernel := from.Host.Boot != "" && from.Host.Boot == to.Host.Boot; {
	case p.Path == "shm" && strings.HasPrefix(p.Detail, "process 0,"):
		d.add(warning, "ptrace", p.From, between+" cannot see each other's processes, so large messages take two copies", "give their containers one PID namespace")
	case p.Path == "" || p.Path == "shm":
	case oneKernel && !from.Host.Excluded && !to.Host.Excluded:
		d.add(warning, "no-shared-memory", p.To, between+" share a machine, but use "+p.Path+": "+p.Reason, "give containers of one host a common folder, and name it in WEFT_SHARED_DIR")
	case from.Fallbacks > 0 && p.Path == "sockets":
		d.add(warning, "fallback", p.From, between+" fell back to "+p.Path+": "+p.Reason, "mend that cause, or leave the transport out with WEFT_TRANSPORTS")
	}
}

// judgeSpeed finds the pairs that are far behind the others on their path.
func (d *diagnosis) judgeSpeed() {
	for _, group := range d.byPath() {
		_, usual := medians(group)
		for _, p := range group {
			if len(group) >= 3 && p.Path != "shm" && p.Bandwidth*slowFactor < usual {
				text := fmt.Sprintf("%s gets %.0f MB/s to %s, where other pairs on %s get %.0f", d.who(p.From), p.Bandwidth, d.who(p.To), p.Path, usual)
				d.note(finding{Severity: warning, Kind: "slow-pair", Ranks: []int{p.From, p.To}, Text: text,
					Remedy: "check the interfaces in use, their speed and their errors (ethtool, ip -s link), and other load on those hosts"})
			}
		}
	}
}

func (d *diagnosis) judgeHosts() {
	type crowd struct{ ranks, cpus int }
	crowds := map[string]crowd{}
	for _, r := range d.reports {
		c := crowds[r.Host.Boot]
		crowds[r.Host.Boot] = crowd{c.ranks + 1, max(c.cpus, r.Host.CPUs)}
	}
	ranks, first := len(d.reports), d.reports[0].Host
	for rank, r := range d.reports {
		h, who := r.Host, d.who(rank)
		if r.CannotJoin != "" {
			d.add(problem, "no-endpoint", rank, who+" cannot open an endpoint: "+r.CannotJoin, "see weft info there, and check the WEFT_ variables")
		}
		if r.PullsDenied > 0 {
			cause, remedy := d.whyNoPtrace(h)
			d.add(warning, "ptrace", rank, "a ptrace restriction keeps "+who+" from reading its neighbours' memory, so large messages take two copies: "+cause, remedy)
		}
		d.judgeLockLimit(rank)
		if len(h.Devices) > 0 && h.NoVerbs != "" && !h.Excluded {
			d.add(warning, "rdma-unused", rank, fmt.Sprintf("%s has the RDMA device %s, and cannot use it: %s", who, strings.Join(h.Devices, ", "), h.NoVerbs), "see weft info --provider verbs there")
		}
		if need := uint64(ranks + spareDescriptors); h.Descriptors < need {
			d.add(warning, "descriptors", rank, fmt.Sprintf("%s may open %d files, and needs about %d to talk to all ranks", who, h.Descriptors, need), "raise ulimit -n")
		}
		if h.Backlog > 0 && h.Backlog < ranks-1 {
			d.add(warning, "backlog", rank, fmt.Sprintf("%s queues %d connections, and %d ranks may dial it at once", who, h.Backlog, ranks-1), "raise the sysctl net.core.somaxconn")
		}
		if c := crowds[h.Boot]; c.ranks > c.cpus && c.cpus > 1 { // with one CPU each, they may well be bound to different ones
			d.add(notice, "crowded", rank, fmt.Sprintf("%s has %d ranks, and each may use at most %d processors", h.Name, c.ranks, c.cpus), "unless they are bound to different ones, run fewer there for the lowest latency")
		}
		if h.Build != first.Build {
			d.add(notice, "builds-differ", rank, fmt.Sprintf("%s runs %s, and %s runs %s", who, h.Build, d.who(0), first.Build), "install one build everywhere")
		}
	}
}

func (d *diagnosis) whyNoPtrace(h hostFacts) (cause, remedy string) {
	switch {
	case h.PtraceScope > 0:
		return fmt.Sprint("kernel.yama.ptrace_scope is ", h.PtraceScope), "set the sysctl kernel.yama.ptrace_scope=0, or give the program CAP_SYS_PTRACE"
	case slices.ContainsFunc(d.reports, func(r rankReport) bool { return r.Host.Boot == h.Boot && r.Host.UID != h.UID }):
		return "they run as different users", "run all ranks as one user"
	case h.Seccomp:
		return "a seccomp filter is in force", "allow process_vm_readv; for a container, add the capability SYS_PTRACE"
	}
	return "process_vm_readv is denied", "look for a security module's denial in the kernel's log, or a program with setuid or file capabilities"
}

func (d *diagnosis) judgeLockLimit(rank int) {
	h := d.reports[rank].Host
	if h.LockLimit >= ampleLockLimit {
		return
	}
	s, effect := warning, "RDMA devices need locked memory, and without it verbs copies or fails"
	if h.LockExempt {
		s, effect = notice, "this process is exempt, but one without CAP_IPC_LOCK would lack memory for RDMA devices"
	} else if len(h.Devices) == 0 {
		s, effect = notice, "that matters only with RDMA devices, and it has none"
	}
	d.add(s, "locked-memory", rank, fmt.Sprintf("%s has a locked-memory limit (RLIMIT_MEMLOCK) of %s: %s", d.who(rank), units.FormatSize(int(h.LockLimit)), effect),
		"set ulimit -l unlimited for the ranks: memlock in limits.conf, LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 for a container")
}

func (d *diagnosis) judgeEncryption() {
	for _, p := range d.pairs {
		if p.Path != "" && p.Path != "shm" && !p.Encrypted && d.places[p.From].Host != d.places[p.To].Host {
			d.note(finding{Severity: notice, Kind: "not-encrypted", Ranks: []int{p.From, p.To}, Text: "traffic between hosts is not encrypted",
				Remedy: "unless you trust the network, set WEFT_ENCRYPT=on; RDMA devices are then not used"})
		}
	}
}
