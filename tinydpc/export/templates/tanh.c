/* 32767 tanh(x) for x from -6 to 6. The weights around it turn it into a sigmoid where needed. */
$table

/* Interpolates between entries that are 128 counts apart. */
INLINE int16_t activate(int32_t saturated) {
    const int16_t *entry = &tanh_table[256] + (saturated >> 7);
    int32_t below = READ16(entry[0]);
    int32_t rise = (READ16(entry[1]) - below) * (saturated & 127);
    return (int16_t)(below + (rise >> 7));
}
