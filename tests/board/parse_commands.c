/* The firmware's parser as a filter: bytes in, the commands that it accepts out. */
#include <stdio.h>

#include "protocol.h"

int main(void)
{
    parser_t parser = {0};
    for (int byte; (byte = getchar()) != EOF;)
        if (protocol_parse(&parser, (uint8_t)byte))
            fwrite(&parser.command, sizeof parser.command, 1, stdout);
    return 0;
}
