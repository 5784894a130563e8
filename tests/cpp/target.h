// The operator tests are written once, and run on each target that a back end's test program lists.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "xpufuse/xpufuse.h"

namespace xpufuse::test {

using Index = std::int64_t;
using Values = std::vector<double>;

struct Target {
  std::string name;
  // Its workspace allocator also supplies the tests' tensors, each a block of its own, so that a
  // sanitizer sees any overrun.
  Stream stream;
  // Copies to or from such memory, after all work on the stream.
  std::function<void(void* to, const void* from, std::size_t bytes)> copy;

  friend std::ostream& operator<<(std::ostream& out, const Target& target) {
    return out << target.name;
  }
};

std::vector<Target> targets();

}  // namespace xpufuse::test
