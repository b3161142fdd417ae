// The kernels of one instruction set, indexed by dtype.
#pragma once

#include "../dropmessage.h"

namespace dm {

struct Kernels {
  const char* (*gather_reduce[4])(const DmGatherReduce&, const DmCpu&);
  const char* (*edge_dot[4])(const DmEdgeDot&, const DmCpu&);
  const char* (*attention_gradient[4])(const DmAttentionGradient&, const DmCpu&);
  const char* (*sparse[2])(const DmSparse&, const DmCpu&);
};

extern const Kernels kBaselineKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace dm
