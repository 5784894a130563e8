// An empty kernel for each list of architectures that the library is compiled for. If a device can
// load it, then it can load the other kernels of that list.
#pragma once

namespace xpufuse::cuda {

const void* shared_probe();
const void* tiles_probe();
const void* hopper_probe();

}  // namespace xpufuse::cuda
