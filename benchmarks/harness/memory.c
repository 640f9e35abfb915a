/* gcc may call these even in freestanding code. `volatile` stops them from calling themselves. */
#include <stddef.h>

void *memset(void *to, int value, size_t size) {
    volatile unsigned char *bytes = to;
    for (size_t i = 0; i < size; i++) bytes[i] = (unsigned char)value;
    return to;
}

void *memcpy(void *to, const void *from, size_t size) {
    volatile unsigned char *bytes = to;
    for (size_t i = 0; i < size; i++) bytes[i] = ((const unsigned char *)from)[i];
    return to;
}
