// Hopper's transaction barriers and copy engine. Shared memory is named by its 32-bit address.
#pragma once

#include <cuda.h>

#include "gpu/device.h"

namespace xpufuse::cuda {

using SharedAddress = std::uint32_t;

XPUFUSE_DEVICE float2 load_shared_pair(SharedAddress address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address));
  return pair;
}

// Stays where it is written, where an ordinary load would move down to its use.
XPUFUSE_DEVICE float4 load_now(const float* address) {
  float4 quad;
  asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w)
               : "l"(address));
  return quad;
}

// A phase ends when all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
  SharedAddress address;

  XPUFUSE_DEVICE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  XPUFUSE_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  XPUFUSE_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  XPUFUSE_DEVICE void wait(std::uint32_t parity) const {
    asm volatile(
        "{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "@!ended bra AGAIN; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

XPUFUSE_DEVICE void copy_bytes(SharedAddress to, const void* from, int bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

XPUFUSE_DEVICE void copy_box(SharedAddress to, const CUtensorMap& map, int row, int column,
                             Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(column), "r"(row)
      : "memory");
}

// `corner` is the first window's channel, column, row and sample, and `tap` a column and a row in
// each window.
XPUFUSE_DEVICE void copy_windows(SharedAddress to, const CUtensorMap& map, int4 corner, ushort2 tap,
                                 Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
      "h"(tap.x), "h"(tap.y)
      : "memory");
}

}  // namespace xpufuse::cuda
