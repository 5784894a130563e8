// The work-group interface of gpu/device.h, in SYCL.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <sycl/detail/core.hpp>
#include <sycl/ext/oneapi/group_local_memory.hpp>
#include <sycl/group_algorithm.hpp>
#include <sycl/group_barrier.hpp>
#include <sycl/sub_group.hpp>

#include "sycl/device/context.h"

#define XPUFUSE_DEVICE inline __attribute__((always_inline))

namespace xpufuse::gpu {

using xpu::kGroupSize;
inline constexpr int kSubGroupSize = XPUFUSE_SUB_GROUP_SIZE;
inline constexpr int kLoadsInFlight = 1;
// Intel's GPUs take 2048 bytes of arguments, and the launcher adds some of its own.
inline constexpr std::size_t kMostKernelBytes = 1984;

class WorkGroup {
 public:
  WorkGroup(sycl::nd_item<1> item, std::int64_t first_group, float* local)
      : item_(item), first_group_(first_group), local_(local) {}

  std::int64_t id() const {
    return first_group_ + static_cast<std::int64_t>(item_.get_group_linear_id());
  }
  int item() const { return static_cast<int>(item_.get_local_linear_id()); }
  void barrier() const { sycl::group_barrier(item_.get_group()); }
  float* local() const { return local_; }

  int lane() const { return static_cast<int>(item_.get_sub_group().get_local_linear_id()); }
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): kernels ask their group.
  int lanes() const { return kSubGroupSize; }
  int sub_group() const { return static_cast<int>(item_.get_sub_group().get_group_linear_id()); }
  float sub_group_sum(float value) const {
    return sycl::reduce_over_group(item_.get_sub_group(), value, sycl::plus<>());
  }
  float sub_group_max(float value) const {
    return sycl::reduce_over_group(item_.get_sub_group(), value, sycl::maximum<>());
  }
  template <class T>
  T shuffle(T value, int lane) const {
    return sycl::select_from_group(item_.get_sub_group(), value, lane);
  }
  template <class T>
  T shuffle_xor(T value, int mask) const {
    return sycl::permute_group_by_xor(item_.get_sub_group(), value, mask);
  }

 private:
  sycl::nd_item<1> item_;
  std::int64_t first_group_;
  float* local_;
};

XPUFUSE_DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
XPUFUSE_DEVICE int exponent_of(int power) { return __builtin_ctz(power); }

XPUFUSE_DEVICE void fetch_into_cache(const std::byte* /*first*/, const std::byte* /*end*/) {}

XPUFUSE_DEVICE float from_float16(std::uint16_t bits) { return sycl::bit_cast<sycl::half>(bits); }

XPUFUSE_DEVICE std::uint16_t to_float16(float value) {
  return sycl::bit_cast<std::uint16_t>(sycl::half(value));
}

// In integers, because only some of the GPUs have an instruction for it.
XPUFUSE_DEVICE std::uint16_t to_bfloat16(float value) {
  const auto bits = sycl::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const std::uint32_t rounded = bits + 0x7FFFU + (bits >> 16U & 1U);
  return is_nan ? 0x7FC0U : rounded >> 16U;
}

template <class Kernel>
struct Launched {
  static constexpr int kItems = kGroupSize;
  Kernel kernel;
  std::int64_t first_group;

  [[sycl::reqd_work_group_size(kGroupSize), sycl::reqd_sub_group_size(kSubGroupSize)]] void
  operator()(sycl::nd_item<1> item) const {
    float* local = nullptr;
    if constexpr (Kernel::kLocalFloats > 0) {
      struct alignas(16) Local {
        std::array<float, Kernel::kLocalFloats> floats;
      };
      local = sycl::ext::oneapi::group_local_memory_for_overwrite<Local>(item.get_group())
                  ->floats.data();
    }
    kernel(WorkGroup(item, first_group, local));
  }
};

template <class Wrapped, class Kernel>
void launch_in_parts(const Stream& stream, std::int64_t groups, const Kernel& kernel) {
  static_assert(sizeof(Kernel) <= kMostKernelBytes);
  // One launch numbers its work-items in 31 bits.
  constexpr std::size_t kItems = Wrapped::kItems;
  constexpr std::int64_t kMostGroups = INT32_MAX / kItems;
  for (std::int64_t first = 0; first < groups; first += kMostGroups) {
    const auto items = static_cast<std::size_t>(std::min(groups - first, kMostGroups)) * kItems;
    static_cast<sycl::queue*>(stream.queue)
        ->parallel_for(sycl::nd_range<1>(items, kItems), Wrapped{kernel, first});
  }
}

template <class Kernel>
void launch(const Stream& stream, std::int64_t groups, const Kernel& kernel) {
  launch_in_parts<Launched<Kernel>>(stream, groups, kernel);
}

template <class Kernel = void>
int resident_groups(const Stream& stream) {
  return xpu::Context::of(stream).resident_groups;
}

}  // namespace xpufuse::gpu
