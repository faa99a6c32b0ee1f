// One instruction set's table of kernels.
#include "kernels.h"

#include "noise.h"

namespace dx::DX_ISA {

extern const CpuKernels kernels = {noise};

}  // namespace dx::DX_ISA
