/* The SAM3X8E's two flash banks, and its two RAM banks where they appear as one block. */
MEMORY
{
    flash (rx) : ORIGIN = 0x00080000, LENGTH = 512K
    ram (rw)   : ORIGIN = 0x20070000, LENGTH = 96K
}

ENTRY(reset)

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    .ARM.exidx : { *(.ARM.exidx*) } > flash

    .data : ALIGN(4) { data_start = .; *(.data*) *(.ramfunc) . = ALIGN(4); data_end = .; } > ram AT > flash
    data_in_flash = LOADADDR(.data);

    .bss (NOLOAD) : ALIGN(4) { bss_start = .; *(.bss*) . = ALIGN(4); bss_end = .; } > ram

    stack_top = ORIGIN(ram) + LENGTH(ram);
    ASSERT(stack_top - bss_end >= 8K, "the controller leaves less than 8 KiB of RAM for the stack")
}
