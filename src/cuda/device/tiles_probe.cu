#include "cuda/device/probes.h"

namespace xpufuse::cuda {
namespace {

__global__ void nothing() {}

}  // namespace

const void* tiles_probe() { return reinterpret_cast<const void*>(&nothing); }

}  // namespace xpufuse::cuda
