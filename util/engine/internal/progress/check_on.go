//go:build weftcheck

package progress

const checking = true
