package comm

import (
	"bytes"
	"fmt"
	"reflect"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
)

// This file finds out from the stacks where the program is. So a call pays nothing for being found.

const panicFunction = "runtime.gopanic"

// panicPlace says where the caller's goroutine began to panic, if it has.
func panicPlace() (place string, panicking bool) {
	callers := make([]uintptr, 64)
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers)])
	for f, more := frames.Next(); more; f, more = frames.Next() {
		if panicking && !strings.HasPrefix(f.Function, "runtime.") && !strings.HasPrefix(f.Function, "internal/") {
			return fmt.Sprintf("%s:%d", f.File, f.Line), true
		}
		panicking = panicking || f.Function == panicFunction
	}
	return "an unknown place", panicking
}

// somePanic reports whether any goroutine is in a panic. The profile's text will not do: it leaves
// out the runtime's innermost frames, which between two deferred calls include the panic's.
func somePanic() bool {
	var records []runtime.StackRecord
	n, complete := runtime.GoroutineProfile(nil)
	for ; !complete; n, complete = runtime.GoroutineProfile(records) {
		records = make([]runtime.StackRecord, 2*n)
	}
	return slices.ContainsFunc(records[:n], func(r runtime.StackRecord) bool {
		return slices.ContainsFunc(r.Stack(), func(pc uintptr) bool { return runtime.FuncForPC(pc-1).Name() == panicFunction })
	})
}

// A stack is that of one or more goroutines, from the innermost frame.
type stack struct {
	labels string
	frames []frame
}

type frame struct{ function, place string }

// stacks reads the goroutine profile, which unlike the runtime's own lists has the labels.
func stacks() (all []stack) {
	var text bytes.Buffer
	_ = pprof.Lookup("goroutine").WriteTo(&text, 1) // a Buffer does not fail
	for block := range strings.SplitSeq(text.String(), "\n\n") {
		var s stack
		for line := range strings.Lines(block) {
			fields := strings.FieldsFunc(line, func(r rune) bool { return r == '\t' || r == '\n' })
			if strings.HasPrefix(line, "# labels:") {
				s.labels = line
			} else if len(fields) == 4 { // a mark, the address, the function+offset, and the place
				function, _, _ := strings.Cut(fields[2], "+0x")
				s.frames = append(s.frames, frame{function, fields[3]})
			}
		}
		all = append(all, s)
	}
	return all
}

var (
	ownPrefix = reflect.TypeFor[Comm]().PkgPath() + "."
	public    = regexp.MustCompile(`^([A-Z]\w*\.)?[A-Z]\w*$`)
	unadorned = strings.NewReplacer("(*", "", ")", "", "[...]", "")
)

// own returns the name of one of this package's functions, or "".
func (f frame) own() string {
	name, ok := strings.CutPrefix(f.function, ownPrefix)
	if !ok || strings.Contains(f.place, "_test.go:") {
		return ""
	}
	return unadorned.Replace(name)
}

// whereabouts returns the calls of this package that the rank's goroutines are in, and where its
// program is if that is in none.
func (j *job) whereabouts() (calls []string, place string) {
	for _, s := range stacks() {
		if l := j.runner.local; l != nil && (!s.hasLabel(rankLabel, uint64(j.rank)) || !s.hasLabel(jobLabel, l.number)) {
			continue
		}
		if call := s.call(); call != "" {
			calls = append(calls, call)
		} else if place == "" {
			place = s.programPlace()
		}
	}
	slices.Sort(calls)
	return slices.Compact(calls), place
}

func (s stack) hasLabel(name string, value uint64) bool {
	return strings.Contains(s.labels, fmt.Sprintf(`%q:"%d"`, name, value))
}

// call describes the call of this package that the stack's program is in, if any.
func (s stack) call() string {
	for i, f := range s.frames[:max(len(s.frames)-1, 0)] {
		name, caller := f.own(), s.frames[i+1]
		if name == "job.leave" && strings.HasPrefix(caller.own(), "job.call") {
			return "comm.Close at the end of Run"
		} else if name == "job.call" {
			break
		} else if public.MatchString(name) && caller.own() == "" && !strings.Contains(name, "Run") {
			return fmt.Sprintf("comm.%s at %s", name, caller.place)
		}
	}
	return ""
}

// programPlace returns the innermost place in the program's own package, if this is its goroutine.
func (s stack) programPlace() string {
	top := slices.IndexFunc(s.frames, func(f frame) bool { return f.own() == "job.call" }) - 1
	if top < 0 {
		top = slices.IndexFunc(s.frames, func(f frame) bool { return f.function == "main.main" })
	}
	if top < 0 {
		return ""
	}
	name := s.frames[top].function
	dir := strings.LastIndexByte(name, '/') + 1
	pkg := name[:dir+strings.IndexByte(name[dir:], '.')+1]
	return s.frames[slices.IndexFunc(s.frames, func(f frame) bool { return strings.HasPrefix(f.function, pkg) })].place
}
