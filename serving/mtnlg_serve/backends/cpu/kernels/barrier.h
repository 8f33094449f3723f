// A barrier for threads or, in shared memory, for processes. All zeros is its starting state.
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "vector.h"

typedef struct {
    _Alignas(64) atomic_uint arrived;
    atomic_uint round, sleepers;
} Barrier;

INLINE int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

INLINE bool spin_until_changed(atomic_uint *word, unsigned old, int64_t spin_ns) {
    for (int64_t deadline = 0;;) {
        for (int attempt = 0; attempt < 64; attempt++) {
            if (atomic_load_explicit(word, memory_order_acquire) != old) return true;
#if defined(__SSE2__)
            _mm_pause();
#endif
        }
        int64_t now = nanoseconds();
        if (!deadline) deadline = now + spin_ns;
        if (now >= deadline) return false;
    }
}

// Spins for `spin_ns`, then sleeps.
static inline void barrier_wait(Barrier *barrier, unsigned parties, int64_t spin_ns) {
    if (parties == 1) return;
    unsigned round = atomic_load(&barrier->round);
    if (atomic_fetch_add(&barrier->arrived, 1) == parties - 1) {
        atomic_store_explicit(&barrier->arrived, 0, memory_order_relaxed);
        atomic_store(&barrier->round, round + 1);
        if (atomic_load(&barrier->sleepers)) syscall(SYS_futex, &barrier->round, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    } else if (!spin_until_changed(&barrier->round, round, spin_ns)) {
        atomic_fetch_add(&barrier->sleepers, 1);
        while (atomic_load(&barrier->round) == round)
            syscall(SYS_futex, &barrier->round, FUTEX_WAIT, round, NULL, NULL, 0);
        atomic_fetch_sub(&barrier->sleepers, 1);
    }
}
