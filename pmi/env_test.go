package pmi

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// findWith takes variables as NAME=VALUE words, of which the first counts.
func findWith(words string) (placement, error) {
	vars := pmiwire.Parse(words)
	return findPlacement(func(name string) string { return " " + vars[name] + "\r\n" })
}

func connectWith(ctx context.Context, words string) (*Client, error) {
	p, err := findWith(words)
	if err != nil {
		return nil, err
	}
	return p.connect(ctx)
}

// describe says where the variables lead, and connects to nothing.
func describe(words string) string {
	p, err := findWith(words)
	switch p := p.(type) {
	case launched:
		return fmt.Sprint("launched as ", p.rank)
	case meeting:
		if err = p.fault; err == nil {
			return fmt.Sprintf("%d of %d at %s %d", p.Rank, p.Size, p.Host, p.Ports)
		}
	}
	switch {
	case errors.Is(err, ErrNoLauncher):
		return "alone"
	case errors.Is(err, ErrUnsupportedLauncher):
		return "unsupported: " + err.Error()
	}
	return "error: " + err.Error()
}

func TestWhereVariablesLead(t *testing.T) {
	const (
		server   = " PMIX_SERVER_URI41=d.0;tcp4://127.0.0.1:1 "
		mpirun   = server + " PMIX_NAMESPACE=job@1 PMIX_RANK=2 OMPI_COMM_WORLD_SIZE=4 "
		step     = " SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NODELIST=n[07-09],m SLURM_JOB_ID=12 SLURM_STEP_ID=0 "
		pmixStep = server + step + " PMIX_NAMESPACE=slurm.pmix.12.0 PMIX_RANK=5 "
		shell    = " SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.12.0 " + server
		kubeflow = " RANK=1 WORLD_SIZE=4 MASTER_ADDR=master MASTER_PORT=23456 "
		torchrun = kubeflow + " TORCHELASTIC_RUN_ID=none "
		byHand   = " WEFT_RENDEZVOUS=head:7000 WEFT_RANK=6 WEFT_SIZE=7 "
		closed   = " PMI_FD=999999 "

		atMaster = `^1 of 4 at master \[23456 2\d+ 2\d+ 2\d+\]`
		atHead   = `^6 of 7 at head \[7000\]`
	)
	fd := fmt.Sprint(" PMI_FD=", scripted(t, nil), " ")
	run := fd + " PMI_RANK=3 PMI_SIZE=4 "
	for want, cases := range map[string][]string{
		"^alone": {
			"", "SLURM_NTASKS=8 SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1", shell, "PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1",
			"PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=1", "PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=1" + mpirun + step, "OMPI_COMM_WORLD_SIZE=1",
			"MV2_COMM_WORLD_SIZE=1", "PMI_RANK=0 PMI_SIZE=1", closed + "PMI_RANK=0 PMI_SIZE=1",
			"RANK=admiral", "RANK=3", "WORLD_SIZE=4096", "MASTER_ADDR=db", "RANK=0 WORLD_SIZE=1", "RANK=0 WORLD_SIZE=1" + torchrun + pmixStep,
			"WEFT_JOB_KEY=k", "WEFT_SIZE=1", "WEFT_SIZE=1 WEFT_RANK=0", "WEFT_SIZE=1" + kubeflow, "WEFT_SIZE=1" + pmixStep,
			"JOB_COMPLETION_INDEX=0", "JOB_COMPLETION_INDEX=3 WEFT_SIZE=1", "WEFT_RENDEZVOUS=head:7000" + shell,
		},
		"^launched as 3": {run, run + pmixStep, run + torchrun, run + byHand, run + mpirun},
		"^launched as 2": {mpirun, mpirun + step, mpirun + shell, mpirun + kubeflow, mpirun + closed + "PMI_RANK=1 PMI_SIZE=2"},
		"^launched as 5": {pmixStep, pmixStep + kubeflow, pmixStep + "OMPI_COMM_WORLD_SIZE=1", pmixStep + "WEFT_RENDEZVOUS=head:7000"},
		"^launched as 0": {fd + "PMI_RANK=0 PMI_SIZE=1" + pmixStep, "PMIX_NAMESPACE=job@1" + shell},
		atMaster: {
			kubeflow, torchrun, torchrun + pmixStep, kubeflow + step, kubeflow + shell, torchrun + closed + "PMI_RANK=1 PMI_SIZE=2",
			kubeflow + fd + "PMI_RANK=0 PMI_SIZE=1", "JOB_COMPLETION_INDEX=1 WORLD_SIZE=4 MASTER_ADDR=master MASTER_PORT=23456",
		},
		`^1 of 4 at master \[2[0-8]\d+ \d+ \d+\]`: {torchrun + "TORCHELASTIC_USE_AGENT_STORE=True"},
		atHead: {
			byHand, byHand + torchrun, byHand + mpirun, byHand + pmixStep, byHand + "PMI_PORT=h:1", byHand + fd + "PMI_RANK=0 PMI_SIZE=1",
			"WEFT_RENDEZVOUS=tcp://head:7000 WEFT_RANK=06 WEFT_SIZE=7", "WEFT_RENDEZVOUS=head:7000 JOB_COMPLETION_INDEX=6 WEFT_SIZE=7",
			"WEFT_RENDEZVOUS=head:7000 RANK=6 WORLD_SIZE=7" + kubeflow, "WEFT_RENDEZVOUS=head:7000 SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7" + step,
		},
		`^6 of 7 at fd00::1 \[7000\]`:            {"WEFT_RENDEZVOUS=[fd00::1]:7000" + byHand},
		`^5 of 8 at n07 \[2\d+ 2\d+ 2\d+ 2\d+\]`: {step, step + "RANK=1", step + "MASTER_ADDR=m WORLD_SIZE=2", step + "RANK=0 WORLD_SIZE=1"},

		"^unsupported.*Open MPI":         {"OMPI_COMM_WORLD_SIZE=4"},
		"^unsupported.*PMIX_SERVER_URI":  {"PMIX_RANK=0", "PMIX_RANK=1 SLURM_STEP_NUM_TASKS=1", "PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=1"},
		"^unsupported.*munge.*WEFT_RANK": {mpirun + "PMIX_SECURITY_MODE=munge"},
		"^unsupported.*PMI_PORT":         {"PMI_PORT=host:1 PMI_ID=0", "PMI_PORT=host:1" + shell, "PMI_PORT=host:1" + step},
		"^unsupported.*no PMI_FD":        {"PMI_RANK=0 PMI_SIZE=2"},
		"^unsupported.*--mpi=pmi2":       {"SLURM_STEP_NUM_TASKS=2"},

		`^error.*PMI_FD="x"`:                {"PMI_FD=x PMI_RANK=0 PMI_SIZE=2"},
		`^error.*PMI_RANK=""`:               {fd + "PMI_SIZE=1"},
		`^error.*PMI_SIZE="[09]+"`:          {"PMI_SIZE=0" + run, "PMI_SIZE=99999999999" + run},
		"^error.*PMI_RANK=4":                {"PMI_RANK=4" + run},
		"^error.*set WEFT_RANK":             {"WEFT_SIZE=4", "WEFT_RENDEZVOUS=head:7000", "WORLD_SIZE=4 MASTER_ADDR=m"},
		"^error.*rank 2.*set WEFT_SIZE":     {"WEFT_RANK=2", "JOB_COMPLETION_INDEX=2", "RANK=2 MASTER_ADDR=m" + " WEFT_RENDEZVOUS=no-port"},
		"^error.*rank 1.*set WEFT_RENDEZV":  {"RANK=1 WORLD_SIZE=4", "WEFT_RANK=1 WEFT_SIZE=2"},
		"^error.*WEFT_RANK=7: want less":    {"WEFT_RANK=7" + byHand, "WEFT_RANK=7 WEFT_SIZE=1"},
		`^error.*WEFT_RANK="-1"`:            {"WEFT_RANK=-1" + byHand},
		`^error.*WEFT_SIZE="(0|many)"`:      {"WEFT_SIZE=0" + byHand, "WEFT_SIZE=many" + byHand},
		"^error.*WEFT_SIZE=2000000: want":   {"WEFT_SIZE=2000000" + byHand},
		`^error.*rank 6.*WEFT_RENDEZVOUS="`: {"WEFT_RENDEZVOUS=head" + byHand, "WEFT_RENDEZVOUS=head:0" + byHand, "WEFT_RENDEZVOUS=:70" + byHand, "WEFT_RENDEZVOUS=head:70000" + byHand},
		`^error.*rank 1.*MASTER_PORT="x"`:   {"MASTER_PORT=x" + kubeflow},
		`^error.*rank 1.*MASTER_ADDR="m:1"`: {"MASTER_ADDR=m:1" + kubeflow},
		"^error.*SLURM_STEP_NODELIST":       {"SLURM_STEP_NODELIST=n[1" + step},
	} {
		for _, words := range cases {
			assert.Regexp(t, want, describe(words), words)
		}
	}
	assert.NotEqual(t, describe(step), describe("SLURM_STEP_ID=1"+step), "two steps on one node have ports of their own")
}

// FuzzFindPlacement checks that a meeting makes sense, and that weft's own variables
// give a job of one only if they say so.
func FuzzFindPlacement(f *testing.F) {
	f.Add("WEFT_RENDEZVOUS=h:1 WEFT_RANK=1 WEFT_SIZE=2")
	f.Add("RANK=1 WORLD_SIZE=2 MASTER_ADDR=h MASTER_PORT=1 TORCHELASTIC_RUN_ID=1 JOB_COMPLETION_INDEX=1")
	f.Add("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[1-2] PMI_FD=0 PMI_RANK=0 PMI_SIZE=1")
	f.Add("PMIX_RANK=1 PMIX_NAMESPACE=n PMIX_SERVER_URI3=n.0;tcp6://::1:1 OMPI_COMM_WORLD_SIZE=2")
	f.Fuzz(func(t *testing.T, words string) {
		p, _ := findWith(words)
		if m, ok := p.(meeting); ok {
			require.NotEmpty(t, m.Ports)
			require.True(t, m.fault != nil || 0 <= m.Rank && m.Rank < m.Size && m.Size > 1, "%+v", m)
		}
		require.False(t, strings.HasPrefix(describe("WEFT_RANK=1 WEFT_SIZE=2 "+words), "alone"))
	})
}
