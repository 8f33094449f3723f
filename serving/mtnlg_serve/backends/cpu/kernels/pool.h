// Runs a list of operations on a pool of threads. Every thread enters each operation, and a barrier follows it.
#pragma once

#include "vector.h"

typedef struct Pool Pool;
typedef struct Step Step;

typedef struct {
    Pool *pool;
    const Step *step;
    int64_t index, count;
    int64_t parity, victim;  // The state of `next_task`.
} Thread;

typedef struct {
    void (*run)(Thread *thread, const void *arguments);
    const void *arguments;
} Operation;

EXPORT void pool_run(Pool *pool, const Operation *operations, int64_t count, const Step *step);

// Hands out each of `tasks` once: a thread's own range in order, then tasks stolen from its neighbours.
bool next_task(Thread *thread, int64_t tasks, int64_t *task);

INLINE int64_t range_start(const Thread *thread, int64_t count) { return count * thread->index / thread->count; }
INLINE int64_t range_end(const Thread *thread, int64_t count) { return count * (thread->index + 1) / thread->count; }

#define EACH_IN_RANGE(thread, count, index)                                                                            \
    for (int64_t index = range_start(thread, count), end_ = range_end(thread, count); index < end_; index++)

// Working memory, a region for each thread.
typedef struct {
    uint8_t *bytes;
    int64_t stride;
} Scratch;

INLINE void *scratch_of(const Thread *thread, const Scratch *scratch) {
    return scratch->bytes + thread->index * scratch->stride;
}
