// Package hostfile reads lists of hosts as people write them for Open MPI, MPICH
// and Slurm, and deals ranks to the hosts.
package hostfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/weft-fabric/weft/internal/hostlist"
)

const (
	maxFile  = 4 << 20
	maxCount = 1<<16 - 1 // of slots, and the highest port
)

// An Entry is one mention of a host.
type Entry struct {
	Host  string // as ssh takes it, perhaps with a user
	Slots int
	Max   int // the most ranks that it may get, or 0 for any number
}

// Read reads a host file, in UTF-8, or in UTF-16 with its mark.
func Read(r io.Reader) ([]Entry, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFile+1))
	if err != nil {
		return nil, err
	} else if len(data) > maxFile {
		return nil, errors.New("a host file has at most 4 MiB")
	}
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		if len(data) >= 2 && order.Uint16(data) == 0xfeff {
			units := make([]uint16, len(data)/2)
			_ = binary.Read(bytes.NewReader(data), order, units) // they are all there
			return Parse(string(utf16.Decode(units)))
		}
	}
	return Parse(string(data))
}

var (
	// tidy removes what editors and spreadsheets add.
	tidy = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "", "\u200b", "", "\x1a", "", "\u00a0", " ", `"`, "", "'", "", ";", ",")
	// sign is one that joins a word to its value. A colon may also begin an IPv6 address.
	sign     = regexp.MustCompile(`[ \t]*([=*])[ \t]*|[ \t]*(:)[ \t]*([0-9])`)
	hostName = regexp.MustCompile(`^(\w[\w.@+-]*@)?\w[\w.+-]*$`)
)

// Parse reads the text of a host file, or of a list on one line.
func Parse(text string) ([]Entry, error) {
	var entries []Entry
	excluded := map[string]bool{}
	lines := strings.Split(tidy.Replace(text), "\n")
	for i, line := range lines {
		line, _, _ = strings.Cut(line, "#")
		items, err := parseLine(line)
		for _, it := range items {
			var found []Entry
			if found, err = it.entries(); err != nil {
				break
			}
			if it.excluded {
				for _, e := range found {
					excluded[identity(e.Host)] = true
				}
			} else {
				entries = append(entries, found...)
			}
			if len(entries)+len(excluded) > hostlist.MaxHosts {
				err = fmt.Errorf("more than %d hosts are named", hostlist.MaxHosts)
				break
			}
		}
		if err != nil && len(lines) > 1 {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		} else if err != nil {
			return nil, err
		}
	}
	entries = slices.DeleteFunc(entries, func(e Entry) bool { return e.Slots == 0 || excluded[identity(e.Host)] })
	if len(entries) == 0 {
		return nil, errors.New("no host with a slot is named")
	}
	return entries, nil
}

// identity is the same for all spellings of a host.
func identity(host string) string {
	at := strings.LastIndexByte(host, '@') + 1
	return host[:at] + strings.ToLower(host[at:])
}

// An item is a name or a range of them, with the words after it.
type item struct {
	names, user      string
	slots, max, port int // -1 unless given
	excluded         bool
}

func parseLine(line string) ([]item, error) {
	var items []item
	words := hostlist.Split(line)
	if !slices.ContainsFunc(words, isIPv6) {
		words = hostlist.Split(sign.ReplaceAllString(line, "$1$2$3"))
	}
	bare := 0 // names in a row with nothing after them
	for i, word := range words {
		key, value, isSetting := strings.Cut(word, "=")
		if _, err := strconv.Atoi(word); err == nil {
			key, value, isSetting = "slots", word, true
		} else if strings.HasPrefix(word, "-") {
			isSetting = false // but an option of ssh, which entries refuses
		}
		var err error
		switch {
		case !isSetting:
			var it item
			if it, err = parseItem(word); i == 1 && isAddress(words[0]) && !isAddress(it.names) && !strings.Contains(line, ",") {
				err = errors.New("it follows an address, as in /etc/hosts: keep one of the two, or put a comma between two hosts")
			}
			items = append(items, it)
			bare++
			if it.slots >= 0 {
				bare = 0
			}
		case len(items) == 0:
			err = errors.New("a host's name must come first")
		case bare > 1:
			err = errors.New("it follows several hosts: give each a line of its own")
		default:
			bare, err = 0, items[len(items)-1].set(key, value)
		}
		if err != nil {
			return nil, fmt.Errorf("%.80q: %w", word, err)
		}
	}
	return items, nil
}

func isAddress(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}

// isIPv6 takes ADDRESS and USER@ADDRESS.
func isIPv6(text string) bool {
	text = text[strings.LastIndexByte(text, '@')+1:]
	return strings.Contains(text, ":") && isAddress(text)
}

// parseItem reads NAME, NAME:SLOTS, NAME*SLOTS and ^NAME.
func parseItem(word string) (it item, err error) {
	it = item{slots: -1, max: -1, port: -1}
	it.names, it.excluded = strings.CutPrefix(word, "^")
	if i := strings.LastIndexAny(it.names, ":*]"); i >= 0 && it.names[i] != ']' && !isIPv6(it.names) {
		it.slots, err = parseCount(it.names[i+1:], 1)
		it.names = it.names[:i]
	}
	if address := strings.NewReplacer("[", "", "]", "").Replace(it.names); isIPv6(address) {
		it.names = address
	} else if strings.EqualFold(it.names, "slots") {
		err = errors.New("want HOST slots=N")
	}
	return it, err
}

func parseCount(text string, least int) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > maxCount {
		return 0, fmt.Errorf("want a whole number from %d to %d in place of %.40q", least, maxCount, text)
	}
	return n, nil
}

func (it *item) set(key, value string) (err error) {
	var field *int
	least := 1
	switch strings.ReplaceAll(strings.ToLower(key), "-", "_") {
	case "slots", "count", "cpu", "cpus":
		field, least = &it.slots, 0
	case "max_slots", "slots_max", "max_count", "count_max", "max_cpu", "cpu_max":
		field = &it.max
	case "port":
		field = &it.port
	case "user", "username", "user_name":
		it.user = value + "@"
		return nil
	case "ifhn", "binding", "sockets", "cores", "boards", "sockets_per_board", "cores_per_socket": // for other launchers
		return nil
	default:
		return errors.New("unknown setting: want slots, max_slots, user or port")
	}
	if *field >= 0 {
		return errors.New("the host has that number already")
	}
	*field, err = parseCount(value, least)
	return err
}

func (it item) entries() ([]Entry, error) {
	e := Entry{Slots: it.slots, Max: max(it.max, 0)}
	if it.slots < 0 {
		e.Slots = max(it.max, 1)
	} else if e.Max > 0 && e.Slots > e.Max {
		return nil, fmt.Errorf("%.80q has slots=%d, above its max_slots=%d", it.names, e.Slots, e.Max)
	}
	names, err := hostlist.Expand(it.names)
	if err != nil {
		return nil, err
	} else if len(names) == 0 {
		return nil, errors.New("a host's name is missing")
	}
	entries := make([]Entry, len(names))
	for i, name := range names {
		e.Host = it.user + name
		at := strings.LastIndexByte(e.Host, '@') + 1
		plain := e.Host
		if isIPv6(plain) {
			plain = plain[:at] + "6" + strings.NewReplacer(":", "", "%", "").Replace(plain[at:])
		}
		// The name becomes an argument of ssh, or of a script around it.
		if strings.HasPrefix(e.Host, "-") {
			return nil, fmt.Errorf("%.80q: a host's name cannot begin with a dash, which ssh would take for an option", e.Host)
		} else if !hostName.MatchString(plain) {
			return nil, fmt.Errorf("%.80q is no host's name: want an address, or letters, digits, dots and dashes, perhaps after USER@", e.Host)
		}
		if it.port > 0 {
			e.Host = "ssh://" + e.Host[:at] + net.JoinHostPort(e.Host[at:], strconv.Itoa(it.port))
		}
		entries[i] = e
	}
	return entries, nil
}
