// A weight gradient whose tiles go from registers into the optimizer's rule, and never to memory.
#include "cuda/gemm/kernel.h"
#include "cuda/gemm/split_operand.h"
#include "gpu/optim/optimizers.h"
#include "math/optimizers.h"

namespace xpufuse::cuda {
namespace {

// Only weights with few rows have narrower tiles, and they do not repay more kernels.
constexpr int kColumns = 128;
static_assert(kColumns == kWarpgroup, "each thread prefetches one row of its half of a tile");

// `output.out` is the weight. The split operand's rows are its rows.
template <class Rule>
struct SteppingMatmul : Matmul {
  // As many as fit in the registers beside the sums, to keep loads in flight.
  static constexpr int kPairsAtOnce = 32 / (1 + Rule::kMostStates);
  using Pair = std::array<float, 2>;

  Rule rule;
  int states;
  std::array<float*, 3> state;
  const float* step;

  template <class Visit>
  XPUFUSE_DEVICE void for_each_state(const Visit& visit) const {
#pragma unroll
    for (int which = 0; which < Rule::kMostStates; ++which) {
      if (which < states) visit(which);
    }
  }

  // The weight and its state travel to L2 while the tile is summed.
  XPUFUSE_DEVICE void prefetch_row(int first_column, int row) const {
    constexpr int kLineFloats = 32;
    const auto prefetch = [](const float* line) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(line)));
    };
#pragma unroll
    for (int line = 0; line < kBlock / kLineFloats; ++line) {
      const int column = first_column + line * kLineFloats;
      if (row >= output.rows || column >= output.columns) continue;
      const Index offset = row * output.pitch + column;
      prefetch(output.out + offset);
      for_each_state([&](int which) { prefetch(state[which] + offset); });
    }
  }

  template <bool kSplitFirst, std::size_t kSums>
  XPUFUSE_DEVICE void finish(int /*slice*/, int column, int first_row,
                             std::array<float, kSums>& grads) const {
    static_assert(kSplitFirst && kSums / 2 % kPairsAtOnce == 0);
    if (column >= output.columns) return;
    const Rule own = step == nullptr ? rule : rule.at_step(*step);
    const Index corner = first_row * output.pitch + column;

#pragma unroll
    for (int first = 0; first < kSums / 2; first += kPairsAtOnce) {
      const auto for_each_pair = [&](const auto& visit) {
#pragma unroll
        for (int each = 0; each < kPairsAtOnce; ++each) {
          const PairPlace place = place_of<true>(first + each);
          if (place.row < output.rows - first_row) {
            visit(each, place, corner + place.row * output.pitch);
          }
        }
      };
      std::array<Pair, kPairsAtOnce> values{};
      std::array<std::array<Pair, 3>, kPairsAtOnce> moments{};
      for_each_pair([&](int each, PairPlace /*place*/, Index offset) {
        values[each] = load(output.out + offset);
        for_each_state([&](int which) { moments[each][which] = load(state[which] + offset); });
      });
      for_each_pair([&](int each, PairPlace place, Index offset) {
        using State = math::StateInRegisters<Pair>;
        store(output.out + offset,
              {own.update(values[each][0], grads[place.left], State{moments[each], 0}),
               own.update(values[each][1], grads[place.right], State{moments[each], 1})});
        for_each_state([&](int which) { store(state[which] + offset, moments[each][which]); });
      });
    }
  }

  static XPUFUSE_DEVICE Pair load(const float* from) {
    const float2 pair = *reinterpret_cast<const float2*>(from);
    return {pair.x, pair.y};
  }
  static XPUFUSE_DEVICE void store(float* to, Pair pair) {
    *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
  }
};

}  // namespace
}  // namespace xpufuse::cuda

namespace xpufuse::gpu {

template <class Rule>
bool step_in_product(const Stream& stream, const Parameter& parameter, const Rule& rule,
                     int states) {
  using namespace cuda;
  if (!runs_hopper_kernels(stream)) return false;
  const auto& [left, right] = parameter.grad_factors;
  const View weight = View::of_matrix(parameter.value);
  const auto floats = [&](int which) { return static_cast<float*>(parameter.state[which].data); };
  const std::array state{floats(0), floats(1), floats(2)};
  const bool takes_pairs =
      weight.has_aligned_rows(2) && weight.columns.size % 2 == 0 &&
      std::ranges::all_of(state, [](const float* each) { return View::is_aligned(each, 2); });
  if (!takes_pairs || tile_columns_for(weight.rows.size) != kColumns) return false;

  // A sum in slices is complete in no one's registers.
  const auto raw_tiles = static_cast<int>(ceil_div(weight.columns.size, kTileRows));
  const auto split_tiles = static_cast<int>(ceil_div(weight.rows.size, kColumns));
  const auto blocks = static_cast<int>(ceil_div(left.shape[0], kBlock));
  const int tiles = raw_tiles * split_tiles;
  if (blocks_in_a_slice(tiles, blocks, device_of(stream).multiprocessors) < blocks) return false;

  const Prepared split = prepare(stream, View::of_matrix(left), {.transposed = true});
  const Prepared raw = prepare(stream, View::of_matrix(right), {.aligned = true});
  const Output output{.out = weight.data,
                      .rows = weight.rows.size,
                      .columns = weight.columns.size,
                      .pitch = weight.rows.inner_stride};
  const Matmul matmul{TmaOperand::of_matrix(raw.aligned), split.transposed, output,    0,
                      static_cast<unsigned>(tiles),       blocks,           raw_tiles, split_tiles};
  const auto* step = static_cast<const float*>(parameter.step_on_device.data);
  launch_job<Order::split_by_raw, kColumns>(
      stream, SteppingMatmul<Rule>{matmul, rule, states, state, step});
  return true;
}

template bool step_in_product(const Stream&, const Parameter&, const math::SgdRule&, int);
template bool step_in_product(const Stream&, const Parameter&, const math::AdamRule&, int);

}  // namespace xpufuse::gpu
