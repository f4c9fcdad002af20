/* The instruction sets, fastest first: what each needs of the CPU, its kernels, and the layouts that they read.
 *
 * Every build lists them all, so that one machine can plan for another.
 */
#include "kernels/kernels.h"

#if defined(__x86_64__)
#define X86_HAS(feature) (__builtin_cpu_supports(feature) != 0)
#define ARM_HAS(vector, bit) false
#elif defined(__aarch64__)
#include <sys/auxv.h>
#define X86_HAS(feature) false
#define ARM_HAS(vector, bit) ((getauxval(vector) & (bit)) != 0)
#else
#define X86_HAS(feature) false
#define ARM_HAS(vector, bit) false
#endif

enum { MAX_SETS = 16 };

static struct td_instruction_set sets[MAX_SETS]; /* Those after the last are zero. */

/* The kernels of another architecture are not in the build, which leaves these weak references null. */
#define KERNELS(name)                                                                    \
    ({                                                                                   \
        extern const struct td_kernels name __attribute__((weak, visibility("hidden"))); \
        &name;                                                                           \
    })

__attribute__((constructor)) static void declare(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
#endif
    const struct td_instruction_set declared[MAX_SETS] = {
        {
            .name = "avx512",
            .kernels = KERNELS(td_avx512_kernels),
            .runs_here =
                X86_HAS("avx512bw") && X86_HAS("avx512vl") && X86_HAS("avx512vbmi") && X86_HAS("avx512vnni"),
            .timed = true,
            .product = {.operand = TD_UINT8, .width = 16, .group = 4},
            .depthwise = {.operand = TD_UINT8, .width = 64, .group = 4},
            .winograd = {.cost = 200, .transform = 9, .group = 2, .block = 16, .tiles = 12},
            .depth_multiple = 4,
            .x86_lanes = 4,
        },
        {
            .name = "avxvnni",
            .kernels = KERNELS(td_avxvnni_kernels),
            .runs_here = X86_HAS("avx2") && X86_HAS("avxvnni"),
            .product = {.operand = TD_UINT8, .width = 8, .group = 4},
            .depthwise = {.operand = TD_INT16, .width = 16, .group = 2},
            .winograd = {.cost = 200, .transform = 5, .group = 2, .block = 16, .tiles = 6},
            .depth_multiple = 4,
            .x86_lanes = 2,
        },
        {
            .name = "avx2",
            .kernels = KERNELS(td_avx2_kernels),
            .runs_here = X86_HAS("avx2"),
            .timed = true,
            .product = {.operand = TD_INT16, .width = 8, .group = 2},
            .depthwise = {.operand = TD_INT16, .width = 16, .group = 2},
            .winograd = {.cost = 100, .transform = 4, .group = 2, .block = 16, .tiles = 6},
            .depth_multiple = 2,
            .x86_lanes = 2,
        },
        {
            .name = "neoni8mm",
            .kernels = KERNELS(td_neoni8mm_kernels),
            .runs_here = ARM_HAS(AT_HWCAP, HWCAP_ASIMDDP) && ARM_HAS(AT_HWCAP2, HWCAP2_I8MM),
            .product = {.operand = TD_INT8, .width = 8, .group = 8},
            .depthwise = {.operand = TD_INT8, .width = 16, .group = 4},
            .depth_multiple = 8,
        },
        {
            .name = "neondot",
            .kernels = KERNELS(td_neondot_kernels),
            .runs_here = ARM_HAS(AT_HWCAP, HWCAP_ASIMDDP),
            .product = {.operand = TD_INT8, .width = 8, .group = 4},
            .depthwise = {.operand = TD_INT8, .width = 16, .group = 4},
            .depth_multiple = 4,
        },
        {
            .name = "neon",
            .kernels = KERNELS(td_neon_kernels),
            .runs_here = ARM_HAS(AT_HWCAP, HWCAP_ASIMD),
            .product = {.operand = TD_INT8, .width = 8, .group = 2},
            .depthwise = {.operand = TD_INT16, .width = 16, .group = 1},
            .winograd = {.cost = 150, .transform = 3, .group = 1, .block = 8, .tiles = 6},
            .depth_multiple = 4,
        },
        {
            .name = "portable",
            .kernels = &td_portable_kernels,
            .runs_here = true,
            .product = {.operand = TD_INT16, .width = 1, .group = 1},
            .depthwise = {.operand = TD_INT16, .width = 16, .group = 1},
            .depth_multiple = 8,
        },
    };
    memcpy(sets, declared, sizeof sets);
}

struct td_instruction_set td_instruction_set(uint32_t number) {
    return sets[number < MAX_SETS ? number : MAX_SETS - 1];
}

const struct td_kernels *td_kernels_of(uint32_t instruction_set) { return sets[instruction_set].kernels; }
