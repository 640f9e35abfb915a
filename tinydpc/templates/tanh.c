/* 32767 tanh(x) for x from -6 to 6. The weights around it turn it into a sigmoid where needed. */
$table

/* Saturates the sum to int16, then interpolates between entries that are 128 counts apart. */
INLINE int16_t activate(int32_t sum) {
    sum = sum < -32768 ? -32768 : sum;
    sum = sum > 32767 ? 32767 : sum;
    const int16_t *entry = &tanh_table[256] + (sum >> 7);
    int32_t below = READ16(entry[0]);
    int32_t rise = (READ16(entry[1]) - below) * (sum & 127);
    return (int16_t)(below + ((rise + 64) >> 7));
}
