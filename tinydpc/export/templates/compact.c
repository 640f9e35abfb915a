/* sum + w x. */
INLINE int32_t multiply_add(int32_t sum, int16_t w, int16_t x) {
#ifdef __AVR_HAVE_MUL__ /* the four byte products, quicker than avr-gcc's library call */
    __asm__("muls  %B1, %B2 \n add %C0, r0 \n adc %D0, r1 \n"
            "mul   %A1, %A2 \n add %A0, r0 \n adc %B0, r1 \n adc %C0, %3 \n adc %D0, %3 \n"
            "mulsu %B1, %A2 \n sbc %D0, %3 \n add %B0, r0 \n adc %C0, r1 \n adc %D0, %3 \n"
            "mulsu %B2, %A1 \n sbc %D0, %3 \n add %B0, r0 \n adc %C0, r1 \n adc %D0, %3 \n"
            "clr __zero_reg__"
            : "+&r"(sum) : "a"(w), "a"(x), "r"((uint8_t)0));
    return sum;
#else
    return sum + (int32_t)w * x;
#endif
}

/* sum + weights . x, where the table holds the first input, their number, and the weights. */
OUTLINE int32_t weigh(int32_t sum, const int16_t *table, const int16_t *x) {
    const int16_t *in = x + READ16(table[0]), *end = in + READ16(table[1]), *weights = table + 2;
    if (in != end) {
        do sum = multiply_add(sum, READ16(*weights++), *in++);
        while (in != end);
    }
    return sum;
}

/* For each neuron the table holds its shift, its weights and, with a context, its thresholds.
 * Only the last layer has a shift of 0. */
OUTLINE void layer(int neurons, const int32_t *biases, const int16_t *table, const int16_t *in,
                   const int16_t *context, void *out) {
    for (int i = 0; i < neurons; i++) {
        int shift = READ16(*table++);
        int32_t sum = weigh(READ32(biases[i]), table, in);
        table += 2 + READ16(table[1]);
        if (CONTEXTS > 0) {
            int32_t threshold = weigh(0, table, context);
            table += 2 + READ16(table[1]);
            if (threshold < 0) sum += threshold;
        }
        if (shift == 0) ((int32_t *)out)[i] = sum;
        else ((int16_t *)out)[i] = activate(saturate(sum >> shift, 16));
    }
}

/* For each row the table holds its offset, its shift and its number of runs, and for each run its
 * first column, its length and its coefficients. Returns whether a row was clipped. */
OUTLINE int map(int first, int rows, const int32_t *table, int32_t *v) {
    int clipped = 0;
    for (int i = first; i < first + rows; i++) {
        int32_t offset = READ32(table[0]);
        int shift = (int)READ32(table[1]), runs = (int)READ32(table[2]);
        int64_t sum = 0;
        table += 3;
        if (runs == 0 && offset == 0) {
            v[i] = 0;
            continue;
        }
        for (; runs > 0; runs--) {
            int length = (int)READ32(table[1]);
            sum = dot(sum, table + 2, &v[(int)READ32(table[0])], length);
            table += 2 + length;
        }
        int32_t value = (int32_t)(sum >> 32) + offset, limit = FULL >> shift;
        int32_t narrow = clip(value, -limit, limit - 1);
        clipped |= narrow != value;
        v[i] = shift_up(narrow, shift);
    }
    return clipped;
}

#define UNROLLED
