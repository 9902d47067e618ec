package env

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
)

// Words splits a list at commas, semicolons and white space.
func Words(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ';' || r == '\ufeff' || unicode.IsSpace(r) })
}

// ParseChoice reads a list of things to use, followed by things to leave out, each of which has ^ before it.
func ParseChoice(text string) (wanted, unwanted []string, err error) {
	for _, word := range Words(text) {
		item, out := strings.CutPrefix(word, "^")
		switch {
		case item == "":
			return nil, nil, errors.New("a ^ has nothing straight after it")
		case out:
			unwanted = append(unwanted, item)
		case len(unwanted) > 0: // other libraries take one ^ for the whole list
			return nil, nil, fmt.Errorf("%q follows an exclusion: write %q to leave it out too, or put it first to use it", item, "^"+item)
		default:
			wanted = append(wanted, item)
		}
	}
	if len(wanted)+len(unwanted) == 0 {
		return nil, nil, errors.New("the list is empty")
	}
	return wanted, unwanted, nil
}

// builtIn are the transports that any provider lets a list name, since one setting serves them all.
var builtIn = []string{"shm", "verbs", "ofi", "sockets"}

// LeftOut returns the transports that a list rules out, of weft's own and the further ones. An empty text allows all.
func LeftOut(text string, further ...string) (names []string, err error) {
	if text == "" {
		return nil, nil
	}
	known := slices.Compact(slices.Sorted(slices.Values(slices.Concat(builtIn, further))))
	wanted, unwanted, err := ParseChoice(strings.ToLower(text))
	for _, name := range slices.Concat(wanted, unwanted) {
		if !slices.Contains(known, name) {
			err = fmt.Errorf("%q is unknown; want some of %s", name, strings.Join(known, ", "))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the transports %q (Transports, or %s): %w", text, Transports, err)
	}
	return slices.DeleteFunc(known, func(name string) bool {
		return !slices.Contains(unwanted, name) && (len(wanted) == 0 || slices.Contains(wanted, name))
	}), nil
}
