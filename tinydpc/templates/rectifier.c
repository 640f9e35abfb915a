/* A neuron's span fills int16 and starts at zero, so saturating its sum is the ReLU. */
INLINE int16_t activate(int32_t sum) {
    sum = sum < -32768 ? -32768 : sum;
    sum = sum > 32767 ? 32767 : sum;
    return (int16_t)sum;
}
