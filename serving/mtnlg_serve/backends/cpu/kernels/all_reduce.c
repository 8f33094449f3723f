// The all-reduce between the tensor ranks of one host. Each has written its partial sums in shared memory.
#include "barrier.h"
#include "formats.h"
#include "step.h"

typedef struct {
    Barrier *barrier;
    int64_t ranks, spin_ns;
} RankBarrier;

typedef struct {
    RankBarrier rank_barrier;
    Rows partials;  // Rank 0's.
    int64_t rank_stride;
    Rows output;
    const float *bias;
    int64_t selected, accumulate;
} AllReduce;

EXPORT void rank_barrier_wait(const RankBarrier *args) { barrier_wait(args->barrier, args->ranks, args->spin_ns); }

EXPORT void all_reduce_wait(Thread *thread, const AllReduce *reduce) {
    if (thread->index == 0) rank_barrier_wait(&reduce->rank_barrier);
}

// Sums in rank order, so that every rank gets the same bits.
EXPORT void all_reduce_sum(Thread *thread, const AllReduce *shared) {
    const AllReduce reduce = *shared;
    const int64_t width = round_up(reduce.output.width, STRIP);
    EACH_IN_RANGE(thread, thread->step->rows[reduce.selected], row) {
        float *out = row_of(&reduce.output, row);
        for (int64_t column = 0; column < width; column += LANES) {
            Floats total = load(reduce.bias + column);
            for (int64_t rank = 0; rank < reduce.rank_barrier.ranks; rank++) {
                const float *partial = row_of(&reduce.partials, row) + rank * reduce.rank_stride + column;
                prefetch(partial + reduce.partials.stride);
                total += load(partial);
            }
            store(out + column, reduce.accumulate ? load(out + column) + total : total);
        }
    }
}
