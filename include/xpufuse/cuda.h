// The NVIDIA back end.
#pragma once

#include "xpufuse/stream.h"

namespace xpufuse::cuda {

// Throws std::runtime_error if the driver is too old, or the device is missing or older than sm_75.
// It makes no context.
[[gnu::visibility("default")]] void check_device(int device);

// Operators queue their kernels on `cuda_stream`, a cudaStream_t of that device, and never wait for
// them. Throws as check_device() does, and also if the device cannot load the library's kernels.
// Finding that out makes a context on it.
[[gnu::visibility("default")]] Stream make_stream(int device, void* cuda_stream,
                                                  Allocator& workspace);

}  // namespace xpufuse::cuda
