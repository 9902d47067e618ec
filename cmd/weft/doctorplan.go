package main

import (
	"cmp"
	"slices"
)

// fewRanks is the number of ranks, or of hosts, up to which every pair is tried.
const fewRanks = 16

// A rankPair is dialed and measured by its lower rank.
type rankPair struct{ from, to int }

// choosePairs takes each rank's host. Of many ranks it pairs each with the next on its host, and
// with one on the next host. The first ranks of the hosts are paired all with all or, if they are many too, at
// the distances 1, 2, 4 and so on, which are those that collectives use.
func choosePairs(hosts []uint64, all bool) (pairs []rankPair) {
	add := func(a, b int) {
		if a != b {
			pairs = append(pairs, rankPair{min(a, b), max(a, b)})
		}
	}
	var groups [][]int
	places := map[uint64]int{}
	for rank, host := range hosts {
		if _, known := places[host]; !known {
			places[host], groups = len(groups), append(groups, nil)
		}
		groups[places[host]] = append(groups[places[host]], rank)
		for other := 0; other < rank && (all || len(hosts) <= fewRanks); other++ {
			add(other, rank)
		}
	}
	for g, ranks := range groups {
		next := groups[(g+1)%len(groups)]
		for i, rank := range ranks {
			add(rank, ranks[(i+1)%len(ranks)])
			add(rank, next[i%len(next)])
		}
		for distance := 1; distance < len(groups); distance++ {
			if len(groups) <= fewRanks || distance&(distance-1) == 0 {
				add(ranks[0], groups[(g+distance)%len(groups)][0])
			}
		}
	}
	slices.SortFunc(pairs, func(a, b rankPair) int { return cmp.Or(a.from-b.from, a.to-b.to) })
	return slices.Compact(pairs)
}

// inRounds puts each host in at most one pair of a round, so that no measurement disturbs another.
func inRounds(pairs []rankPair, hosts []uint64) (rounds [][]rankPair) {
	type turn struct {
		host  uint64
		round int
	}
	busy, firstFree := map[turn]bool{}, map[uint64]int{}
	for _, p := range pairs {
		a, b := hosts[p.from], hosts[p.to]
		round := max(firstFree[a], firstFree[b])
		for busy[turn{a, round}] || busy[turn{b, round}] {
			round++
		}
		if round == len(rounds) {
			rounds = append(rounds, nil)
		}
		rounds[round] = append(rounds[round], p)
		for _, host := range []uint64{a, b} {
			for busy[turn{host, round}] = true; busy[turn{host, firstFree[host]}]; {
				firstFree[host]++
			}
		}
	}
	return rounds
}
