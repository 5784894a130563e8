// Argument checks whose errors name the operator, the argument and its value.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "xpufuse/epilogue.h"

namespace xpufuse {

// Such as "float32 [128, 2048]".
std::string describe(const Tensor& tensor);

// Apart from given(), rank() and broadcast_rows(), each check passes an absent tensor.
class Checks {
 public:
  Checks(std::string_view operator_name, const Stream& stream);

  [[noreturn]] void fail(const std::string& problem) const;

  void given(std::string_view name, const Tensor& tensor) const;
  void rank(std::string_view name, const Tensor& tensor, int least, int most) const;
  void dtype(std::string_view name, const Tensor& tensor, DType expected) const;
  void shape(std::string_view name, const Tensor& tensor,
             std::span<const std::int64_t> expected) const;
  void contiguous(std::string_view name, const Tensor& tensor,
                  std::initializer_list<std::int64_t> expected_shape) const;
  // Contiguous, and float32.
  void floats(std::string_view name, const Tensor& tensor,
              std::initializer_list<std::int64_t> expected_shape) const;
  // The same shape, in any dtype.
  void contiguous_like(std::string_view name, const Tensor& tensor, const Tensor& model) const;
  // The last dimension has no gaps.
  void dense_rows(std::string_view name, const Tensor& tensor) const;
  // Dense rows of `width`, which it returns expanded to one for each of the model's.
  [[nodiscard]] Tensor broadcast_rows(std::string_view name, const Tensor& tensor,
                                      const Tensor& model, std::int64_t width) const;
  // Contiguous or channels-last.
  void dense(std::string_view name, const Tensor& tensor) const;
  // The same dtype and shape.
  void similar(std::string_view name, const Tensor& tensor, const Tensor& model) const;
  // The same dtype, shape and layout.
  void alike(std::string_view name, const Tensor& tensor, const Tensor& model) const;

  void activation(Activation activation) const;
  void epilogue(const Epilogue& epilogue, const Tensor& out) const;
  void epilogue(const EpilogueGrad& grad) const;

 private:
  void booleans(std::string_view name, Booleans booleans, const Tensor& out) const;
  void operand(std::string_view name, const Tensor& operand, const Tensor& out) const;
  void steps(std::span<const Step> steps, const Tensor& out) const;

  std::string_view operator_name_;
};

}  // namespace xpufuse
