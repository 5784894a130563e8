// Draws attention's dropout mask on the CPU from the numbers that PyTorch would draw it from.
#pragma once

#include <array>
#include <cstdint>

namespace xpufuse::cpu {

// The state of an MT19937.
struct Twister {
  static constexpr int kWords = 624;
  std::array<std::uint32_t, kWords> words{};
  int used = kWords;  // How many of them have been drawn.
};

// Fills `kept`, which is contiguous and laid out as Attention's. Each key in turn takes two
// numbers, the high half first, and survives if their low 53 bits make a fraction below `keep`.
void draw_dropout_mask(Twister& twister, double keep, std::int64_t rows, std::int64_t keys,
                       std::uint32_t* kept);

}  // namespace xpufuse::cpu
