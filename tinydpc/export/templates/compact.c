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

/* bias + weights . in, for one neuron. */
OUTLINE int32_t neuron(int32_t bias, const int16_t *weights, const int16_t *in, int inputs) {
    const int16_t *end = in + inputs;
    int32_t sum = bias;
    do sum = multiply_add(sum, READ16(*weights++), *in++);
    while (in != end);
    return sum;
}

/* coefficients . v, for one row of a map. Only the coefficients that are not zero are stored. */
OUTLINE int64_t row(const int32_t *coefficients, const int16_t *columns, int terms,
                    const int32_t *v) {
    int64_t sum = HALF;
    while (terms-- > 0) sum += (int64_t)READ32(*coefficients++) * v[READ16(*columns++)];
    return sum;
}
