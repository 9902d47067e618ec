package netif

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// rdmaDevices is the folder in which the kernel describes them.
type rdmaDevices string

const sysInfiniband rdmaDevices = "/sys/class/infiniband"

// A table of GIDs has a file for each of up to 1,024 entries, and fills from the start. So
// gidGap unused ones in a row are taken for its end.
const gidGap = 32

// interfaces returns the network interfaces of the ports that fit, by the name
// of their device or as device:port.
func (root rdmaDevices) interfaces(fits func(name string) bool) (names []string) {
	for _, device := range list(string(root)) {
		dir := filepath.Join(string(root), device)
		ports := list(dir, "ports")
		for _, port := range ports {
			if !fits(device) && !fits(device+":"+port) {
				continue
			}
			// RoCE names the interface of each GID, be it a VLAN or a bond. A software device has a parent.
			names = append(names, read(dir, "parent")...)
			for gid, end := 0, gidGap; gid < end; gid++ {
				if name := read(dir, "ports", port, "gid_attrs/ndevs", strconv.Itoa(gid)); len(name) > 0 {
					names, end = append(names, name...), gid+1+gidGap
				}
			}
			// IPoIB's are found only through the card, and count its ports from 0.
			for _, name := range list(dir, "device/net") {
				number, _ := strconv.Atoi(strings.Join(read(dir, "device/net", name, "dev_port"), ""))
				if len(ports) == 1 || strconv.Itoa(number+1) == port {
					names = append(append(names, name), stackedOn(dir, "device/net", name)...)
				}
			}
		}
	}
	return names
}

// stackedOn names the interfaces above one, such as a bond.
func stackedOn(dir ...string) (names []string) {
	for _, entry := range list(dir...) {
		if name, ok := strings.CutPrefix(entry, "upper_"); ok {
			names = append(names, name)
		}
	}
	return names
}

// list and read return nothing for what is not there: each kind of device has only some of these files.
func list(dir ...string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(dir...))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func read(file ...string) []string {
	text, _ := os.ReadFile(filepath.Join(file...))
	return strings.Fields(string(text))
}
