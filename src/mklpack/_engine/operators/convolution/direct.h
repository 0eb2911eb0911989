// The form for few channels or few units in a group: the plain sum, with time along the vector lanes.
#pragma once

#include "_engine/operators/convolution/job.h"

namespace convolution {

// `values` are the weights as their owner keeps them.
int run_direct(const Job& job, const char* values, Team& team);

}  // namespace convolution
