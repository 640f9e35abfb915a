/* The weights are part of the instructions, so to have them in RAM the code must run there. */
#if WEIGHTS_IN_RAM && defined(__GNUC__) && defined(__arm__)
#define KERNEL OUTLINE __attribute__((section(".ramfunc")))
#else
#define KERNEL OUTLINE
#endif

/* Winograd's inner product needs one multiplication for two weights:
 *
 *     w0 x0 + w1 x1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
 *
 * `cross`, the sum of x0 x1, is the same for every neuron, and the sum of w0 w1 is in the bias.
 * The terms may wrap around, but their total fits int32, so in uint32 the result is exact. */
#if !defined(__GNUC__) || !defined(__thumb2__) || !defined(__ARM_FEATURE_SAT)
#define PAIR(sum, w0, w1) sum += (x0 + (uint32_t)(w1)) * (x1 + (uint32_t)(w0))
#define CROSS() cross += x0 * x1
#define SINGLE(sum, x, w) sum += (uint32_t)(x) * (uint32_t)(w)
#define SATURATE(to, from, shift, bits) to = (uint32_t)saturate((int32_t)(from) >> shift, bits)
#define FIRST(coefficient, column) sum = (int64_t)(coefficient) * v[column]
#define TERM(coefficient, column) sum += (int64_t)(coefficient) * v[column]
#define SETTLE(x) (void)x
#else
/* The same six as Thumb-2 instructions: left to itself, the compiler takes some 15 % longer.
 * An `add` holds a constant within +-4095, so a longer weight takes a second one. */
#define ADD(to, x, w) __asm__ volatile("add %0, %1, %2" : "=r"(to) : "r"(x), "n"(w))
#define MUL(op, sum, a, b) __asm__ volatile(op " %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b))
#define PAIR(sum, w0, w1) do { \
    uint32_t a, b; \
    ADD(a, x0, (w1) % 4096); \
    if ((w1) / 4096) ADD(a, a, (w1) / 4096 * 4096); \
    ADD(b, x1, (w0) % 4096); \
    if ((w0) / 4096) ADD(b, b, (w0) / 4096 * 4096); \
    MUL("mla", sum, a, b); \
} while (0)
#define CROSS() MUL("mla", cross, x0, x1)
#define SINGLE(sum, x, w) do { \
    if ((w) < 0) MUL("mls", sum, (int32_t)(x), -(w)); \
    else MUL("mla", sum, (int32_t)(x), w); \
} while (0)
#define SATURATE(to, from, shift, bits) do { \
    if (shift) __asm__("ssat %0, %2, %1, asr %3" : "=r"(to) : "r"(from), "n"(bits), "n"(shift)); \
    else __asm__("ssat %0, %2, %1" : "=r"(to) : "r"(from), "n"(bits)); \
} while (0)
#define FIRST(coefficient, column) \
    __asm__ volatile("smull %Q0, %R0, %1, %2" : "=r"(sum) : "r"(coefficient), "r"(v[column]))
#define TERM(coefficient, column) \
    __asm__ volatile("smlal %Q0, %R0, %1, %2" : "+r"(sum) : "r"(coefficient), "r"(v[column]))
#define SETTLE(x) __asm__("" : "+r"(x)) /* or its operands wait on the stack */
#endif

#define AT_MOST_ZERO(sum) (sum & (uint32_t)((int32_t)sum >> 31))

/* Ends a row of a map. */
#define STORE(slot, offset, shift) do { \
    uint32_t value = (uint32_t)((int32_t)(sum >> 32) + (offset)), narrow; \
    SATURATE(narrow, value, 0, 31 - shift); \
    clipped |= narrow ^ value; \
    SETTLE(clipped); \
    v[slot] = (int32_t)(narrow << shift); \
} while (0)

/* Unrolled, a short loop has the entries of its tables as constants. */
#if defined(__GNUC__) && __GNUC__ >= 8
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED
#endif
