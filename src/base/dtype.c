#include "base/util.h"
#include "tensorweir.h"

#include <strings.h>

static const struct {
    unsigned bits;
    const char *names[4]; /* safetensors' spelling comes first */
} dtypes[] = {
    [TW_BOOL] = {8, {"BOOL"}},
    [TW_U8] = {8, {"U8", "uint8"}},
    [TW_I8] = {8, {"I8", "int8"}},
    [TW_U16] = {16, {"U16", "uint16"}},
    [TW_I16] = {16, {"I16", "int16", "short"}},
    [TW_U32] = {32, {"U32", "uint32"}},
    [TW_I32] = {32, {"I32", "int32", "int"}},
    [TW_U64] = {64, {"U64", "uint64"}},
    [TW_I64] = {64, {"I64", "int64", "long"}},
    [TW_F16] = {16, {"F16", "float16", "fp16", "half"}},
    [TW_BF16] = {16, {"BF16", "bfloat16"}},
    [TW_F32] = {32, {"F32", "float32", "fp32", "float"}},
    [TW_F64] = {64, {"F64", "float64", "fp64", "double"}},
    [TW_C64] = {64, {"C64", "complex64", "cfloat"}},
    [TW_F8_E4M3] = {8, {"F8_E4M3", "float8_e4m3fn"}},
    [TW_F8_E5M2] = {8, {"F8_E5M2", "float8_e5m2"}},
    [TW_F8_E8M0] = {8, {"F8_E8M0", "float8_e8m0fnu"}},
    [TW_F8_E4M3FNUZ] = {8, {"F8_E4M3FNUZ", "float8_e4m3fnuz"}},
    [TW_F8_E5M2FNUZ] = {8, {"F8_E5M2FNUZ", "float8_e5m2fnuz"}},
    [TW_F6_E2M3] = {6, {"F6_E2M3"}},
    [TW_F6_E3M2] = {6, {"F6_E3M2"}},
    [TW_F4] = {4, {"F4", "float4_e2m1fn_x2"}},
    [TW_Q4_0] = {0, {"Q4_0"}},
    [TW_Q4_1] = {0, {"Q4_1"}},
    [TW_Q5_0] = {0, {"Q5_0"}},
    [TW_Q5_1] = {0, {"Q5_1"}},
    [TW_Q8_0] = {0, {"Q8_0"}},
    [TW_Q2_K] = {0, {"Q2_K"}},
    [TW_Q3_K] = {0, {"Q3_K"}},
    [TW_Q4_K] = {0, {"Q4_K"}},
    [TW_Q5_K] = {0, {"Q5_K"}},
    [TW_Q6_K] = {0, {"Q6_K"}},
    [TW_IQ4_NL] = {0, {"IQ4_NL"}},
    [TW_IQ4_XS] = {0, {"IQ4_XS"}},
    [TW_IQ1_S] = {0, {"IQ1_S"}},
    [TW_IQ1_M] = {0, {"IQ1_M"}},
    [TW_IQ2_XXS] = {0, {"IQ2_XXS"}},
    [TW_IQ2_XS] = {0, {"IQ2_XS"}},
    [TW_IQ2_S] = {0, {"IQ2_S"}},
    [TW_IQ3_XXS] = {0, {"IQ3_XXS"}},
    [TW_IQ3_S] = {0, {"IQ3_S"}},
    [TW_TQ1_0] = {0, {"TQ1_0"}},
    [TW_TQ2_0] = {0, {"TQ2_0"}},
    [TW_MXFP4] = {0, {"MXFP4"}},
    [TW_NVFP4] = {0, {"NVFP4"}},
};

const char *tw_dtype_name(tw_dtype dtype) {
    return (size_t)dtype < TW_COUNT(dtypes) ? dtypes[dtype].names[0] : NULL;
}

unsigned tw_dtype_bits(tw_dtype dtype) {
    return (size_t)dtype < TW_COUNT(dtypes) ? dtypes[dtype].bits : 0;
}

tw_dtype tw_dtype_parse(const char *name) {
    if (!name) {
        return TW_DTYPE_NONE;
    }
    static const char prefix[] = "torch.";
    if (strncasecmp(name, prefix, strlen(prefix)) == 0) {
        name += strlen(prefix);
    }
    for (size_t dtype = 0; dtype < TW_COUNT(dtypes); dtype++) {
        for (size_t i = 0; i < TW_COUNT(dtypes[0].names) && dtypes[dtype].names[i]; i++) {
            if (strcasecmp(name, dtypes[dtype].names[i]) == 0) {
                return (tw_dtype)dtype;
            }
        }
    }
    return TW_DTYPE_NONE;
}
