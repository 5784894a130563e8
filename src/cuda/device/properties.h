// What the plans and the launchers need to know of a GPU.
#pragma once

#include "xpufuse/stream.h"

namespace xpufuse::cuda {

struct Device {
  int multiprocessors;
  int architecture;  // 90 for sm_90.
};
const Device& device_of(const Stream& stream);

// Whether the kernels that are written for Hopper alone may run.
inline bool runs_hopper_kernels(const Stream& stream) {
  return device_of(stream).architecture == 90 && !stream.portable;
}

}  // namespace xpufuse::cuda
