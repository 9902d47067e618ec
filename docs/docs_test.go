// Package docs has the tests that keep the manual true.
package docs

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	program = regexp.MustCompile("(?s)```go\n(package main\n.*?)```")
	sample  = regexp.MustCompile("(?s)```go\n(.*?)```")
	unused  = regexp.MustCompile(`(?m)^(#.*|.*(declared|imported) and not used.*)\n`)
	link    = regexp.MustCompile(`\]\(([^)#:\s]*)(?:#([^)]*))?\)`)
	heading = regexp.MustCompile(`(?m)^#+ (.*)`)
	marks   = regexp.MustCompile(`[^\w -]`)
	code    = regexp.MustCompile("(?s)```.*?```|`[^`]*`")
)

func pages(t *testing.T) map[string][]byte {
	names, err := filepath.Glob("*.md")
	require.NoError(t, err)
	texts := map[string][]byte{}
	for _, name := range append(names, "../README.md") {
		texts[name], err = os.ReadFile(name)
		require.NoError(t, err)
	}
	return texts
}

func TestProgramsCompile(t *testing.T) {
	found := 0
	for name, text := range pages(t) {
		for _, m := range program.FindAllSubmatch(text, -1) {
			file := filepath.Join(t.TempDir(), "main.go")
			require.NoError(t, os.WriteFile(file, m[1], 0o600))
			out, err := exec.Command("go", "vet", file).CombinedOutput()
			require.NoError(t, err, "%s: %s", name, out)
			found++
		}
	}
	require.NotZero(t, found)
}

// A fragment may leave a result unused, and take for given what testdata/around.go declares.
func TestFragmentsCompile(t *testing.T) {
	around, err := os.ReadFile("testdata/around.go")
	require.NoError(t, err)
	source := bytes.NewBuffer(around)
	for name, text := range pages(t) {
		for _, at := range sample.FindAllSubmatchIndex(text, -1) {
			fragment, form := text[at[2]:at[3]], "func _() {\n//line %s:%d\n%s}\n"
			if bytes.HasPrefix(fragment, []byte("func ")) {
				form = "//line %s:%d\n%s"
			}
			if !bytes.HasPrefix(fragment, []byte("package ")) {
				fmt.Fprintf(source, form, name, bytes.Count(text[:at[2]], []byte("\n"))+1, fragment)
			}
		}
	}
	require.Greater(t, source.Len(), len(around))
	file := filepath.Join(t.TempDir(), "samples.go")
	require.NoError(t, os.WriteFile(file, source.Bytes(), 0o600))
	if out, err := exec.Command("go", "build", "-v=false", "-gcflags=-e", file).CombinedOutput(); err != nil {
		require.NotEmpty(t, out, err)
		require.Empty(t, unused.ReplaceAllString(string(out), ""))
	}
}

func anchors(t *testing.T, page string) (all []string) {
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	for _, m := range heading.FindAllStringSubmatch(strings.ToLower(string(text)), -1) {
		all = append(all, strings.ReplaceAll(marks.ReplaceAllString(m[1], ""), " ", "-"))
	}
	return all
}

func TestLinksLeadSomewhere(t *testing.T) {
	texts := pages(t)
	for name, text := range texts {
		for _, m := range link.FindAllSubmatch(code.ReplaceAll(text, nil), -1) {
			target := filepath.Join(filepath.Dir(name), cmp.Or(string(m[1]), filepath.Base(name)))
			_, err := os.Stat(target)
			require.NoError(t, err, name)
			if len(m[2]) > 0 {
				require.Contains(t, anchors(t, target), string(m[2]), "%s links to %s", name, target)
			}
		}
		if filepath.Dir(name) == "." {
			require.Contains(t, string(texts["../README.md"]), "(docs/"+name+")", "the README's table lists every page")
		}
	}
}
