// How a pass on the matrix tiles divides its work. A work-group keeps some rows of one side in
// local memory, a few tiles of them for each sub-group, and the other side's tokens pass through in
// steps.
#pragma once

#include <algorithm>
#include <type_traits>

#include "gpu/attention/attention.h"
#include "gpu/tiles.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// Local memory has two steps: one in use, and one on its way.
inline constexpr int kStages = 2;

// The tiles are a sub-group's.
template <int kSubGroupCount, int kOwnTileCount, int kStepTileCount>
struct Tiling {
  static constexpr int kSubGroups = kSubGroupCount;
  static constexpr int kOwnTiles = kOwnTileCount;
  static constexpr int kStepTiles = kStepTileCount;

  static constexpr int kItems = kSubGroups * kSubGroupSize;
  static constexpr int kRowsOfSubGroup = kOwnTiles * kTileRows;
  static constexpr int kOwnRows = kSubGroups * kRowsOfSubGroup;
  static constexpr int kStep = kStepTiles * kTileSide;
  static constexpr int kOwnOfItem = kOwnTiles * kRowsOfItem;
  static constexpr int kOthersOfItem = kStepTiles * kColumnsOfItem;
  static_assert(kOwnRows <= kItems && kStep <= kItems);

  // The work-item's own row r, among the work-group's.
  static XPUFUSE_DEVICE int own_row(const WorkGroup& group, int r) {
    return group.sub_group() * kRowsOfSubGroup + r / kRowsOfItem * kTileRows +
           tile_row(group, r % kRowsOfItem);
  }

  // Its other token j, among the step's.
  static XPUFUSE_DEVICE int other_row(const WorkGroup& group, int j) {
    return j / kColumnsOfItem * kTileSide + tile_column(group, j % kColumnsOfItem);
  }
};

// Where a lane has a whole row of each tile, its registers hold no more than this.
using LeanTiling = Tiling<64 / kTileRows, 1, 1>;
template <class Wanted>
using IfRegistersAllow = std::conditional_t<kLanesInRow == 1, LeanTiling, Wanted>;

// A row for each of some heads of each token. The query heads of one key head then share its keys.
struct OwnRows {
  TokenRange tokens;
  int first_head;
  int heads;

  [[nodiscard]] XPUFUSE_DEVICE int count() const { return tokens.size() * heads; }
  [[nodiscard]] XPUFUSE_DEVICE int token(int row) const { return tokens.first + row / heads; }
  [[nodiscard]] XPUFUSE_DEVICE int head(int row) const { return first_head + row % heads; }
};

// How the rows of a side are dealt out to work-groups.
struct Packing {
  int heads;      // Of a work-group.
  int tokens;     // Likewise, at most.
  int head_sets;  // Work-groups for the same tokens.

  static Packing of(const AttentionProblem& problem, Side side, int rows) {
    if (side == Side::keys) return {1, rows, problem.key_heads};
    int heads = std::clamp(problem.group, 1, rows);
    while (problem.group % heads != 0) --heads;
    return {heads, rows / heads, problem.heads / heads};
  }

  [[nodiscard]] XPUFUSE_DEVICE OwnRows rows(TokenRange range, int head_set) const {
    return {range, head_set * heads, heads};
  }

  // Queries run backwards: causal ones late in a sequence have the most work.
  [[nodiscard]] XPUFUSE_DEVICE SequenceTile tile(const AttentionProblem& problem, Side side,
                                                 Index number) const {
    if (side == Side::queries) number = problem.tiles(side, tokens) - 1 - number;
    return problem.tile(side, tokens, number);
  }
};

// Consecutive tokens of the other side, and the stage of local memory that has them.
struct Step {
  int head;
  int first;
  int stage;
};

// run_parked(), but every GPU is short of registers here, and so has its task in local memory.
template <class Kernel>
XPUFUSE_DEVICE void run_with_local_task(const WorkGroup& group, const Kernel& arguments) {
  constexpr int kAt = Kernel::kLocalFloats - kParkedFloats;
  const Kernel& kernel = parked<kParkedFloats - kTaskFloats>(group, arguments, kAt + kTaskFloats);
  const auto task = kernel.task_of(group);
  static_assert(sizeof(task) <= kTaskFloats * sizeof(float));
  if (task.rows.tokens.is_empty()) return;
  auto* copy = reinterpret_cast<std::remove_const_t<decltype(task)>*>(group.local() + kAt);
  if (group.item() == 0) *copy = task;
  group.barrier();
  kernel.run(group, *copy);
}

// Calls launch(dtype, width) with the constants of the instantiation that takes the problem.
template <class Launch>
void with_dtype_and_width(const AttentionProblem& problem, const Launch& launch) {
  const auto with_width = [&](auto dtype) {
    if (std::max(problem.features, problem.value_features) <= kMostFeaturesOnTiles / 2) {
      launch(dtype, std::integral_constant<int, kMostFeaturesOnTiles / 2>{});
    } else {
      launch(dtype, std::integral_constant<int, kMostFeaturesOnTiles>{});
    }
  };
  if (problem.dtype == DType::float16) {
    with_width(std::integral_constant<DType, DType::float16>{});
  } else {
    with_width(std::integral_constant<DType, DType::bfloat16>{});
  }
}

}  // namespace xpufuse::gpu::XPUFUSE_TILES
