/* A collective on MPI, in f32. Arguments: the call, then sizes in bytes. README.md gives the method. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_CALLS = 9, MAX_CALLS = 501, PROBE_ROUNDS = 21, BARRIERS_IN_A_ROUND = 50, SPACING = 32 };
enum { ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PING_PONG, KINDS };
static const char *NAMES[KINDS] = {"all-reduce",     "broadcast",  "reduce",   "all-gather",
                                   "reduce-scatter", "all-to-all", "ping-pong"};

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static double median(double *values, long count) {
  qsort(values, count, sizeof *values, ascending);
  return values[count / 2];
}

static void call_once(int kind, float *in, float *out, int n, int rank, int world) {
  MPI_Comm all = MPI_COMM_WORLD;
  int part = n / world;
  switch (kind) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, in, n, MPI_FLOAT, MPI_SUM, all); break;
    case BROADCAST: MPI_Bcast(in, n, MPI_FLOAT, 0, all); break;
    case REDUCE: MPI_Reduce(rank ? in : MPI_IN_PLACE, rank ? NULL : in, n, MPI_FLOAT, MPI_SUM, 0, all); break;
    case ALL_GATHER: MPI_Allgather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, all); break;
    case ALL_TO_ALL: MPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, all); break;
    case PING_PONG:
      if (rank == 0) MPI_Send(in, n, MPI_FLOAT, 1, 0, all);
      if (rank < 2) MPI_Recv(out, n, MPI_FLOAT, 1 - rank, 0, all, MPI_STATUS_IGNORE);
      if (rank == 1) MPI_Send(in, n, MPI_FLOAT, 0, 0, all);
  }
}

/* The nanoseconds of a bare barrier between two ranks, which tell how far apart their cores are. */
static double barrier_ns(atomic_long *counters, int rank) {
  double times[PROBE_ROUNDS];
  if (!counters) return 0;
  atomic_long *mine = counters + rank * SPACING, *theirs = counters + !rank * SPACING;
  long count = atomic_load(mine);
  for (int round = 0; round < PROBE_ROUNDS; round++) {
    double start = MPI_Wtime();
    for (int i = 0; i < BARRIERS_IN_A_ROUND; i++) {
      atomic_store(mine, ++count);
      while (atomic_load(theirs) < count) {}
    }
    times[round] = (MPI_Wtime() - start) * 1e9 / BARRIERS_IN_A_ROUND;
  }
  return median(times, PROBE_ROUNDS);
}

int main(int argc, char **argv) {
  int rank, world, unit, kind = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world);
  while (kind < KINDS && (argc < 2 || strcmp(argv[1], NAMES[kind]))) kind++;
  if (kind == KINDS) MPI_Abort(MPI_COMM_WORLD, 2);

  atomic_long *counters = NULL;
  MPI_Win window;
  if (world == 2) {
    MPI_Aint bytes = 2 * SPACING * sizeof *counters;
    MPI_Win_allocate_shared(rank ? 0 : bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &counters, &window);
    MPI_Win_shared_query(window, 0, &bytes, &unit, &counters);
    atomic_store(counters + rank * SPACING, 0);
    MPI_Barrier(MPI_COMM_WORLD);
  }

  for (int arg = 2; arg < argc; arg++) {
    long bytes = atol(argv[arg]), n = bytes / 4;
    long calls = (256L << 20) / bytes;
    calls = calls < MIN_CALLS ? MIN_CALLS : calls > MAX_CALLS ? MAX_CALLS : calls;
    float *in = malloc(bytes), *out = calloc(n, 4);
    double times[MAX_CALLS], before = barrier_ns(counters, rank);

    for (long call = 0; call < calls; call++) {
      for (long i = 0; i < n; i++) in[i] = (float)(int)((i & 255) + rank + call);
      MPI_Barrier(MPI_COMM_WORLD);
      double start = MPI_Wtime();
      call_once(kind, in, out, (int)n, rank, world);
      times[call] = MPI_Wtime() - start;
      MPI_Barrier(MPI_COMM_WORLD);
    }
    double after = barrier_ns(counters, rank);
    for (long i = 0; i < n && kind == ALL_REDUCE; i++)
      if (in[i] != (float)(((i & 255) + calls - 1) * world + world * (world - 1) / 2)) MPI_Abort(MPI_COMM_WORLD, 1);

    MPI_Allreduce(MPI_IN_PLACE, times, (int)calls, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0)
      printf("{\"bytes\": %ld, \"median_us\": %.3f, \"barrier_ns\": [%.0f, %.0f]}\n", bytes,
             median(times, calls) * 1e6, before, after);
    free(in);
    free(out);
  }
  if (counters) MPI_Win_free(&window);
  MPI_Finalize();
}
