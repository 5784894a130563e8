// Makes a stream from a SYCL queue.
#include <algorithm>
#include <stdexcept>
#include <sycl/sycl.hpp>

#include "gpu/device/backend.h"
#include "gpu/device/matrix_units.h"
#include "sycl/device/context.h"
#include "sycl/device/tile_kernels.h"
#include "sycl/gemm/onednn.h"

namespace xpufuse::xpu {
namespace {

sycl::queue& queue_at(void* address) { return *static_cast<sycl::queue*>(address); }

// Python's own exceptions, which the allocator may throw, are none of these and pass through.
template <class Work>
auto naming_errors(const char* name, const Work& work) {
  try {
    return work();
  } catch (const sycl::exception& error) {
    throw std::runtime_error(std::string(name) + ": SYCL failed: " + error.what());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string(name) + ": " + error.what());
  }
}

void call_kernel(const Stream& stream, const char* name, Backend::Closure call, const void* data) {
  naming_errors(name, [&] {
    call(data);
    if (Context::of(stream).options.blocking) queue_at(stream.queue).wait_and_throw();
  });
}

// Holds memory back from an allocator that would reuse it under a queued kernel.
class WaitingAllocator final : public Allocator {
 public:
  WaitingAllocator(sycl::queue& queue, Allocator& source) : queue_(queue), source_(source) {}

  void* allocate(std::size_t bytes) override { return source_.allocate(bytes); }
  void release(void* memory) noexcept override {
    queue_.wait();
    source_.release(memory);
  }

 private:
  sycl::queue& queue_;
  Allocator& source_;
};

void check(const sycl::queue& queue) {
  if (!queue.is_in_order()) throw std::invalid_argument("make_stream: the queue must be in order");
  const sycl::device device = queue.get_device();
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  if (std::count(sizes.begin(), sizes.end(), sub_group_size()) == 0 ||
      device.get_info<sycl::info::device::max_work_group_size>() < kGroupSize ||
      !device.has(sycl::aspect::fp16)) {
    throw std::invalid_argument("make_stream: " + device.get_info<sycl::info::device::name>() +
                                " lacks fp16, work-groups of " + std::to_string(kGroupSize) +
                                " or sub-groups of " + std::to_string(sub_group_size()));
  }
}

// On a GPU a compute unit is a vector engine, which holds about eight sub-groups.
int count_resident_groups(const sycl::device& device) {
  const auto units = static_cast<int>(device.get_info<sycl::info::device::max_compute_units>());
  return device.is_gpu() ? std::max(1, units * 8 * sub_group_size() / kGroupSize) : units;
}

// An Xe core has eight vector engines, or sixteen of the narrow ones that take sub-groups of 8.
int count_xe_cores(const sycl::device& device) {
  const auto units = static_cast<int>(device.get_info<sycl::info::device::max_compute_units>());
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  return device.is_gpu() ? std::max(1, units / (std::ranges::min(sizes) == 8 ? 16 : 8)) : units;
}

// The kernels on tiles that this device runs.
const Backend* tile_kernels_for(const sycl::device& device) {
  namespace oneapi = sycl::ext::oneapi::experimental;
  if (!device.is_gpu() || !device.has(sycl::aspect::ext_intel_matrix)) return &gpu::plain::backend;
  for (const auto& tile : device.get_info<oneapi::info::device::matrix_combinations>()) {
    const bool fits = tile.atype == oneapi::matrix::matrix_type::fp16 && tile.ksize == 16;
    if (fits && tile.max_msize >= 8 && tile.nsize == 8) return &gpu::xmx8::backend;
    if (fits && tile.max_msize >= 8 && tile.nsize == 16) return &gpu::xmx16::backend;
  }
  return &gpu::plain::backend;
}

Context context_for(const sycl::device& device, const Options& options, OneDnn* onednn) {
  const Backend* tiles = options.xmx ? tile_kernels_for(device) : &gpu::plain::backend;
  if (tiles->kernels == nullptr) tiles = &gpu::plain::backend;  // The build left them out.
  return {{"SYCL", gpu::backend.kernels, call_kernel, tiles},
          options,
          count_resident_groups(device),
          count_xe_cores(device),
          tiles != &gpu::plain::backend,
          onednn};
}

struct OwnedStream {
  OneDnn onednn;
  WaitingAllocator waiting;
  Context context;
  Stream stream;

  OwnedStream(sycl::queue& queue, Allocator& workspace, const Options& options)
      : onednn(&queue, options),
        waiting(queue, workspace),
        context(context_for(queue.get_device(), options, &onednn)),
        stream{&context, options.blocking ? &waiting : &workspace, &queue} {}
};

void rethrow_first(const sycl::exception_list& errors) {
  if (errors.size() > 0) std::rethrow_exception(*errors.begin());
}

}  // namespace

std::shared_ptr<Stream> make_stream(void* queue, Allocator& workspace, const Options& options) {
  if (queue == nullptr) throw std::invalid_argument("make_stream: the queue is null");
  return naming_errors("make_stream", [&] {
    check(queue_at(queue));
    const auto owned = std::make_shared<OwnedStream>(queue_at(queue), workspace, options);
    return std::shared_ptr<Stream>(owned, &owned->stream);
  });
}

void* cpu_queue() {
  // Never destroyed, because the SYCL runtime may shut down first.
  static auto* const queue = naming_errors("cpu_queue", [] {
    return new sycl::queue(sycl::cpu_selector_v, rethrow_first, sycl::property::queue::in_order());
  });
  return queue;
}

DeviceInfo device_of(void* queue) {
  using Architecture = sycl::ext::oneapi::experimental::info::device::architecture;
  return naming_errors("device_of", [&] {
    const sycl::device device = queue_at(queue).get_device();
    return DeviceInfo{device.get_info<sycl::info::device::name>(),
                      static_cast<std::uint64_t>(device.get_info<Architecture>())};
  });
}

}  // namespace xpufuse::xpu

namespace xpufuse::gpu {

bool has_tiles(const Stream& stream) { return stream.portable || xpu::Context::of(stream).has_xmx; }
int count_cores(const Stream& stream) { return xpu::Context::of(stream).cores; }

}  // namespace xpufuse::gpu
