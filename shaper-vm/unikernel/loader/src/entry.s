# From the PVH entry state (32-bit, paging off, the start information at ebx) to `start` in long mode.

.set PAGE, 0x1000
.set LARGE_PAGE, 0x200000
.set WRITABLE, 0x03
.set LARGE, 0x80
.set CR0_PAGING, 1 << 31
.set CR4_PAE, 1 << 5
.set EFER, 0xc0000080
.set EFER_LONG_MODE_AND_NX, 1 << 8 | 1 << 11
.set CODE_SEGMENT, 8
.set DATA_SEGMENT, 16
.set XEN_ELFNOTE_PHYS32_ENTRY, 18

# Writes `count` page-table entries, which start at `first` and go up by `step`.
.macro entries table, count, first, step
    mov $\table, %edi
    mov $\count, %ecx
    mov $\first, %eax
1:  mov %eax, (%edi)
    add $\step, %eax
    add $8, %edi
    loop 1b
.endm

.pushsection .note.Xen, "a", @note
.balign 4
    .long 4, 8, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_entry
.popsection

.pushsection .text.entry, "ax"
.code32
.global pvh_entry
pvh_entry:
    cld
    mov $zeroed_start, %edi
    mov $zeroed_end, %ecx
    sub %edi, %ecx
    xor %eax, %eax
    rep stosb

    # Map the first 4 GiB to themselves. Hermit expects large pages over RAM, but small ones in the first
    # 2 MiB, where it puts the code that starts the other cores.
    entries level4, 1, level3+WRITABLE, 0
    entries level3, 4, level2+WRITABLE, PAGE
    entries level2, 2048, LARGE+WRITABLE, LARGE_PAGE
    entries level2, 1, level1+WRITABLE, 0
    entries level1, 512, WRITABLE, PAGE

    mov $level4, %eax
    mov %eax, %cr3
    mov %cr4, %eax
    or $CR4_PAE, %eax
    mov %eax, %cr4
    mov $EFER, %ecx
    rdmsr
    or $EFER_LONG_MODE_AND_NX, %eax
    wrmsr
    mov %cr0, %eax
    or $CR0_PAGING, %eax
    mov %eax, %cr0
    lgdt segments_pointer
    ljmp $CODE_SEGMENT, $long_mode

.code64
long_mode:
    mov $DATA_SEGMENT, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov $stack_top, %esp
    mov %ebx, %edi
    call {start}

# enter(boot_info, entry_point): unmaps page 0 so that null pointers fault, and starts Hermit as core 0.
.global enter
enter:
    movq $0, level1(%rip)
    invlpg 0
    mov %rsi, %rax
    xor %esi, %esi
    # Hermit takes the lowest address of its stack, and adds the size itself.
    mov $hermit_stack, %esp
    jmp *%rax
.popsection

.pushsection .data
.balign 8
segments:
    .quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff
segments_pointer:
    .word segments_pointer - segments - 1
    .quad segments
.popsection

.pushsection .bss
.balign PAGE
level4: .skip PAGE
level3: .skip PAGE
level2: .skip 4 * PAGE
level1: .skip PAGE
    .skip 16 * PAGE
stack_top:
hermit_stack: .skip 8 * PAGE
.popsection
