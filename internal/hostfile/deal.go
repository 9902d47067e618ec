package hostfile

import "fmt"

// A Host is one with the ranks that were dealt to it, in rising order.
type Host struct {
	Name  string
	Ranks []int
}

// Slots returns the sum of the entries' slots.
func Slots(entries []Entry) int {
	slots := 0
	for _, e := range entries {
		slots += e.Slots
	}
	return slots
}

// Deal fills the slots in the order of the entries, and begins again if ranks are
// left. It returns each host that got any once, with that of rank 0 first.
func Deal(entries []Entry, ranks int) ([]Host, error) {
	limits := map[string]int{} // the sum of a host's Max; -1 if one of its entries has none
	for _, e := range entries {
		if id := identity(e.Host); e.Max == 0 || limits[id] < 0 {
			limits[id] = -1
		} else {
			limits[id] += e.Max
		}
	}
	var hosts []Host
	places := map[string]int{}
	for rank := 0; rank < ranks; {
		before := rank
		for _, e := range entries {
			id := identity(e.Host)
			if _, known := places[id]; !known && rank < ranks {
				places[id], hosts = len(hosts), append(hosts, Host{Name: e.Host})
			}
			for slot, h := 0, &hosts[places[id]]; slot < e.Slots && rank < ranks && len(h.Ranks) != limits[id]; slot++ {
				h.Ranks, rank = append(h.Ranks, rank), rank+1
			}
		}
		if rank == before {
			return nil, fmt.Errorf("the hosts' max_slots allow %d ranks, not %d", rank, ranks)
		}
	}
	return hosts, nil
}
