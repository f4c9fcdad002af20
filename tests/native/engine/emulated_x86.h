/* Put before the engine's x86 files, this builds their AVX-512 and AVX-VNNI kernels for any CPU with AVX2.
 * SIMDe supplies most instructions, and the rest are here. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <string.h>

/* With every emulated instruction inlined into every tile, the build would take minutes. */
#define always_inline unused

#define __builtin_cpu_supports(feature) 1
#define TD_ACCUMULATE(prefix, instruction, registers, sum, operands, weights) \
    sum = X86(instruction##_epi32)(sum, operands, weights)
#define TD_KEEP(value) (void)(value)

typedef int32_t sixteen_integers __attribute__((vector_size(64)));
typedef float sixteen_floats __attribute__((vector_size(64)));

/* Like the instructions, this touches no element that the mask leaves out. */
static __attribute__((noinline, unused)) void move_masked(void *to, const void *from, uint64_t mask,
                                                          size_t size) {
    for (size_t at = 0; mask; mask >>= 1, at += size) {
        if (mask & 1) memcpy((char *)to + at, (const char *)from + at, size);
    }
}

#define STORE_MASKED(address, mask, value, size)   \
    ({                                             \
        const __auto_type stored = value;          \
        move_masked(address, &stored, mask, size); \
    })
#define LOAD_MASKED(type, mask, address)        \
    ({                                          \
        type loaded = {0};                      \
        move_masked(&loaded, address, mask, 1); \
        loaded;                                 \
    })
#define _mm_mask_storeu_epi8(address, mask, value) STORE_MASKED(address, (uint16_t)(mask), value, 1)
#define _mm256_mask_storeu_epi8(address, mask, value) STORE_MASKED(address, (uint32_t)(mask), value, 1)
#define _mm512_mask_storeu_epi8(address, mask, value) STORE_MASKED(address, mask, value, 1)
#define _mm512_mask_storeu_epi32(address, mask, value) STORE_MASKED(address, (uint16_t)(mask), value, 4)
#define _mm256_maskz_loadu_epi8(mask, address) LOAD_MASKED(__m256i, (uint32_t)(mask), address)
#define _mm512_maskz_loadu_epi8(mask, address) LOAD_MASKED(__m512i, mask, address)

/* An instruction that treats both halves alike is its 256-bit form on each. */
#define BY_HALVES(value, function)                                                            \
    ({                                                                                        \
        union {                                                                               \
            __m512i whole;                                                                    \
            __m256i halves[2];                                                                \
        } both = {(__m512i)(value)};                                                          \
        for (int half = 0; half < 2; half++) both.halves[half] = function(both.halves[half]); \
        both.whole;                                                                           \
    })
#define ROUND_HALF(half) _mm256_cvtps_epi32((__m256)(half))
#define ODD_LANES_OF_HALF(half) _mm256_shuffle_epi32(half, 0xF5)

/* SIMDe 0.7.4 gives this alias the wrong arguments. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_shuffle_epi32
#undef _mm512_mask_shuffle_epi32
#define _mm512_shuffle_epi32(value, order)                              \
    ({                                                                  \
        _Static_assert((order) == 0xF5, "only this order is emulated"); \
        BY_HALVES(value, ODD_LANES_OF_HALF);                            \
    })
#define _mm512_mask_shuffle_epi32(others, mask, value, order) \
    _mm512_mask_blend_epi32(mask, others, _mm512_shuffle_epi32(value, order))
#define _mm512_cvtps_epi32(value) BY_HALVES(value, ROUND_HALF)
#define _mm512_cvtepi32_ps(value) __builtin_convertvector((sixteen_integers)(value), sixteen_floats)
#define _mm512_srai_epi32(value, count) (__m512i)((sixteen_integers)(value) >> (count))
#define _mm512_srav_epi32(value, counts) (__m512i)((sixteen_integers)(value) >> (sixteen_integers)(counts))
#ifndef _mm512_cvtepu8_epi16
typedef uint8_t bytes_to_widen __attribute__((vector_size(32)));
typedef uint16_t widened_bytes __attribute__((vector_size(64)));
#define _mm512_cvtepu8_epi16(value) (__m512i) __builtin_convertvector((bytes_to_widen)(value), widened_bytes)
#endif
