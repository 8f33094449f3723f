// This machine's read bandwidth (bytes/s) and multiply-add peaks (operations/s), as JSON. Usage: peaks THREADS
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512BW__)
#define WIDTH 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define WIDTH 32
#define X86(name) _mm256_##name
#else
#define WIDTH 16
#endif
#ifdef X86
#include <immintrin.h>
#endif

#ifdef __AMX_INT8__
#define WITH_AMX
#endif
#ifdef WITH_AMX
#include "../core/mtnlg/native/amx.h"
#endif

// Hides a value from the compiler, which would otherwise hoist or merge the work that is to be timed.
#ifdef __aarch64__
#define OPAQUE(value) __asm__ volatile("" : "+w"(value))
#else
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))
#endif

typedef long long Bits __attribute__((vector_size(WIDTH)));
typedef float Floats __attribute__((vector_size(WIDTH)));

enum { BUFFER = 1 << 30, HUGE_PAGE = 2 << 20, LINE = 64, CHAINS = 12, ITERATIONS = 4000000 };

typedef struct Task {
    double (*work)(const struct Task *);  // Returns the bytes or operations that it did.
    char *memory;
    size_t size, streams, prefetch;
} Task;

static int threads;
static char *buffer;

static double touch(const Task *task) {
    memset(task->memory, 1, task->size);
    return task->size;
}

static double read_streams(const Task *task) {
    // One line short of a whole number of pages, so that the streams do not share cache sets.
    const size_t length = task->size / task->streams / 4096 * 4096 - LINE;
    Bits sum = {0};
    for (size_t offset = 0; offset < length; offset += LINE)
        for (size_t stream = 0; stream < task->streams; stream++) {
            const char *line = task->memory + stream * length + offset;
            if (task->prefetch) __builtin_prefetch(line + task->prefetch);
            for (int part = 0; part < LINE / WIDTH; part++) sum ^= ((const Bits *)line)[part];
        }
    OPAQUE(sum);
    return length * task->streams;
}

// Enough independent sums to hide the instruction's latency. STEP makes the next `sum` from `a` and `b`.
#define MULTIPLY_ADD(name, Sum, input_bytes, STEP)                                \
    static double name(const Task *task) {                                        \
        (void)task;                                                               \
        Sum sums[CHAINS] = {0};                                                   \
        Bits a = {0}, b = {0};                                                    \
        OPAQUE(b);                                                                \
        for (int iteration = 0; iteration < ITERATIONS; iteration++) {            \
            _Pragma("GCC unroll 12") for (int chain = 0; chain < CHAINS; chain++) { \
                OPAQUE(a);                                                        \
                Sum sum = sums[chain];                                            \
                sum = STEP;                                                       \
                OPAQUE(sum);                                                      \
                sums[chain] = sum;                                                \
            }                                                                     \
        }                                                                         \
        return 2.0 * ITERATIONS * CHAINS * WIDTH / input_bytes;                   \
    }

MULTIPLY_ADD(fp32_fma, Floats, 4, sum + (Floats)a * (Floats)b)
#ifdef __AVX512BF16__
MULTIPLY_ADD(bf16_dot, Floats, 2, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b))
#endif
#ifdef X86
MULTIPLY_ADD(int16_pairs, Bits, 2, X86(add_epi32)(sum, X86(madd_epi16)(a, b)))
MULTIPLY_ADD(int8_pairs, Bits, 1, X86(add_epi16)(sum, X86(maddubs_epi16)(a, b)))  // Never widened.
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
MULTIPLY_ADD(int8_vnni, Bits, 1, X86(dpbusd_epi32)(sum, a, b))
#endif

#ifdef WITH_AMX
#ifdef EMULATE_AMX
enum { TILE_PASSES = 100 };
#else
enum { TILE_PASSES = 20000 };
#endif
enum { TILE = AMX_ROWS * LINE, TILE_STEPS = 8 };

// A matmul's inner loop, 2 x 2 tiles of sums, with operands that stay in the L1 cache. No matmul can do without the loads.
#define TILE_PRODUCTS(name, PRODUCT, input_bytes)                                          \
    static double name(const Task *task) {                                                 \
        const AmxShapes before = amx_begin();                                              \
        for (int pass = 0; pass < TILE_PASSES; pass++)                                     \
            for (int step = 0; step < TILE_STEPS; step++) {                                \
                const char *operands = task->memory + 4 * TILE * step;                     \
                AMX_LOAD(4, operands, LINE);                                               \
                AMX_LOAD(6, operands + TILE, LINE);                                        \
                PRODUCT(0, 4, 6);                                                          \
                AMX_LOAD(7, operands + 2 * TILE, LINE);                                    \
                PRODUCT(1, 4, 7);                                                          \
                AMX_LOAD(5, operands + 3 * TILE, LINE);                                    \
                PRODUCT(2, 5, 6);                                                          \
                PRODUCT(3, 5, 7);                                                          \
            }                                                                              \
        amx_end(before);                                                                   \
        return 2.0 * TILE_PASSES * TILE_STEPS * 4 * AMX_ROWS * AMX_ROWS * LINE / input_bytes; \
    }

TILE_PRODUCTS(int8_tiles, AMX_INT8, 1)
TILE_PRODUCTS(bf16_tiles, AMX_BF16, 2)
#endif

typedef struct {
    pthread_t thread;
    Task task;
    double done;
} Worker;

static void *run_worker(void *argument) {
    Worker *worker = argument;
    worker->done = worker->task.work(&worker->task);
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Threads are pinned when there is one for every CPU: a run is too short to wait for the scheduler to spread them.
static double rate(Task task) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    Worker workers[threads];
    const double start = now();
    for (int index = 0, cpu = 0; index < threads; index++) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        if (threads == CPU_COUNT(&allowed)) {
            while (!CPU_ISSET(cpu, &allowed)) cpu++;
            CPU_ZERO(&own);
            CPU_SET(cpu++, &own);
            pthread_attr_setaffinity_np(&attributes, sizeof own, &own);
        }
        task.size = BUFFER / threads / 4096 * 4096;
        task.memory = buffer + index * task.size;
        workers[index].task = task;
        if (pthread_create(&workers[index].thread, &attributes, run_worker, &workers[index])) {
            fputs("peaks: cannot start a thread\n", stderr);
            exit(1);
        }
        pthread_attr_destroy(&attributes);
    }
    double done = 0;
    for (int index = 0; index < threads; index++) {
        pthread_join(workers[index].thread, NULL);
        done += workers[index].done;
    }
    return done / (now() - start);
}

static double improve(double best, Task task, int tries) {
    while (tries--) {
        const double measured = rate(task);
        if (measured > best) best = measured;
    }
    return best;
}

int main(int count, char **arguments) {
    threads = count == 2 ? atoi(arguments[1]) : 0;
    if (threads < 1 || threads > CPU_SETSIZE) {
        fputs("usage: peaks THREADS\n", stderr);
        return 2;
    }
    buffer = aligned_alloc(HUGE_PAGE, BUFFER + HUGE_PAGE);  // The spare page is for prefetches past the end.
    if (!buffer) {
        perror("peaks");
        return 1;
    }
    madvise(buffer, BUFFER, MADV_HUGEPAGE);
    rate((Task){.work = touch});

    double bandwidth = 0;
    const size_t prefetches[] = {0, 512, 2048};
    for (size_t streams = 1; streams <= 8; streams *= 2)
        for (int index = 0; index < 3; index++)
            bandwidth = improve(bandwidth, (Task){.work = read_streams, .streams = streams, .prefetch = prefetches[index]}, 2);

    // A narrow type can always be widened, so its peak is at least fp32's.
    double fp32 = improve(0, (Task){.work = fp32_fma}, 10), bf16 = fp32, int8 = fp32;
#ifdef __AVX512BF16__
    bf16 = improve(bf16, (Task){.work = bf16_dot}, 10);
#endif
#ifdef X86
    int8 = improve(int8, (Task){.work = int16_pairs}, 10);
    int8 = improve(int8, (Task){.work = int8_pairs}, 10);
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
    int8 = improve(int8, (Task){.work = int8_vnni}, 10);
#endif
#ifdef WITH_AMX
    if (amx_permit()) {
        bf16 = improve(bf16, (Task){.work = bf16_tiles}, 20);
        int8 = improve(int8, (Task){.work = int8_tiles}, 20);
    }
#endif
    printf("{\"bandwidth\": %.4g, \"fp32\": %.4g, \"bf16\": %.4g, \"int8\": %.4g}\n", bandwidth, fp32, bf16, int8);
    return 0;
}
