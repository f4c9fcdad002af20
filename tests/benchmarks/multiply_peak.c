/* Prints the multiply-adds a second of a bare loop of the instructions with which an instruction set's kernels multiply. */
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { TURNS = 200000, ROUNDS = 30 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* `body` runs for each of twelve accumulators, \n, and makes `macs` multiply-adds. No vector is alive around it. */
#define MEASURE(name, macs, body)                                                      \
    if (strcmp(argv[1], name) == 0) {                                                  \
        for (int round = 0; round < ROUNDS; round++) {                                 \
            nanoseconds[round] = (long)(1e9 * now());                                  \
            for (int turn = 0; turn < TURNS; turn++) {                                 \
                __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" body "\n.endr"); \
            }                                                                          \
            nanoseconds[round] = (long)(1e9 * now()) - nanoseconds[round];             \
        }                                                                              \
        work = 12L * TURNS * macs;                                                     \
    }

int main(int argc, char **argv) {
    long nanoseconds[ROUNDS], work = 0;
    if (argc != 2) return 2;
#if defined(__x86_64__)
    MEASURE("avx2", 16, "vpmaddwd %ymm12, %ymm13, %ymm14\nvpaddd %ymm14, %ymm\\n, %ymm\\n")
    MEASURE("avxvnni", 32, "{vex} vpdpbusd %ymm12, %ymm13, %ymm\\n")
    MEASURE("avx512", 64, "vpdpbusd %zmm12, %zmm13, %zmm\\n")
#elif defined(__aarch64__)
    __asm__(".arch armv8.2-a+dotprod+i8mm");
    MEASURE("neon", 16,
            "smull v14.8h, v12.8b, v13.8b\nsmlal2 v14.8h, v12.16b, v13.16b\nsadalp v\\n\\().4s, v14.8h")
    MEASURE("neondot", 16, "sdot v\\n\\().4s, v12.16b, v13.16b")
    MEASURE("neoni8mm", 32, "smmla v\\n\\().4s, v12.16b, v13.16b")
#endif
    if (!work) return 1;
    long best = nanoseconds[0];
    for (int round = 1; round < ROUNDS; round++) best = nanoseconds[round] < best ? nanoseconds[round] : best;
    printf("%ld\n", work * 1000000000 / best);
    return 0;
}
