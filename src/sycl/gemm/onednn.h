// oneDNN on one queue. It is optional, so this loads it if it can, and otherwise knows why not.
#pragma once

#include <memory>
#include <string>

#include "sycl/onednn/primitives.h"

namespace xpufuse::xpu {

class OneDnn {
 public:
  OneDnn(void* queue, const Options& options);

  // Null if oneDNN works on this queue.
  [[nodiscard]] const char* objection() const { return primitives_ ? nullptr : objection_.c_str(); }

  // Throws std::runtime_error with the objection, if there is one.
  [[nodiscard]] Primitives& primitives() const;

 private:
  std::unique_ptr<Primitives> primitives_;
  std::string objection_;
};

}  // namespace xpufuse::xpu
