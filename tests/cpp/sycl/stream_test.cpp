// How the back end uses its queue.
#include <chrono>
#include <cstdlib>
#include <future>

#include "device.h"
#include "fixture.h"

namespace xpufuse::test {
namespace {

// The build says what it linked this program to.
std::string setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

// As PyTorch's allocator does, it takes memory back without waiting.
class DeferringAllocator final : public DeviceAllocator {
 public:
  ~DeferringAllocator() override {
    for (void* memory : released_) DeviceAllocator::release(memory);
  }
  void release(void* memory) noexcept override { released_.push_back(memory); }

 private:
  std::vector<void*> released_;
};

class SyclStream : public OperatorTest {};

TEST_P(SyclStream, NeverWaitsForTheDevice) {
  DeferringAllocator allocator;
  const auto own = xpu::make_stream(&device_queue(), allocator);
  const Activation silu = activation_named("silu");
  const auto images = [&] { return random(DType::bfloat16, {2, 8, 5, 5}, true).view; };
  const auto matrix = [&] { return random(DType::float32, {8, 8}).view; };
  const std::array m{matrix(), matrix(), matrix(), matrix(), matrix(), matrix()};
  const std::array i{images(), images(), images(), images()};
  const Tensor filters = random(DType::bfloat16, {8, 8, 1, 1}).view;
  const Tensor grad_filters = output(DType::bfloat16, {8, 8, 1, 1});
  const GroupNorm norm{i[0], {}, silu, output(DType::float32, {2, 4, kGroupNormStats})};
  const std::array parameters{Parameter{m[0], m[1], {m[2], m[3]}}};
  const auto run_everything = [&] {
    linear_forward(*own, m[0], m[1], {.activation = silu, .pre_activation = m[2]}, m[3]);
    linear_backward(*own, m[0], m[1], {m[3], silu, m[2]}, m[4], m[5]);
    conv2d_forward(*own, i[0], filters, {}, {.activation = silu}, i[1]);
    conv2d_backward(*own, i[0], filters, {}, {i[1], silu, i[2]}, i[3], grad_filters);
    group_norm_forward(*own, norm, 1e-5F, {}, i[1]);
    group_norm_backward(*own, norm, i[1], i[2], {});
    sgd_step(*own, parameters, {});
    adam_step(*own, parameters, {});
  };
  // Once first, so that compiling kernels does not count against the time limit.
  run_everything();
  device_queue().wait_and_throw();

  std::promise<void> all_queued;
  auto status = std::future_status::deferred;
  device_queue().submit([&](sycl::handler& handler) {
    handler.host_task([&] { status = all_queued.get_future().wait_for(std::chrono::minutes(1)); });
  });
  run_everything();
  all_queued.set_value();
  device_queue().wait_and_throw();
  EXPECT_EQ(status, std::future_status::ready);
}

TEST_P(SyclStream, RunsEveryKernelAtTheSubGroupSizeOfItsBuild) {
  const std::string expected = setting("SUB_GROUP_SIZE");
  if (expected.empty()) GTEST_SKIP() << "run this through ctest";
  const sycl::device device = device_queue().get_device();
  // Those on tiles have sizes of their own, and XMX's do not compile for this device.
  auto ids = sycl::get_kernel_ids();
  std::erase_if(ids, [](const sycl::kernel_id& id) {
    return std::string_view(id.get_name()).find("gpu8Launched") == std::string_view::npos;
  });
  const auto bundle = sycl::get_kernel_bundle<sycl::bundle_state::executable>(
      device_queue().get_context(), {device}, ids);
  for (const auto& id : ids) {
    using Size = sycl::info::kernel_device_specific::max_sub_group_size;
    EXPECT_EQ(std::to_string(bundle.get_kernel(id).get_info<Size>(device)), expected);
  }
  EXPECT_FALSE(ids.empty());
}

TEST_P(SyclStream, HasASanitizerThatSeesAnOverrun) {
  if (setting("SANITIZED") != "ON") GTEST_SKIP() << "this build has no sanitizer";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Tensor z = random(DType::float32, {4, 16}).view;
  const Tensor one_row_short = z.dense_like(output(DType::float32, {3, 16}).data, false);
  const auto overrun = [&] {
    epilogue_forward(stream(), z, {}, one_row_short);
    device_queue().wait();
  };
  // Of whole vectors, which are the easier accesses for it to miss.
  EXPECT_DEATH(overrun(), "out-of-bounds");
}

TEST_P(SyclStream, RefusesAQueueThatIsOutOfOrder) {
  sycl::queue unordered(device_queue().get_context(), device_queue().get_device());
  EXPECT_THROW(xpu::make_stream(&unordered, *stream().workspace), std::invalid_argument);
  EXPECT_THROW(xpu::make_stream(nullptr, *stream().workspace), std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(SyclStream);

}  // namespace
}  // namespace xpufuse::test
