#include "sycl/onednn/primitives.h"

#include <oneapi/dnnl/dnnl_sycl.hpp>
#include <stdexcept>

#include "common/workspace.h"
#include "sycl/device/lru_cache.h"
#include "sycl/onednn/recipe.h"

namespace xpufuse::xpu {
namespace {

// A layer takes three in training, and equal layers share theirs.
constexpr std::size_t kMostRecipes = 512;

// All of a product but its addresses.
std::vector<std::int64_t> key_of(const Product& product) {
  const auto& [stride, padding, dilation, groups] = product.geometry;
  std::vector<std::int64_t> key{static_cast<std::int64_t>(product.pass),
                                static_cast<std::int64_t>(product.activation),
                                static_cast<std::int64_t>(product.adds_to_y), groups};
  for (const auto& pair : {stride, padding, dilation}) key.insert(key.end(), {pair[0], pair[1]});
  for (const Tensor& tensor : product.tensors) {
    key.insert(key.end(), {tensor.rank, static_cast<std::int64_t>(tensor.dtype)});
    for (int dim = 0; dim < tensor.rank; ++dim) {
      key.insert(key.end(), {tensor.shape[dim], tensor.strides[dim]});
    }
  }
  return key;
}

Workspace<std::byte> workspace_for(const Stream& stream, const dnnl::memory::desc& descriptor) {
  const auto bytes = static_cast<std::int64_t>(descriptor.get_size());
  if (bytes > kMostScratchBytes) {
    throw std::runtime_error("oneDNN needs a buffer of " + std::to_string(bytes) +
                             " bytes, which is over 4 GB");
  }
  return {stream, bytes};
}

// Keeps the recipes that it used last.
class QueuePrimitives final : public Primitives {
 public:
  QueuePrimitives(sycl::queue& queue, const Options& options);

  bool run(const Stream& stream, const Product& product) override {
    try {
      return follow_recipe(stream, product);
    } catch (const dnnl::error& error) {
      throw std::runtime_error(std::string("oneDNN failed: ") + error.what());
    }
  }

 private:
  using Memories = std::unordered_map<int, dnnl::memory>;

  bool follow_recipe(const Stream& stream, const Product& product);
  dnnl::memory wrap(const dnnl::memory::desc& descriptor, void* data) const;
  void execute(const Stream& stream, const Step& step, Memories memories) const;

  dnnl::engine engine_;
  dnnl::stream queue_;
  Options options_;
  LruCache<std::vector<std::int64_t>, Recipe> recipes_{kMostRecipes};
};

QueuePrimitives::QueuePrimitives(sycl::queue& queue, const Options& options)
    : engine_(dnnl::sycl_interop::make_engine(queue.get_device(), queue.get_context())),
      queue_(dnnl::sycl_interop::make_stream(engine_, queue)),
      options_(options) {
  // Even on Level Zero, OpenCL's driver compiles such a kernel. Without that driver this throws
  // now, while the plans can still decline.
  const dnnl::memory::desc row({16}, dnnl::memory::data_type::f32, dnnl::memory::format_tag::a);
  const dnnl::eltwise_forward trial(
      {engine_, dnnl::prop_kind::forward_inference, dnnl::algorithm::eltwise_relu, row, row, 0.0F});
}

bool QueuePrimitives::follow_recipe(const Stream& stream, const Product& product) {
  const auto recipe =
      recipes_.get(key_of(product), [&] { return choose_recipe(engine_, options_, product); });

  std::array<Workspace<std::byte>, Product::kRoles> copies;
  Memories memories;
  for (const auto& [role, id, actual, wanted, before, after] : recipe->arguments) {
    void* data = product.tensors[role].data;
    const bool copied = before || after;
    if (copied) copies[role] = workspace_for(stream, wanted);
    memories[id] = wrap(wanted, copied ? copies[role].data() : data);
    if (before) {
      execute(stream, *before, {{DNNL_ARG_FROM, wrap(actual, data)}, {DNNL_ARG_TO, memories[id]}});
    }
  }

  execute(stream, recipe->step, memories);

  for (const auto& [role, id, actual, wanted, before, after] : recipe->arguments) {
    if (after) {
      const dnnl::memory result = wrap(actual, product.tensors[role].data);
      execute(stream, *after, {{DNNL_ARG_FROM, memories[id]}, {DNNL_ARG_TO, result}});
    }
  }
  return recipe->finishes;
}

dnnl::memory QueuePrimitives::wrap(const dnnl::memory::desc& descriptor, void* data) const {
  dnnl_memory_t memory = nullptr;
  dnnl::error::wrap_c_api(dnnl_sycl_interop_memory_create(&memory, descriptor.get(), engine_.get(),
                                                          dnnl_sycl_interop_usm, data),
                          "a tensor is not in the memory of the queue's context");
  return dnnl::memory{memory};
}

void QueuePrimitives::execute(const Stream& stream, const Step& step, Memories memories) const {
  Workspace<std::byte> scratchpad;
  if (step.scratchpad.get_size() > 0) {
    scratchpad = workspace_for(stream, step.scratchpad);
    memories[DNNL_ARG_SCRATCHPAD] = wrap(step.scratchpad, scratchpad.data());
  }
  step.primitive.execute(queue_, memories);
}

}  // namespace

void xpufuse_make_primitives(void* queue, const Options& options,
                             std::unique_ptr<Primitives>& made) {
  try {
    made = std::make_unique<QueuePrimitives>(*static_cast<sycl::queue*>(queue), options);
  } catch (const std::exception& error) {  // oneDNN's own, or SYCL's.
    throw std::runtime_error(error.what());
  }
}

}  // namespace xpufuse::xpu
