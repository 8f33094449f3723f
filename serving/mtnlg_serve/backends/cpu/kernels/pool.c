// The thread pool, with work stealing and core binding.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>

#include "amx.h"
#include "barrier.h"

#define NEIGHBOURS 3  // Looking at every thread's queue would cost more than it evens out.

typedef struct {
    struct {
        _Alignas(64) atomic_int_fast64_t count;
    } taken[2];  // Operations alternate between these, so that one can be cleared while the other is in use.
    Pool *pool;
    pthread_t handle;
    int64_t core, parity;
} Worker;

struct Pool {
    Barrier barrier;
    _Alignas(64) pthread_mutex_t in_use;
    int64_t size, spin_ns;
    const Operation *operations;  // NULL tells the threads to end.
    int64_t count;
    const Step *step;
    Worker workers[];
};

bool next_task(Thread *thread, int64_t tasks, int64_t *task) {
    for (; thread->victim < smaller(thread->count, 1 + NEIGHBOURS); thread->victim++) {
        Thread owner = {.index = (thread->index + thread->victim) % thread->count, .count = thread->count};
        atomic_int_fast64_t *taken = &thread->pool->workers[owner.index].taken[thread->parity].count;
        *task = range_start(&owner, tasks) + atomic_fetch_add_explicit(taken, 1, memory_order_relaxed);
        if (*task < range_end(&owner, tasks)) return true;
    }
    return false;
}

static void run_operations(Worker *worker) {
    Pool *pool = worker->pool;
    Thread thread = {.pool = pool, .step = pool->step, .index = worker - pool->workers, .count = pool->size};
    const AmxShapes shapes_before = amx_begin();
    // The caller may post the next list as soon as the last barrier is passed, so nothing is read after it.
    for (const Operation *next = pool->operations, *end = next + pool->count; next < end; next++) {
        thread.parity = worker->parity ^= 1;
        thread.victim = 0;
        atomic_store_explicit(&worker->taken[!thread.parity].count, 0, memory_order_relaxed);
        next->run(&thread, next->arguments);
        barrier_wait(&pool->barrier, pool->size, pool->spin_ns);
    }
    amx_end(shapes_before);
}

// All threads must round alike, even if the caller flushes denormals. Gives the mode before.
#define DEFAULT_FLOAT_MODE 0x1F80
static unsigned set_float_mode(unsigned mode) {
#if defined(__SSE2__)
    const unsigned before = _mm_getcsr();
    _mm_setcsr(mode);
    return before;
#else
    return mode;
#endif
}

static void bind_to(int64_t core) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    sched_setaffinity(0, sizeof only, &only);
}

static void *worker_main(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    set_float_mode(DEFAULT_FLOAT_MODE);
    if (worker->core >= 0) bind_to(worker->core);
    pthread_mutex_lock(&pool->in_use);  // Waits until the pool's size is final.
    pthread_mutex_unlock(&pool->in_use);
    barrier_wait(&pool->barrier, pool->size, 0);
    for (;;) {
        barrier_wait(&pool->barrier, pool->size, pool->spin_ns);
        if (!pool->operations) return NULL;
        run_operations(worker);
    }
}

// The caller's thread is not ours to bind for good, but it must not sit on a worker's core.
static void move_to(int64_t core) {
    cpu_set_t allowed;
    if (core < 0 || sched_getcpu() == core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    bind_to(core);
    sched_setaffinity(0, sizeof allowed, &allowed);
}

EXPORT void pool_run(Pool *pool, const Operation *operations, int64_t count, const Step *step) {
    if (!count) return;
    pthread_mutex_lock(&pool->in_use);
    if (pool->size > 1) move_to(pool->workers[0].core);
    pool->operations = operations, pool->count = count, pool->step = step;
    barrier_wait(&pool->barrier, pool->size, pool->spin_ns);
    const unsigned callers_mode = set_float_mode(DEFAULT_FLOAT_MODE);
    run_operations(pool->workers);
    set_float_mode(callers_mode);
    pthread_mutex_unlock(&pool->in_use);
}

EXPORT void pool_destroy(Pool *pool) {
    pthread_mutex_lock(&pool->in_use);
    pool->operations = NULL;
    barrier_wait(&pool->barrier, pool->size, 0);
    for (int64_t index = 1; index < pool->size; index++) pthread_join(pool->workers[index].handle, NULL);
    pthread_mutex_unlock(&pool->in_use);
    free(pool);
}

// The caller counts as the first of `size` threads. A core of -1 leaves a thread unbound. NULL if threads ran out.
EXPORT Pool *pool_create(int64_t size, const int64_t *cores, int64_t spin_ns) {
    if (!amx_permit()) return NULL;
    size_t bytes = sizeof(Pool) + size * sizeof(Worker);
    Pool *pool = aligned_alloc(_Alignof(Pool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->spin_ns = spin_ns;
    pthread_mutex_init(&pool->in_use, NULL);
    pthread_mutex_lock(&pool->in_use);
    sigset_t all, before;  // Signals belong to Python's threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool->size < size; pool->size++) {
        Worker *worker = &pool->workers[pool->size];
        worker->pool = pool, worker->core = cores[pool->size];
        if (pool->size && pthread_create(&worker->handle, NULL, worker_main, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_mutex_unlock(&pool->in_use);
    barrier_wait(&pool->barrier, pool->size, 0);
    if (pool->size == size) return pool;
    pool_destroy(pool);
    return NULL;
}
