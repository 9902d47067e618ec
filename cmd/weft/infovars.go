package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/weft-fabric/weft/internal/env"
)

type variableRow struct {
	Variable string `json:"variable"`
	Set      bool   `json:"set"`
	Value    string `json:"value"` // empty for a secret
	Secret   bool   `json:"secret"`
	Default  string `json:"default"`
}

func showVariables(asJSON bool) error {
	var text strings.Builder
	for _, e := range env.Known {
		row := variableRow{Variable: string(e.Name), Set: e.Name.Text() != "", Secret: e.Secret, Default: e.Default}
		if !e.Secret {
			row.Value = e.Name.Text()
		}
		if !asJSON {
			fmt.Fprintf(&text, "  %-22s %s\n", row.Variable, row.shown())
		} else if err := printJSON(row); err != nil {
			return err
		}
	}
	if asJSON {
		return nil
	}
	return printf("variables:\n%s", text.String())
}

func (r variableRow) shown() string {
	switch {
	case r.Set && r.Secret:
		return "set, and not shown"
	case r.Set:
		return strconv.Quote(r.Value)
	case r.Default == "":
		return "not set"
	}
	return "not set: " + r.Default
}
