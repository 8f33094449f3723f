// Collectives between the tensor ranks of one host. Each rank writes a slot in shared memory, all meet, and each reads
// every slot. There are two sets of slots, so a rank may write the next while a slower one still reads the last.
#include "barrier.h"
#include "formats.h"
#include "step.h"

typedef struct {
    Barrier *barrier;
    uint8_t *slots;  // [2][ranks][slot_bytes]
    int64_t slot_bytes, rank, ranks, spin_ns;
    int64_t writing;  // The set to write next.
} Exchange;

typedef struct {
    Exchange *exchange;
    Rows partial, output;
    const float *bias;
    int64_t selected, accumulate;
} Reduce;

INLINE void *slot_of(const Exchange *exchange, int64_t set, int64_t rank) {
    return exchange->slots + (set * exchange->ranks + rank) * exchange->slot_bytes;
}

EXPORT void exchange_swap(Exchange *exchange) {
    meet(exchange->barrier, exchange->ranks, exchange->spin_ns);
    exchange->writing ^= 1;
}

EXPORT void publish_rows(Thread *thread, const Reduce *reduce) {
    const int64_t width = round_up(reduce->partial.width, STRIP);
    float *slot = slot_of(reduce->exchange, reduce->exchange->writing, reduce->exchange->rank);
    EACH_OF_SHARE (thread, thread->step->rows[reduce->selected], row)
        memcpy(slot + row * width, row_of(&reduce->partial, row), width * sizeof(float));
}

EXPORT void meet_ranks(Thread *thread, const Reduce *reduce) {
    if (thread->index == 0) exchange_swap(reduce->exchange);
}

// Sums in rank order, so that every rank gets the same bits.
EXPORT void sum_rows(Thread *thread, const Reduce *reduce) {
    const Exchange exchange = *reduce->exchange;
    const int64_t width = round_up(reduce->partial.width, STRIP);
    EACH_OF_SHARE (thread, thread->step->rows[reduce->selected], row) {
        float *out = row_of(&reduce->output, row);
        for (int64_t column = 0; column < width; column += LANES) {
            Floats total = load(reduce->bias + column);
            for (int64_t rank = 0; rank < exchange.ranks; rank++)
                total += load((float *)slot_of(&exchange, !exchange.writing, rank) + row * width + column);
            store(out + column, reduce->accumulate ? load(out + column) + total : total);
        }
    }
}
