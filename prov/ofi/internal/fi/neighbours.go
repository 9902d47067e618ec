//go:build ofi && cgo

package fi

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
)

// The provider shm reaches an endpoint of the same process through that endpoint's own mapping,
// also after its close has unmapped that. So such an endpoint is only put aside by Close, and
// goes when all that have met it are closed too.

var neighbourhood = struct {
	sync.Mutex // comes before a domain's lock
	byName     map[string]*Endpoint
}{byName: map[string]*Endpoint{}}

type neighbours struct {
	met    map[*Endpoint]struct{} // nil under any other provider
	closed bool
}

func isOwnShm(name string) bool {
	return strings.HasPrefix(name, fmt.Sprintf("fi_shm://%d:", os.Getpid()))
}

func (e *Endpoint) moveIn() {
	if isOwnShm(e.Name) {
		neighbourhood.Lock()
		defer neighbourhood.Unlock()
		neighbourhood.byName[e.Name], e.met = e, map[*Endpoint]struct{}{}
	}
}

func (e *Endpoint) meet(name string) error {
	if e.met == nil || !isOwnShm(name) {
		return nil
	}
	neighbourhood.Lock()
	defer neighbourhood.Unlock()
	other := neighbourhood.byName[name]
	if other == nil {
		return errors.New("its endpoint has closed")
	}
	e.met[other], other.met[e] = struct{}{}, struct{}{}
	return nil
}

// moveOut is Close for an endpoint that may have neighbours.
func (e *Endpoint) moveOut() error {
	neighbourhood.Lock()
	defer neighbourhood.Unlock()
	if e.closed {
		return nil
	}
	e.closed = true
	delete(neighbourhood.byName, e.Name)
	var errs []error
	for other := range e.met {
		if other.closed {
			delete(e.met, other)
			if delete(other.met, e); len(other.met) == 0 && other != e {
				errs = append(errs, other.free())
			}
		}
	}
	if len(e.met) == 0 {
		errs = append(errs, e.free())
	}
	return errors.Join(errs...)
}
