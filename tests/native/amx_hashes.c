// Prints hashes of 2,000 chained tile products in int8 and in bf16. An argument names a mistake to make first.
#include <pthread.h>
#include <stdio.h>

#include "amx.h"

static uint64_t state = 1;
static uint32_t draw(void) { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32; }

static uint64_t hash_of(bool bf16) {
    static uint16_t inputs[16][32], weights[16][32];
    static uint32_t sums[16][16];
    uint64_t hash = 0;
    for (int trial = 0; trial < 500; trial++) {
        AMX_ZERO(0);
        for (int step = 0; step < 4; step++) {
            for (int i = 0; i < 512; i++) {
                // bf16 values have either sign, and exponents over a range of 16.
                inputs[i / 32][i % 32] = bf16 ? (draw() & 0x87FF) + 0x3B80 : draw();
                weights[i / 32][i % 32] = bf16 ? (draw() & 0x87FF) + 0x3880 : draw();
            }
            AMX_LOAD(4, inputs, 64);
            AMX_LOAD(6, weights, 64);
            if (bf16) AMX_BF16(0, 4, 6);
            else AMX_INT8(0, 4, 6);
        }
        AMX_STORE(0, sums, 64);
        for (int i = 0; i < 256; i++) hash = hash * 1099511628211u + sums[i / 16][i % 16];
    }
    return hash;
}

static void *print_hashes(void *unused) {
    printf("int8 %016lx\n", hash_of(false));
    printf("bf16 %016lx\n", hash_of(true));
    return NULL;
}

int main(int count, char **arguments) {
#define MAKES(mistake) (count > 1 && !strcmp(arguments[1], mistake))
    if (!MAKES("no permission") && !amx_permit()) return 1;
    const AmxShapes before = amx_begin();
    if (MAKES("ended")) amx_end(before);
    if (MAKES("other shapes")) amx_set_shapes(&(AmxShapes){1, .row_bytes = {64}, .rows = {8}});
    if (MAKES("invalid shapes")) amx_set_shapes(&(AmxShapes){1, .row_bytes = {64}, .rows = {17}});
    pthread_t thread;
    if (MAKES("other thread")) pthread_create(&thread, NULL, print_hashes, NULL), pthread_join(thread, NULL);
    else print_hashes(NULL);
}
