#include "textflag.h"

// func prefetch(b []byte)
TEXT ·prefetch(SB), NOSPLIT, $0-24
	MOVQ b_base+0(FP), AX
	MOVQ b_len+8(FP), CX
	JMP  test

next:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	SUBQ       $64, CX

test:
	CMPQ CX, $0
	JGT  next
	RET

// func prefetchToWrite(b []byte)
TEXT ·prefetchToWrite(SB), NOSPLIT, $0-24
	MOVQ b_base+0(FP), AX
	MOVQ b_len+8(FP), CX
	JMP  test

next:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	ADDQ $64, AX
	SUBQ $64, CX

test:
	CMPQ CX, $0
	JGT  next
	RET
