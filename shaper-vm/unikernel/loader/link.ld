/* The loader lives in the second MiB. Hermit never allocates below itself, so the page tables, the stack
   and the device tree here stay valid for ever. */
ENTRY(pvh_entry)

PHDRS {
    image PT_LOAD;
    notes PT_NOTE;
}

SECTIONS {
    . = 1M;
    .note.Xen : { KEEP(*(.note.Xen)) } :image :notes
    .text     : { *(.text*) } :image
    .rodata   : { *(.rodata*) } :image
    .data     : { *(.data*) *(.got*) } :image
    .bss      : { zeroed_start = .; *(.bss*) zeroed_end = .; } :image
    ASSERT(. <= 2M, "the loader overlaps the unikernel")
    /DISCARD/ : { *(.eh_frame*) }
}
