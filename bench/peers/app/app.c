//go:build ignore

// What programs do with MPI, as they do it: default settings, and new data in every step.
// main.go is its twin on weft's comm. Keep the two alike.
//
//   mpiexec -n N PROGRAM TEST:BYTES...   prints "TEST:BYTES us", the mean time of one step
//
// A step writes one word in each cache line that it sends, and checks each line that it receives.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { LINE = 8, BURST = 32 };
static int rank, size, count;
static double *out, *in;

static void fill(double *buf, double value) {
	for (int i = 0; i < count; i += LINE) buf[i] = value;
}

static void check(const double *buf, double value) {
	for (int i = 0; i < count; i += LINE)
		if (buf[i] != value) fprintf(stderr, "wrong data\n"), MPI_Abort(WORLD, 1);
}

// A round trip within each pair of ranks.
static void pingpong(long step) {
	int other = rank ^ 1;
	if (other >= size) return;
	for (int turn = 0; turn < 2; turn++)
		if (turn == rank % 2) {
			fill(out, step + rank);
			MPI_Send(out, count, MPI_DOUBLE, other, 0, WORLD);
		} else {
			MPI_Recv(in, count, MPI_DOUBLE, other, 0, WORLD, MPI_STATUS_IGNORE);
			check(in, step + other);
		}
}

// An exchange with both neighbours in a ring.
static void halo(long step) {
	int left = (rank + size - 1) % size, right = (rank + 1) % size;
	MPI_Request requests[4];
	MPI_Irecv(in, count, MPI_DOUBLE, left, 1, WORLD, &requests[0]);
	MPI_Irecv(in + count, count, MPI_DOUBLE, right, 2, WORLD, &requests[1]);
	fill(out, step + rank);
	MPI_Isend(out, count, MPI_DOUBLE, right, 1, WORLD, &requests[2]);
	MPI_Isend(out, count, MPI_DOUBLE, left, 2, WORLD, &requests[3]);
	MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
	check(in, step + left);
	check(in + count, step + right);
}

// Every other rank sends a burst to rank 0, which takes them from any rank and then answers.
static void funnel(long step) {
	if (rank == 0) {
		for (int i = 0; i < BURST * (size - 1); i++) {
			MPI_Recv(in, count, MPI_DOUBLE, MPI_ANY_SOURCE, 3, WORLD, MPI_STATUS_IGNORE);
			check(in, step);
		}
		for (int r = 1; r < size; r++) MPI_Send(out, 0, MPI_DOUBLE, r, 4, WORLD);
		return;
	}
	for (int i = 0; i < BURST; i++) {
		fill(out, step);
		MPI_Send(out, count, MPI_DOUBLE, 0, 3, WORLD);
	}
	MPI_Recv(in, 0, MPI_DOUBLE, 0, 4, WORLD, MPI_STATUS_IGNORE);
}

static void barrier(long step) { MPI_Barrier(WORLD); }

static void broadcast(long step) {
	int root = step % size;
	if (rank == root) fill(in, step);
	MPI_Bcast(in, count, MPI_DOUBLE, root, WORLD);
	check(in, step);
}

static void allreduce(long step) {
	fill(out, step + rank);
	MPI_Allreduce(out, in, count, MPI_DOUBLE, MPI_SUM, WORLD);
	check(in, step * size + size * (size - 1) / 2);
}

static void allgather(long step) {
	fill(out, step + rank);
	MPI_Allgather(out, count, MPI_DOUBLE, in, count, MPI_DOUBLE, WORLD);
	for (int r = 0; r < size; r++) check(in + r * count, step + r);
}

static void alltoall(long step) {
	for (int r = 0; r < size; r++) fill(out + r * count, step + rank * size + r);
	MPI_Alltoall(out, count, MPI_DOUBLE, in, count, MPI_DOUBLE, WORLD);
	for (int r = 0; r < size; r++) check(in + r * count, step + r * size + rank);
}

static const struct { const char *name; void (*step)(long); } tests[] = {
	{"pingpong", pingpong},   {"halo", halo},           {"funnel", funnel},
	{"barrier", barrier},     {"broadcast", broadcast}, {"allreduce", allreduce},
	{"allgather", allgather}, {"alltoall", alltoall},
};

// Runs n steps, and returns the seconds that one took on the slowest rank.
static double timed(void (*step)(long), long n) {
	static long serial;
	MPI_Barrier(WORLD);
	double start = MPI_Wtime();
	for (long i = 0; i < n; i++) step(++serial);
	double each = (MPI_Wtime() - start) / n;
	MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, WORLD);
	return each;
}

int main(int argc, char **argv) {
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	for (int i = 0; i < 3; i++) timed(barrier, 1 + 0.1 / timed(barrier, 100)); // lets the kernel spread the ranks
	for (int a = 1; a < argc; a++) {
		char name[16];
		void (*step)(long) = NULL;
		if (sscanf(argv[a], "%15[a-z]:%d", name, &count) == 2)
			for (size_t t = 0; t < sizeof tests / sizeof *tests; t++)
				if (!strcmp(name, tests[t].name)) step = tests[t].step;
		if (!step) fprintf(stderr, "bad case %s\n", argv[a]), MPI_Abort(WORLD, 2);
		count /= sizeof(double);
		out = calloc((size_t)size * count + 1, sizeof(double));
		in = calloc((size_t)size * count + 1, sizeof(double));
		timed(step, 2);
		double each = timed(step, 4);
		each = timed(step, 1 + 0.01 / each);
		each = timed(step, 1 + 0.06 / each);
		if (rank == 0) printf("%s %.4f\n", argv[a], each * 1e6);
		free(out), free(in);
	}
	return MPI_Finalize();
}
