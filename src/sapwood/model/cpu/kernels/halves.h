// Vectors of 16-bit numbers: the processor's instructions for them, and plain C where it has none.

#include "vector.h"

typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int32_t Word __attribute__((may_alias));  // a pair of 16-bit integers

#if !defined(EMULATED_LANES) && defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i Integers;
typedef __m256i HalfIntegers;
#elif !defined(EMULATED_LANES) && defined(__F16C__) && LANES == 8
#define X86(name) _mm256_##name
typedef __m256i Integers;
typedef __m128i HalfIntegers;
#endif

// sums + the product of the low halves of `a` and `b` + that of their high halves
INLINE Mask multiply_pairs(Mask a, Mask b, Mask sums) {
#if defined(X86) && defined(__AVX512VNNI__)
    return (Mask)_mm512_dpwssd_epi32((Integers)sums, (Integers)a, (Integers)b);
#elif defined(X86) && defined(__AVXVNNI__) && LANES == 8
    return (Mask)_mm256_dpwssd_avx_epi32((Integers)sums, (Integers)a, (Integers)b);
#elif defined(X86)
    sums += (Mask)X86(madd_epi16)((Integers)a, (Integers)b);
    __asm__("" : "+v"(sums));  // or the compiler regroups the sums, and runs out of registers
    return sums;
#else
    Mask lows = ((Mask)((Bits)a << 16) >> 16) * ((Mask)((Bits)b << 16) >> 16);
    return sums + lows + (a >> 16) * (b >> 16);
#endif
}

#ifdef X86
INLINE Halves to_float16(Vector x) { return (Halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Vector from_float16(Halves x) { return X86(cvtph_ps)((HalfIntegers)x); }
#else
typedef _Float16 Float16s __attribute__((vector_size(2 * LANES)));
INLINE Halves to_float16(Vector x) { return (Halves) __builtin_convertvector(x, Float16s); }
INLINE Vector from_float16(Halves x) { return __builtin_convertvector((Float16s)x, Vector); }
#endif

INLINE Halves load_halves(const uint16_t *from, Size left) {
    if (left >= LANES) return *(const Halves *)from;
    Halves halves = {0};
    memcpy(&halves, from, left * sizeof(uint16_t));
    return halves;
}

INLINE void store_halves(uint16_t *to, Halves halves, Size left) {
    if (left >= LANES) *(Halves *)to = halves;
    else memcpy(to, &halves, left * sizeof(uint16_t));
}
