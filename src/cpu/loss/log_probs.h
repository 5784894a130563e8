// The passes over one row of a chunk of logits.
#pragma once

#include <string_view>
#include <vector>

#include "common/log_probs.h"
#include "cpu/device/elements.h"

namespace xpufuse::cpu::XPUFUSE_ISA {

// The rows that are not ignored. Throws std::invalid_argument for a target that is no class.
std::vector<Index> used_rows(std::string_view operator_name, const Distributions& distributions);

struct ChunkRow {
  Index row;
  Elements logits;
  Index first_class, size;

  void fold(const TargetRows& rows) const;
  void turn_into_gradient(const TargetRows& rows) const;
};

}  // namespace xpufuse::cpu::XPUFUSE_ISA
