#pragma once

#include "xpufuse/epilogue.h"

namespace xpufuse::cpu::XPUFUSE_ISA {

// out = epilogue(left · right). The operands may have any strides; `out` is contiguous.
void matmul(const Stream& stream, const Tensor& left, const Tensor& right, const Epilogue& epilogue,
            const Tensor& out);

}  // namespace xpufuse::cpu::XPUFUSE_ISA
