// One instruction set's table of kernels.
#include "kernels.h"

#ifdef DX_AVX512
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 reports its own intrinsics
#endif

#include "add_norm.h"
#include "attention.h"
#include "attention_backward.h"
#include "dropconnect.h"
#include "noise.h"
#include "softmax_moments.h"

namespace dx::DX_ISA {

extern const CpuKernels kernels = {noise,           add_norm,        add_norm_backward, dropconnect, dropconnect_backward,
                                   softmax_moments, softmax_summary, attention,         attention_backward};

}  // namespace dx::DX_ISA
