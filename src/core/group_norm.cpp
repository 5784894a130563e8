#include "core/backend.h"
#include "core/checks.h"

namespace xpufuse {
namespace {

void check_affine(const Checks& check, const GroupNormAffine& affine, const Tensor& x) {
  check.contiguous("weight", affine.weight, {x.shape[1]});
  check.contiguous("bias", affine.bias, {x.shape[1]});
  check.contiguous("shift", affine.shift, {x.shape[0], x.shape[1]});
}

// Like x, except that it may be float32 where x is not.
void check_wide(const Checks& check, std::string_view name, const Tensor& tensor, Tensor x) {
  if (tensor.dtype == DType::float32) x.dtype = DType::float32;
  check.alike(name, tensor, x);
}

void check_norm(const Checks& check, const GroupNorm& norm) {
  check.rank("x", norm.x, 2, Tensor::kMaxRank);
  check.dense("x", norm.x);
  check.activation(norm.activation);
  check_affine(check, norm.affine, norm.x);

  check.rank("stats", norm.stats, 3, 3);
  const std::int64_t groups = norm.stats.shape[1];
  if (groups < 1 || norm.x.shape[1] % groups != 0) {
    check.fail("x is " + describe(norm.x) + ", whose channels do not divide into " +
               std::to_string(groups) + " groups");
  }
  check.dtype("stats", norm.stats, DType::float32);
  check.contiguous("stats", norm.stats, {norm.x.shape[0], groups, kGroupNormStats});
}

}  // namespace

Plan plan_group_norm(const Stream& stream, const Tensor& x, Activation activation) {
  Checks("group_norm", stream).rank("x", x, 2, Tensor::kMaxRank);
  return stream.backend->plan_group_norm(stream, x, activation);
}

void group_norm_forward(const Stream& stream, const GroupNorm& norm, float eps,
                        const Tensor& residual, const Tensor& out) {
  const Checks check("group_norm", stream);
  check_norm(check, norm);
  check_wide(check, "residual", residual, norm.x);
  check.given("out", out);
  check_wide(check, "out", out, norm.x);
  stream.backend->group_norm_forward(stream, norm, eps, residual, out);
}

void group_norm_backward(const Stream& stream, const GroupNorm& norm, const Tensor& grad_out,
                         const Tensor& grad_x, const GroupNormAffine& grad_affine) {
  const Checks check("group_norm_backward", stream);
  check_norm(check, norm);
  check.given("grad_out", grad_out);
  check_wide(check, "grad_out", grad_out, norm.x);
  check.alike("grad_x", grad_x, norm.x);
  check_affine(check, grad_affine, norm.x);
  stream.backend->group_norm_backward(stream, norm, grad_out, grad_x, grad_affine);
}

}  // namespace xpufuse
