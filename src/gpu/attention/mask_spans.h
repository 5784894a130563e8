// Most masks show each token one run of the other side's: padding, causality, documents, windows.
// One pass over the mask finds those runs, and attention then treats them as it does a window.
#pragma once

#include "common/attention_problem.h"
#include "common/workspace.h"

namespace xpufuse::gpu {

struct MaskSpan {
  TokenRange shown;  // From the first token that the mask does not hide to the last.
  int is_clear;      // Whether it adds zero to all of those.
};

// For each token of one side, unless `data` is null.
struct MaskSpans {
  MaskSpan* data = nullptr;
  int batch_stride = 0;
  int token_stride = 0;

  [[nodiscard, gnu::always_inline]] constexpr const MaskSpan& at(int batch, int token) const {
    return data[std::int64_t{batch} * batch_stride + std::int64_t{token} * token_stride];
  }
};

// They lie in `memory`. There are none unless the heads share a mask, which repays the pass.
MaskSpans find_mask_spans(const Stream& stream, const AttentionProblem& problem, Side side,
                          Workspace<MaskSpan>& memory);

}  // namespace xpufuse::gpu
