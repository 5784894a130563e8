// How oneDNN computes a product: one primitive, and a reorder for each tensor that it wants in
// another layout or dtype.
#pragma once

#include <optional>
#include <vector>

#include "sycl/onednn/descriptors.h"

namespace xpufuse::xpu {

struct Step {
  dnnl::primitive primitive;
  dnnl::memory::desc scratchpad;
};

struct Argument {
  Product::Role role;
  int id;
  dnnl::memory::desc actual, wanted;
  // To `wanted` for what the primitive reads, and from it for what it writes.
  std::optional<Step> before, after;
};

struct Recipe {
  Step step;
  std::vector<Argument> arguments;
  bool finishes;  // Whether nothing of the epilogue is left to do.
};

// Throws std::runtime_error if oneDNN has no way.
Recipe choose_recipe(const dnnl::engine& engine, const Options& options, const Product& product);

}  // namespace xpufuse::xpu
