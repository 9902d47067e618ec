// Package cause words a provider's errors for callers who know ranks, and not handles.
package cause

import (
	"strings"

	"github.com/weft-fabric/weft/fabric"
)

// Of returns an error that matches all that err does. Its text lacks what each
// [fabric.OpError] in err adds: the prefix, the operation, the handle and the address.
func Of(err error) error {
	if err == nil {
		return nil
	}
	if text := strip(err.Error(), err); text != err.Error() {
		return &reworded{text, err}
	}
	return err
}

// strip works on the text, since errors that wrap an OpError have copied its own.
func strip(text string, err error) string {
	switch e := err.(type) { //nolint:errorlint // this is the walk that errors.As would make
	case *fabric.OpError:
		if e.Err != nil {
			text = strip(strings.Replace(text, e.Error(), e.Err.Error(), 1), e.Err)
		}
	case *fabric.DiscoveryError:
		text = strings.Replace(text, e.Error(), strings.TrimPrefix(e.Error(), "weft: "), 1)
	case interface{ Unwrap() error }:
		text = strip(text, e.Unwrap())
	case interface{ Unwrap() []error }:
		for _, inner := range e.Unwrap() {
			text = strip(text, inner)
		}
	}
	return text
}

type reworded struct {
	text string
	err  error
}

func (e *reworded) Error() string { return e.text }
func (e *reworded) Unwrap() error { return e.err }
