/* Checksums, and finding commands in a stream that may lose, repeat or corrupt bytes. */
#include "protocol.h"

/* The CRC-32 of zlib and Ethernet, four bits at a time. */
static uint32_t crc32(const uint8_t *bytes, size_t count)
{
    static const uint32_t remainders[16] = {
        0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4,
        0x4DB26158, 0x5005713C, 0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C,
        0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C,
    };
    uint32_t crc = 0xFFFFFFFF;
    for (size_t i = 0; i < count; i++) {
        crc ^= bytes[i];
        crc = (crc >> 4) ^ remainders[crc & 15];
        crc = (crc >> 4) ^ remainders[crc & 15];
    }
    return ~crc;
}

bool protocol_parse(parser_t *parser, uint8_t byte)
{
    if (parser->count == 0 && byte != COMMAND_SYNC)
        return false;
    parser->bytes[parser->count++] = byte;
    if (parser->count < sizeof(command_t))
        return false;

    parser->count = 0;
    if (parser->command.crc == crc32(parser->bytes, offsetof(command_t, crc)))
        return true;

    /* A good command may have begun inside the bad one, so keep all from the next sync byte. */
    for (size_t i = 1; i < sizeof(command_t); i++)
        if (parser->count > 0 || parser->bytes[i] == COMMAND_SYNC)
            parser->bytes[parser->count++] = parser->bytes[i];
    return false;
}

void protocol_seal(report_t *report)
{
    report->sync = REPORT_SYNC;
    report->crc = crc32((const uint8_t *)report, offsetof(report_t, crc));
}
