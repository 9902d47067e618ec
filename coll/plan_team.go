package coll

// Where members take turns on the processors, a collective lasts as long as all its
// messages together do. So those that would share a processor form a team: a run of ranks,
// of which the first leads. They hand it their data, the leaders do the collective, and each
// hands the result back. That takes two messages for each member, whatever their number.

// maxTeam bounds the messages that a leader has at once. A team's size is a power of two.
const maxTeam = 16

// teamOf returns the first rank of a member's team, and the one after its last.
func (p *plan) teamOf(rank int) (leader, end int) {
	leader = rank &^ (p.team - 1)
	return leader, min(leader+p.team, p.size)
}

// inTeams has the leaders fill a buffer. With empty blocks it is a barrier.
func (p *plan) inTeams(buffer uint8) {
	leader, end := p.teamOf(p.rank)
	own, all := p.blocks(buffer, p.rank, 1), p.blocks(buffer, 0, p.size)
	if p.rank != leader {
		p.send(leader, srcSpan(own.len))
		p.wait()
		p.recv(leader, all)
		return
	}
	for rank := leader + 1; rank < end; rank++ {
		p.recv(rank, p.blocks(buffer, rank, 1))
	}
	p.copy(own, srcSpan(own.len))

	p.amongLeaders(buffer, (p.size+p.team-1)/p.team, leader/p.team, func(team int) (int, int) { return team * p.team, team * p.team })
	p.wait()
	for rank := leader + 1; rank < end; rank++ {
		p.send(rank, all)
	}
}

// amongLeaders is Bruck's algorithm, in which each leader holds the blocks of the d teams that
// end with its own.
func (p *plan) amongLeaders(buffer uint8, teams, own int, start func(team int) (leader, block int)) {
	ahead := func(d int) (leader, block int) { return start((own + d + 2*teams) % teams) }
	ofTeams := func(first, n int) span {
		_, from := ahead(first)
		_, to := ahead(first + n)
		return p.blocks(buffer, from, (to-from+p.size)%p.size)
	}
	for d := 1; d < teams; d *= 2 {
		n := min(d, teams-d)
		to, _ := ahead(d)
		from, _ := ahead(-d)
		p.wait()
		p.send(to, ofTeams(1-n, n))
		p.recv(from, ofTeams(1-n-d, n))
	}
}

// joinTeam is the first levels of recursive doubling, done by the leader alone and in the same
// order. It reports whether this place leads.
func (r *reduction) joinTeam(place int) bool {
	if leader := r.holder(place &^ (r.team - 1)); leader != r.rank {
		r.send(leader, r.cur)
		r.wait()
		r.recv(leader, r.acc)
		return false
	}
	var parts [maxTeam]span
	parts[0] = r.cur
	for i := 1; i < r.team; i++ {
		parts[i] = r.temp(r.cur.len)
		r.recv(r.holder(place+i), parts[i])
	}
	for d := 1; d < r.team; d *= 2 {
		r.wait()
		for i := 0; i < r.team; i += 2 * d {
			out := parts[i]
			if i == 0 {
				out = r.acc
			}
			r.combine(out, parts[i], parts[i+d])
			parts[i] = out
		}
	}
	r.cur = parts[0]
	return true
}

// serveTeam hands the result back.
func (r *reduction) serveTeam(place int) {
	for i := 1; i < r.team; i++ {
		r.send(r.holder(place+i), r.acc)
	}
}
