// Instantiates the kernels as DM_KERNELS. Each instruction set's source file includes this last.
#pragma once

#include "attention_gradient.h"
#include "dispatch.h"
#include "edge_dot.h"
#include "gather_reduce.h"
#include "sparse.h"

const dm::Kernels dm::DM_KERNELS = {
    {gather_reduce<float>, gather_reduce<double>, gather_reduce<Half>, gather_reduce<BFloat>},
    {edge_dot<float>, edge_dot<double>, edge_dot<Half>, edge_dot<BFloat>},
    {attention_gradient<float>, attention_gradient<double>, attention_gradient<Half>,
     attention_gradient<BFloat>},
    {sparse<float>, sparse<double>},
};
