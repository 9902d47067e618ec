package fabric

import (
	"errors"
	"log/slog"
	"os"
	"strconv"
	"strings"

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
	c.Interface = strings.TrimSpace(c.Interface)
	err := errors.Join(
		env.Fill(&c.Interface, env.Interface, "", env.ParseText),
		env.Fill(&c.Logger, env.Log, "debug, info, warn, error or off", parseLogger),
		env.Fill(&c.PeerTimeout, env.PeerTimeout, "a time such as 30s", env.ParseDuration),
		env.Fill(&c.ConnectTimeout, env.ConnectTimeout, "a time such as 10s", env.ParseDuration),
		env.Fill(&c.Linger, env.Linger, "a time such as 5s", env.ParseDuration),
		env.Fill(&c.UnexpectedBytes, env.UnexpectedBytes, "a size above 0, such as 64M", parseSize),
		env.Fill(&c.CacheEntries, env.CacheEntries, "a count, or 0 for no cache", parseEntries),
		env.Fill(&c.CacheBytes, env.CacheBytes, "a size above 0, such as 1G", parseSize),
		env.Fill(&c.Encrypt, env.Encrypt, "on or off", parseSwitch),
	)
	if err != nil {
		return invalid("%v", err)
	}
	return nil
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

func parseSize(s string) (int, bool) {
	n, err := units.ParseSize(s)
	return n, err == nil && n > 0
}

func parseEntries(s string) (int, bool) {
	n, err := strconv.Atoi(s)
	if err == nil && n == 0 {
		return -1, true
	}
	return n, err == nil && n > 0
}

func parseSwitch(s string) (on, ok bool) {
	switch strings.ToLower(s) {
	case "on", "yes", "true", "1":
		return true, true
	case "off", "no", "false", "0":
		return false, true
	}
	return false, false
}
