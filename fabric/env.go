package fabric

import (
	"errors"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/units"
)

// providerFilter returns the list of acceptable providers, and who gave it.
func providerFilter(hint string) (filter, origin string) {
	if hint = strings.TrimSpace(hint); hint != "" {
		return hint, "the request"
	}
	return env.Provider.Text(), string(env.Provider)
}

func (c *DomainConfig) fillFromEnvironment() error {
	for _, field := range []*string{&c.Transports, &c.Interface, &c.PortRange, &c.Advertise} {
		*field = strings.TrimSpace(*field)
	}
	err := errors.Join(
		env.Fill(&c.Interface, env.Interface, "", env.ParseText),
		env.Fill(&c.Transports, env.Transports, "", env.ParseText),
		env.Fill(&c.PortRange, env.PortRange, "", env.ParseText),
		env.Fill(&c.Advertise, env.Advertise, "", env.ParseText),
		env.Fill(&c.SharedDir, env.SharedDir, "", env.ParseText),
		env.Fill(&c.EagerLimit, env.EagerLimit, "a size such as 16K", parseEagerLimit),
		env.Fill(&c.Spin, env.Wait, "sleep, spin, or the time to spin before a sleep, such as 50us", parseWait),
		env.Fill(&c.Logger, env.Log, "debug, info, warn, error or off", parseLogger),
		env.Fill(&c.PeerTimeout, env.PeerTimeout, "a time such as 30s", env.ParseDuration),
		env.Fill(&c.ConnectTimeout, env.ConnectTimeout, "a time such as 10s", env.ParseDuration),
		env.Fill(&c.Linger, env.Linger, "a time such as 5s", env.ParseDuration),
		env.Fill(&c.UnexpectedBytes, env.UnexpectedBytes, "a size above 0, such as 64M", env.ParseSize),
		env.Fill(&c.CacheEntries, env.CacheEntries, "a count, or 0 for no cache", parseEntries),
		env.Fill(&c.CacheBytes, env.CacheBytes, "a size above 0, such as 1G", env.ParseSize),
		env.Fill(&c.Encrypt, env.Encrypt, "on or off", env.ParseSwitch),
	)
	warnOfTypos(c.Logger)
	if err != nil {
		return invalid("%v", err)
	}
	return nil
}

// warned has the names of the unknown variables that this process has told of.
var warned sync.Map

// warnOfTypos writes to standard error if there is no log, since the variable that was to
// turn that on may be the one.
func warnOfTypos(log *slog.Logger) {
	if log == nil && strings.EqualFold(env.Log.Text(), "off") {
		return
	}
	if log == nil {
		log = slog.New(slog.NewTextHandler(os.Stderr, nil))
	}
	for _, typo := range env.Typos() {
		advice := "weft info lists those that there are"
		if typo.Nearest != "" {
			advice = "did you mean " + string(typo.Nearest) + "?"
		}
		if _, again := warned.LoadOrStore(typo.Name, true); !again {
			log.Warn("weft ignores an unknown variable", "variable", typo.Name, "advice", advice)
		}
	}
}

func parseEagerLimit(s string) (int, bool) {
	n, err := units.ParseSize(s)
	return max(n, 1), err == nil // since 0 would mean the default
}

func parseWait(s string) (time.Duration, bool) {
	switch strings.ToLower(s) {
	case "sleep", "0", "0s":
		return -1, true
	case "spin":
		return 24 * time.Hour, true
	}
	return env.ParseDuration(s)
}

func parseLogger(s string) (*slog.Logger, bool) {
	if strings.EqualFold(s, "off") {
		return nil, true
	}
	var level slog.Level
	if level.UnmarshalText([]byte(s)) != nil {
		return nil, false
	}
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})), true
}

func parseEntries(s string) (int, bool) {
	n, err := strconv.Atoi(s)
	if err == nil && n == 0 {
		return -1, true
	}
	return n, err == nil && n > 0
}
