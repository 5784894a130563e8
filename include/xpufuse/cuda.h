// The NVIDIA back end.
#pragma once

#include "xpufuse/stream.h"

namespace xpufuse::cuda {

// Operators queue their kernels on `cuda_stream`, a cudaStream_t of that device, and never wait for
// them. Throws std::runtime_error if the device is missing or older than sm_75.
[[gnu::visibility("default")]] Stream make_stream(int device, void* cuda_stream,
                                                  Allocator& workspace);

}  // namespace xpufuse::cuda
