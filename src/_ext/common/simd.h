/* A SIMD vector type of the target's native width, and the operations that C has no operator for.
 *
 * -DUSE_FLOAT32 makes `real` a float. -DONE_LANE makes `vec` a scalar, as it is for compilers
 * without vector extensions. -DVECTOR_BYTES=n forces a width, in portable code, for testing.
 */
#ifndef MMCORE_SIMD_H
#define MMCORE_SIMD_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef USE_FLOAT32
typedef float real;
typedef uint32_t real_bits;
#define BY_PRECISION(float32, float64) float32
#else
typedef double real;
typedef uint64_t real_bits;
#define BY_PRECISION(float32, float64) float64
#endif
#define IS_FLOAT32 BY_PRECISION(1, 0)
#define MANTISSA_BITS BY_PRECISION(23, 52)
#define EXPONENT_BIAS BY_PRECISION(127, 1023)

#ifdef __GNUC__
/* `cdef inline` always inlines, so that constant arguments specialize a kernel. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline, unused))
#else
#define ONE_LANE
#endif
#define SIMD_INLINE static CYTHON_INLINE

#if defined(ONE_LANE) || defined(VECTOR_BYTES)
#elif defined(__AVX512F__)
#define VECTOR_BYTES 64
#define X86(op) BY_PRECISION(_mm512_##op##_ps, _mm512_##op##_pd)
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define X86(op) BY_PRECISION(_mm256_##op##_ps, _mm256_##op##_pd)
#elif defined(__SSE2__)
#define VECTOR_BYTES 16
#define X86(op) BY_PRECISION(_mm_##op##_ps, _mm_##op##_pd)
#else
#define VECTOR_BYTES 16
#endif
#ifdef X86
#include <immintrin.h>
#endif

#ifdef ONE_LANE
typedef real vec;
typedef real_bits vec_bits;
typedef double vec_float64;
#define LESS(a, b) ((a) < (b) ? ~(real_bits)0 : 0)
#define WIDEN(x) (x)
#define set_lane(x, index, value) ((x) = (value))
#else
/* Aligned like its elements, so that any `real*` may be read as a `vec*`. */
typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef real_bits vec_bits __attribute__((vector_size(VECTOR_BYTES)));
typedef double vec_float64
    __attribute__((vector_size(VECTOR_BYTES * BY_PRECISION(2, 1)), aligned(8)));
#define LESS(a, b) ((vec_bits)((a) < (b)))
#define WIDEN(x) __builtin_convertvector(x, vec_float64)
#define set_lane(x, index, value) ((x)[index] = (value))
#endif
enum { LANES = sizeof(vec) / sizeof(real), LOG2_LANES = LANES > 8 ? 4 : LANES > 4 ? 3 : LANES / 2 };
#if defined(__AVX512F__) || defined(__aarch64__)
enum { N_REGISTERS = 32 };
#else
enum { N_REGISTERS = 16 };
#endif

SIMD_INLINE vec_bits as_bits(vec x) { vec_bits bits; memcpy(&bits, &x, sizeof x); return bits; }
SIMD_INLINE vec as_vec(vec_bits bits) { vec x; memcpy(&x, &bits, sizeof x); return x; }
SIMD_INLINE vec splat(real value) { vec zero = {0}; return value - zero; }
SIMD_INLINE real get_lane(vec x, int index) { return ((real *)&x)[index]; }
SIMD_INLINE void accumulate_lanes(double *totals, vec x) { *(vec_float64 *)totals += WIDEN(x); }

SIMD_INLINE void accumulate_four(double *totals, const real *values) {
#ifdef ONE_LANE
    for (int i = 0; i < 4; i++) totals[i] += values[i];
#else
    typedef real real4 __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real))));
    typedef double double4 __attribute__((vector_size(32), aligned(8)));
    *(double4 *)totals += __builtin_convertvector(*(const real4 *)values, double4);
#endif
}

SIMD_INLINE vec select_less(vec a, vec b, vec if_true, vec if_false) {
    vec_bits mask = LESS(a, b);
    return as_vec((mask & as_bits(if_true)) | (~mask & as_bits(if_false)));
}

/* One transpose stage: swaps each odd group of lanes in a with the preceding even group in b. */
SIMD_INLINE void exchange_lanes(vec *a, vec *b, int group_size) {
#if defined(ONE_LANE)
#elif defined(__clang__)
    vec x = *a, y = *b, low = x, high = y;
#pragma unroll /* Clang then merges the assignments into two shuffles */
    for (int i = 0; i < LANES; i++) {
        low[i] = i & group_size ? y[i ^ group_size] : x[i];
        high[i] = i & group_size ? y[i] : x[i ^ group_size];
    }
    *a = low;
    *b = high;
#else
    static const real_bits lane_indices[16] =
        {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec x = *a, y = *b;
    vec_bits index;
    memcpy(&index, lane_indices, sizeof index);
    index += (vec_bits)((index & group_size) != 0) & (LANES - group_size);
    *a = __builtin_shuffle(x, y, index);
    *b = __builtin_shuffle(x, y, index + group_size);
#endif
}

/* Stops GCC from repeating the load of x as a memory operand of each instruction that uses it. */
SIMD_INLINE vec keep_in_register(vec x) {
#if defined(X86) && !defined(__clang__)
    __asm__("" : "+v"(x));
#endif
    return x;
}

#ifdef X86
SIMD_INLINE vec vmax(vec a, vec b) { return X86(max)(a, b); }
SIMD_INLINE vec vmin(vec a, vec b) { return X86(min)(a, b); }
SIMD_INLINE vec vsqrt(vec x) { return X86(sqrt)(x); }
#else
SIMD_INLINE vec vmax(vec a, vec b) { return select_less(b, a, a, b); }
SIMD_INLINE vec vmin(vec a, vec b) { return select_less(a, b, a, b); }
SIMD_INLINE vec vsqrt(vec x) {
    for (int i = 0; i < LANES; i++) set_lane(x, i, (real)sqrt(get_lane(x, i)));
    return x;
}
#endif

SIMD_INLINE uint64_t mask_less(vec a, vec b) {
#if defined(X86) && VECTOR_BYTES == 64
    return BY_PRECISION(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, b, _CMP_LT_OQ);
#elif defined(X86)
    return X86(movemask)(as_vec(LESS(a, b)));
#else
    uint64_t bits = 0;
    for (int i = 0; i < LANES; i++) bits |= (uint64_t)(get_lane(a, i) < get_lane(b, i)) << i;
    return bits;
#endif
}

SIMD_INLINE int count_trailing_zeros(uint64_t bits) {
#ifdef __GNUC__
    return __builtin_ctzll(bits);
#else
    int index = 0;
    while (!(bits >> index & 1)) index++;
    return index;
#endif
}

SIMD_INLINE int popcount(uint64_t bits) {
    int count = 0;
    for (; bits; bits &= bits - 1) count++; /* compiles to one instruction */
    return count;
}

/* Adding this to a small number rounds it to an integer, held in the sum's low bits. */
#define ROUNDING_BIAS ((real)((real_bits)3 << (MANTISSA_BITS - 1)))

SIMD_INLINE vec split_exponent(vec x, vec *exponent) {
    vec_bits biased = as_bits(x) >> MANTISSA_BITS;
    *exponent += as_vec(biased | as_bits(splat(ROUNDING_BIAS))) - (ROUNDING_BIAS + EXPONENT_BIAS);
    return as_vec((as_bits(x) & (((real_bits)1 << MANTISSA_BITS) - 1)) | as_bits(splat(1)));
}

/* The polynomials of vexp and vlog are minimax fits, accurate to 6e-15 in double precision. */
#if defined(X86) && VECTOR_BYTES == 64 && !defined(USE_FLOAT32)
SIMD_INLINE vec vexp(vec x) {
    const vec low = {1.0, 1.0442737824274138, 1.0905077326652577, 1.1387886347566916,
                     1.189207115002721, 1.241857812073484, 1.2968395546510096, 1.3542555469368927};
    vec shifted = x * 1.4426950408889634 + ROUNDING_BIAS / 16;
    vec exponent = shifted - ROUNDING_BIAS / 16;
    vec r = x - exponent * 0.6931471805599453;
    vec p = 0.16666666661982263 + r * (0.04166757397905906 + r * 0.008333512886577236);
    p = 1 + r * (1.0000000000000029 + r * (0.49999999986828636 + r * p));
    p *= _mm512_permutex2var_pd(low, (__m512i)shifted, low * 1.4142135623730951);
    return _mm512_maskz_scalef_pd(_mm512_cmp_pd_mask(x, splat(-650), _CMP_NLT_UQ), p, exponent);
}
#else
SIMD_INLINE vec vexp(vec x) {
    vec shifted = x * (real)1.4426950408889634 + ROUNDING_BIAS;
    vec r = x - (shifted - ROUNDING_BIAS) * (real)0.6931471805599453;
    vec r2 = r * r;
#ifdef USE_FLOAT32
    vec p = (1 + r) + r2 * ((0.4999936962f + r * 0.1666657667f)
                            + r2 * (0.0418760635f + r * 0.0083632329f));
#else
    vec even = 2.4801521057868204e-05 + r2 * 2.7620201591031547e-07;
    vec odd = 0.00019841190330031338 + r2 * 2.7632791582662333e-06;
    even = 0.041666666666623824 + r2 * (0.0013888888917367081 + r2 * even);
    odd = 0.16666666666615237 + r2 * (0.008333333367516108 + r2 * odd);
    vec p = (1 + r) + r2 * ((0.5000000000000001 + r2 * even) + r * odd);
#endif
    vec_bits scaled = as_bits(p) + (as_bits(shifted) << MANTISSA_BITS);
    return as_vec(~LESS(x, splat(BY_PRECISION(-60, -650))) & scaled);
}
#endif

SIMD_INLINE vec vlog(vec x) {
    vec n = splat(0);
    split_exponent(x * (real)1.4142135623730951, &n);
    vec m = x * as_vec(as_bits((ROUNDING_BIAS + EXPONENT_BIAS) - n) << MANTISSA_BITS);
    vec s = (m - 1) / (m + 1);
    vec z = s * s;
    vec z2 = z * z;
#ifdef USE_FLOAT32
    vec p = (2 + z * 0.6666681579f) + z2 * (0.3997479908f + z * 0.2992578948f);
#else
    vec low = (2 + z * 0.6666666666666765) + z2 * (0.3999999999929807 + z * 0.2857142876160948);
    vec high = (0.22222196953363016 + z * 0.181836372994809)
               + z2 * (0.1531237773583146 + z * 0.14811282567749026);
    vec p = low + z2 * z2 * high;
#endif
    return n * (real)0.6931471805599453 + s * p;
}

/* Used by the neighbor search, in double precision. */
SIMD_INLINE vec vround(vec x) { return (x + ROUNDING_BIAS) - ROUNDING_BIAS; }

#ifdef __GNUC__
#define prefetch(address) __builtin_prefetch(address)
#else
#define prefetch(address)
#endif

SIMD_INLINE vec load_float32(const float *values) {
#if defined(X86) && VECTOR_BYTES == 64 && !defined(USE_FLOAT32)
    return _mm512_cvtps_pd(_mm256_loadu_ps(values));
#elif defined(X86) && VECTOR_BYTES == 32 && !defined(USE_FLOAT32)
    return _mm256_cvtps_pd(_mm_loadu_ps(values));
#else
    vec x = {0};
    for (int i = 0; i < LANES; i++) ((real *)&x)[i] = values[i];
    return x;
#endif
}

SIMD_INLINE double sum_eight_pairwise(const vec *x) {
#if defined(X86) && VECTOR_BYTES == 32 && !defined(USE_FLOAT32)
    __m256d pairs = _mm256_unpacklo_pd(x[0], x[1]) + _mm256_unpackhi_pd(x[0], x[1]);
    __m128d quads = _mm256_castpd256_pd128(pairs) + _mm256_extractf128_pd(pairs, 1);
    return quads[0] + quads[1];
#else
    const real *v = (const real *)x;
    return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
#endif
}

/* 32-bit lanes, each of which holds two 16-bit or four 8-bit integers. */
#ifdef ONE_LANE
typedef uint32_t ivec;
typedef int32_t signed_ivec;
#else
typedef uint32_t ivec __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef int32_t signed_ivec __attribute__((vector_size(VECTOR_BYTES)));
#endif
enum { INT_LANES = sizeof(ivec) / 4 };
#if defined(X86) && VECTOR_BYTES == 64
#define X86_INT(op, a, b) ((ivec)_mm512_##op((__m512i)(a), (__m512i)(b)))
#elif defined(X86) && VECTOR_BYTES == 32
#define X86_INT(op, a, b) ((ivec)_mm256_##op((__m256i)(a), (__m256i)(b)))
#elif defined(X86)
#define X86_INT(op, a, b) ((ivec)_mm_##op((__m128i)(a), (__m128i)(b)))
#endif

SIMD_INLINE ivec splat_int(uint32_t value) { ivec zero = {0}; return value + zero; }
SIMD_INLINE ivec extract_signed_bits(ivec x, int low, int size) {
    return (ivec)((signed_ivec)(x << (32 - low - size)) >> (32 - size));
}

SIMD_INLINE ivec dot_int16_pairs(ivec a, ivec b) {
#ifdef X86
    return X86_INT(madd_epi16, a, b);
#else
    return extract_signed_bits(a, 0, 16) * extract_signed_bits(b, 0, 16)
           + extract_signed_bits(a, 16, 16) * extract_signed_bits(b, 16, 16);
#endif
}

#if defined(X86) && VECTOR_BYTES >= 32
#define HAS_FAST_BYTE_DOT 1
SIMD_INLINE ivec accumulate_byte_dot(ivec sums, ivec a, ivec b) {
    sums = X86_INT(add_epi16, sums, X86_INT(maddubs_epi16, a, b));
    __asm__("" : "+v"(sums)); /* otherwise GCC keeps a copy of `sums` per type, and spills */
    return sums;
}
#else
#define HAS_FAST_BYTE_DOT 0
SIMD_INLINE ivec accumulate_byte_dot(ivec sums, ivec a, ivec b) {
    for (int low = 0; low < 32; low += 8)
        sums += (a >> low & 255) * extract_signed_bits(b, low, 8) << 16;
    return sums;
}
#endif

SIMD_INLINE uint64_t mask_greater_int(ivec a, ivec b) {
#if defined(X86) && VECTOR_BYTES == 64
    return _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b);
#elif defined(X86) && VECTOR_BYTES == 32
    return (uint64_t)_mm256_movemask_ps((__m256)X86_INT(cmpgt_epi32, a, b));
#elif defined(X86)
    return (uint64_t)_mm_movemask_ps((__m128)X86_INT(cmpgt_epi32, a, b));
#else
    uint64_t bits = 0;
    for (int i = 0; i < INT_LANES; i++)
        bits |= (uint64_t)(((int32_t *)&a)[i] > ((int32_t *)&b)[i]) << i;
    return bits;
#endif
}

/* CPU feature detection and OpenMP control, for runtime.pyx. */
#if defined(__GNUC__) && defined(__x86_64__)
#define CPU_SUPPORTS(feature) __builtin_cpu_supports(feature)
#else
#define CPU_SUPPORTS(feature) 0
#endif
#define SUPPORTS_X86_64_V3 \
    (CPU_SUPPORTS("avx2") && CPU_SUPPORTS("fma") && CPU_SUPPORTS("bmi") && CPU_SUPPORTS("bmi2"))
#define SUPPORTS_X86_64_V4 \
    (SUPPORTS_X86_64_V3 && CPU_SUPPORTS("avx512f") && CPU_SUPPORTS("avx512vl") \
     && CPU_SUPPORTS("avx512bw") && CPU_SUPPORTS("avx512dq"))

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#endif
/* LLVM's OpenMP runtime is fork-safe, so its pool needs no release. */
#if defined(_OPENMP) && !defined(_WIN32) && !defined(KMP_VERSION_MAJOR)
#define release_thread_pool() omp_pause_resource_all(omp_pause_soft)
#else
#define release_thread_pool()
#endif

#endif
