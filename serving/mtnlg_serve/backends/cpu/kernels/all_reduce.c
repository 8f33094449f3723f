// The all-reduce between the tensor ranks of one host. Each has left its partial rows in shared memory.
#include "barrier.h"
#include "formats.h"
#include "step.h"

typedef struct {
    Barrier *barrier;
    int64_t ranks, spin_ns;
} Meeting;

typedef struct {
    Meeting meeting;
    Rows partials;  // Rank 0's.
    int64_t rank_stride;
    Rows output;
    const float *bias;
    int64_t selected, accumulate;
} Reduce;

EXPORT void meet_ranks(const Meeting *meeting) { meet(meeting->barrier, meeting->ranks, meeting->spin_ns); }

EXPORT void await_partials(Thread *thread, const Reduce *reduce) {
    if (thread->index == 0) meet_ranks(&reduce->meeting);
}

// Sums in rank order, so that every rank gets the same bits.
EXPORT void sum_partials(Thread *thread, const Reduce *shared) {
    const Reduce reduce = *shared;
    const int64_t width = round_up(reduce.output.width, STRIP);
    EACH_OF_SHARE(thread, thread->step->rows[reduce.selected], row) {
        float *out = row_of(&reduce.output, row);
        for (int64_t column = 0; column < width; column += LANES) {
            Floats total = load(reduce.bias + column);
            for (int64_t rank = 0; rank < reduce.meeting.ranks; rank++) {
                const float *partial = row_of(&reduce.partials, row) + rank * reduce.rank_stride + column;
                prefetch(partial + reduce.partials.stride);
                total += load(partial);
            }
            store(out + column, reduce.accumulate ? load(out + column) + total : total);
        }
    }
}
