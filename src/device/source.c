#include "device/source.h"

#define EMBED(symbol, path)                                                                        \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"" TW_SOURCE_DIR "/" path "\"\n"          \
            ".byte 0\n.popsection");                                                               \
    extern __attribute__((visibility("hidden"))) const char symbol[] /* NOLINT: a declarator */

EMBED(tw_text_public, "include/tensorweir.h");
EMBED(tw_text_numbers, "src/kernels/numbers.h");
EMBED(tw_text_grids, "src/kernels/block_grids.h");
EMBED(tw_text_types, "src/kernels/block_types.h");
EMBED(tw_text_codes, "src/kernels/codes.h");
EMBED(tw_text_widen, "src/kernels/widen.h");

/* NVRTC has no standard headers. */
static const char integers[] = "typedef signed char int8_t; typedef unsigned char uint8_t;"
                               "typedef short int16_t; typedef unsigned short uint16_t;"
                               "typedef int int32_t; typedef unsigned uint32_t;"
                               "typedef long long int64_t; typedef unsigned long long uint64_t;"
                               "typedef uint64_t uintptr_t;";

const char *const tw_source_names[] = {"stdbool.h",
                                       "stddef.h",
                                       "stdint.h",
                                       "tensorweir.h",
                                       "kernels/numbers.h",
                                       "kernels/block_grids.h",
                                       "kernels/block_types.h",
                                       "kernels/codes.h",
                                       "kernels/widen.h"};

const char *const tw_source_texts[] = {"",
                                       "",
                                       integers,
                                       tw_text_public,
                                       tw_text_numbers,
                                       tw_text_grids,
                                       tw_text_types,
                                       tw_text_codes,
                                       tw_text_widen};
