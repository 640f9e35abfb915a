/* A neuron's span starts at zero and fills int16, so the saturation has already rectified it. */
INLINE int16_t activate(int32_t saturated) { return (int16_t)saturated; }
