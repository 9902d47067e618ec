version: "2"
run:
  tests: true
linters:
  default: standard
  enable:
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - unparam
  settings:
    errcheck:
      exclude-functions:
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # The linter overlooks that a table fixes these signatures.
      - linters: [unparam]
        path: ^(cmd/weft/(helpers|programs)|comm/local)_test\.go$
        text: is always nil
      # It overlooks a call through an interface too.
      - linters: [unused]
        text: valueKind
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
