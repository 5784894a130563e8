// The default SYCL device, and memory that only it can address.
#pragma once

#include <new>
#include <sycl/sycl.hpp>

#include "xpufuse/sycl.h"

namespace xpufuse::test {

// Never destroyed, because the SYCL runtime may shut down first.
inline sycl::queue& device_queue() {
  static auto* const queue = new sycl::queue(sycl::property::queue::in_order());
  return *queue;
}

// Each block is an allocation of its own, so that the sanitizer sees an overrun. It hands out NaN.
class DeviceAllocator : public Allocator {
 public:
  void* allocate(std::size_t bytes) override {
    void* memory = sycl::aligned_alloc_device(64, bytes, device_queue());
    if (memory == nullptr) throw std::bad_alloc();
    device_queue().memset(memory, 0xFF, bytes);
    return memory;
  }
  void release(void* memory) noexcept override {
    device_queue().wait();
    sycl::free(memory, device_queue());
  }
};

}  // namespace xpufuse::test
