//go:build !weftcheck

package progress

const checking = false
