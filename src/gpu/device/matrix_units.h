// What the plans need to know of matrix tiles. Each back end defines these.
#pragma once

#include "xpufuse/stream.h"

namespace xpufuse::gpu {

// Whether the kernels on matrix tiles are to be considered: on a device with matrix units, and on
// the plain tiles if the stream asks for the portable kernels.
bool has_tiles(const Stream& stream);

// The device's multiprocessors or Xe cores, each of which holds a few of those work-groups.
int count_cores(const Stream& stream);

}  // namespace xpufuse::gpu
