// Package hostlist reads lists of hosts as Slurm writes them, such as
// "login,node[01-04,07],rack[1-2]gpu[0-3]".
package hostlist

import (
	"errors"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"unicode"
)

const (
	// MaxHosts is the length of the longest list that [Expand] returns.
	MaxHosts = 1 << 16
	// maxName is the length of the longest name, as in DNS.
	maxName = 255
)

var errLongName = fmt.Errorf("a name has at most %d characters", maxName)

// Split cuts a list at the commas and white space that are outside brackets.
func Split(list string) []string {
	var entries []string
	start, inside := 0, false
	for i, r := range list + "," {
		if r == '[' || r == ']' {
			inside = r == '['
		} else if i == len(list) || !inside && (r == ',' || unicode.IsSpace(r)) {
			if i > start {
				entries = append(entries, list[start:i])
			}
			start = i + len(string(r))
		}
	}
	return entries
}

// Expand returns the hosts of a list, in order.
func Expand(list string) ([]string, error) {
	var hosts []string
	for host, err := range all(list) {
		if err != nil {
			return nil, err
		} else if len(hosts) == MaxHosts {
			return nil, fmt.Errorf("%.80q names more than %d hosts", list, MaxHosts)
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}

// First returns the first host of a list, however long that is.
func First(list string) (string, error) {
	for host, err := range all(list) {
		return host, err
	}
	return "", errors.New("the list of hosts is empty")
}

func all(list string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for _, entry := range Split(list) {
			parts, err := parse(entry)
			if err != nil {
				yield("", fmt.Errorf("%.80q: %w", entry, err))
				return
			}
			if !combine("", parts, yield) {
				return
			}
		}
	}
}

// A part is some text, and then the numbers in one pair of brackets, if any.
type part struct {
	text  string
	spans []span
}

// A span's numbers are padded with zeros to the width of the first as written.
type span struct {
	first, last uint64
	width       int
}

func parse(entry string) ([]part, error) {
	var parts []part
	for length := 0; entry != ""; {
		text, rest, opened := strings.Cut(entry, "[")
		numbers, rest, closed := strings.Cut(rest, "]")
		if opened != closed || strings.Contains(text, "]") {
			return nil, errors.New("the brackets do not match")
		}
		p, widest := part{text: text}, 0
		for item := range strings.SplitSeq(numbers, ",") {
			if !opened {
				break
			}
			s, err := parseSpan(item)
			if err != nil {
				return nil, err
			}
			p.spans, widest = append(p.spans, s), max(widest, s.width, len(strconv.FormatUint(s.last, 10)))
		}
		if length += len(text) + widest; length > maxName {
			return nil, errLongName
		}
		parts, entry = append(parts, p), rest
	}
	return parts, nil
}

func parseSpan(item string) (span, error) {
	from, to, isRange := strings.Cut(item, "-")
	from, to = strings.TrimSpace(from), strings.TrimSpace(to)
	if !isRange {
		to = from
	}
	first, errFirst := strconv.ParseUint(from, 10, 63)
	last, errLast := strconv.ParseUint(to, 10, 63)
	if errFirst != nil || errLast != nil || first > last {
		return span{}, fmt.Errorf("bad range %.40q: want a number, or two that rise, as in node[01-04,07]", item)
	}
	return span{first, last, len(from)}, nil
}

func combine(prefix string, parts []part, yield func(string, error) bool) bool {
	if len(parts) == 0 {
		return yield(prefix, nil)
	}
	prefix += parts[0].text
	if parts[0].spans == nil {
		return yield(prefix, nil)
	}
	for _, s := range parts[0].spans {
		for n := s.first; n <= s.last; n++ {
			if !combine(fmt.Sprintf("%s%0*d", prefix, s.width, n), parts[1:], yield) {
				return false
			}
		}
	}
	return true
}
