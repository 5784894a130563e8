#include "common/norm.h"

#include "common/backend.h"
#include "common/checks.h"
#include "xpufuse/batch_norm.h"
#include "xpufuse/group_norm.h"

namespace xpufuse {
namespace {

void check_affine(const Checks& check, const GroupNormAffine& affine, const Tensor& x) {
  check.contiguous("weight", affine.weight, {x.shape[1]});
  check.contiguous("bias", affine.bias, {x.shape[1]});
  check.contiguous("shift", affine.shift, {x.shape[0], x.shape[1]});
}

// Like x, except that in a GroupNorm it may be float32 where x is not.
void check_wide(const Checks& check, std::string_view name, const Tensor& tensor,
                const Norm& norm) {
  Tensor x = norm.x;
  if (tensor.dtype == DType::float32 && !norm.across_samples) x.dtype = DType::float32;
  check.alike(name, tensor, x);
}

// A row of `stats` has room for all of its group's biases, or for none.
std::int64_t stats_width(std::int64_t given, std::int64_t group_channels) {
  return kGroupNormStats + (given > kGroupNormStats ? group_channels : 0);
}

void check_stats(const Checks& check, const Norm& norm) {
  check.given("stats", norm.stats);
  check.dtype("stats", norm.stats, DType::float32);
  if (norm.across_samples) {
    check.contiguous("stats", norm.stats, {norm.groups, stats_width(norm.stats.shape[1], 1)});
    return;
  }
  check.rank("stats", norm.stats, 3, 3);
  if (norm.groups < 1 || norm.x.shape[1] % norm.groups != 0) {
    check.fail("x is " + describe(norm.x) + ", whose channels do not divide into " +
               std::to_string(norm.groups) + " groups");
  }
  const auto width = stats_width(norm.stats.shape[2], norm.x.shape[1] / norm.groups);
  check.contiguous("stats", norm.stats, {norm.x.shape[0], norm.groups, width});
}

void check_norm(const Checks& check, const Norm& norm) {
  check.rank("x", norm.x, 2, Tensor::kMaxRank);
  check.dense("x", norm.x);
  check.activation(norm.activation);
  check_affine(check, norm.affine, norm.x);
  check_stats(check, norm);
  check.alike("skip", norm.skip, norm.x);
}

void check_skip_has_relu(const Checks& check, const Norm& norm) {
  if (norm.skip && norm.activation != activation_named("relu")) check.fail("a skip needs relu");
}

Norm lowered(const BatchNorm& norm, const RunningStats& running = {}) {
  const GroupNorm common{norm.x, {norm.weight, norm.bias}, norm.activation, norm.stats};
  return {common, norm.x.shape[1], true, norm.training, norm.skip, running};
}

}  // namespace

void norm_forward(const Stream& stream, const Norm& norm, float eps, const Tensor& residual,
                  const Tensor& out) {
  const Checks check(norm.across_samples ? "batch_norm" : "group_norm", stream);
  check_norm(check, norm);
  check_skip_has_relu(check, norm);
  check_wide(check, "residual", residual, norm);
  if (residual && norm.skip) check.fail("there is both a skip and a residual");
  check.given("out", out);
  check_wide(check, "out", out, norm);
  if (!norm.measures || norm.running.mean || norm.running.variance) {
    check.given("running_mean", norm.running.mean);
    check.given("running_var", norm.running.variance);
    check.contiguous("running_mean", norm.running.mean, {norm.groups});
    check.contiguous("running_var", norm.running.variance, {norm.groups});
  }
  if (norm.across_samples && norm.measures && norm.x.numel() <= norm.groups) {
    check.fail("x is " + describe(norm.x) + ", but training needs two values in each channel");
  }
  if (norm.groups > 0) XPUFUSE_KERNEL(norm_forward)(stream, norm, eps, residual, out);
}

void norm_backward(const Stream& stream, const Norm& norm, const Tensor& grad_out,
                   const NormGrads& grads, const Tensor& second_grad_out) {
  const Checks check(norm.across_samples ? "batch_norm_backward" : "group_norm_backward", stream);
  check_norm(check, norm);
  if (norm.activation != Activation::none) check_skip_has_relu(check, norm);
  check.given("grad_out", grad_out);
  check_wide(check, "grad_out", grad_out, norm);
  check.alike("grad_x", grads.x, norm.x);
  check_affine(check, grads.affine, norm.x);
  if (norm.skip || grads.skip || second_grad_out) {
    check.given("skip", norm.skip);
    check.given("grad_skip", grads.skip);
    check.alike("grad_skip", grads.skip, norm.x);
    check.alike("second_grad_out", second_grad_out, norm.x);
  }
  if (second_grad_out && norm.activation != Activation::none) {
    check.fail("a second_grad_out needs forward's out as the skip, and no activation");
  }
  if (norm.groups > 0)
    XPUFUSE_KERNEL(norm_backward)(stream, norm, grad_out, grads, second_grad_out);
}

Plan plan_group_norm(const Stream& stream, const Tensor& x, Activation activation) {
  Checks("group_norm", stream).rank("x", x, 2, Tensor::kMaxRank);
  return XPUFUSE_KERNEL(plan_group_norm)(stream, x, activation);
}

void group_norm_forward(const Stream& stream, const GroupNorm& norm, float eps,
                        const Tensor& residual, const Tensor& out) {
  norm_forward(stream, {norm, norm.stats.shape[1]}, eps, residual, out);
}

void group_norm_backward(const Stream& stream, const GroupNorm& norm, const Tensor& grad_out,
                         const Tensor& grad_x, const GroupNormAffine& grad_affine) {
  norm_backward(stream, {norm, norm.stats.shape[1]}, grad_out, {grad_x, grad_affine});
}

Plan plan_batch_norm(const Stream& stream, const Tensor& x, Activation activation) {
  Checks("batch_norm", stream).rank("x", x, 2, Tensor::kMaxRank);
  return XPUFUSE_KERNEL(plan_batch_norm)(stream, x, activation);
}

void batch_norm_forward(const Stream& stream, const BatchNorm& norm, const RunningStats& running,
                        float eps, const Tensor& residual, const Tensor& out) {
  norm_forward(stream, lowered(norm, running), eps, residual, out);
}

void batch_norm_backward(const Stream& stream, const BatchNorm& norm, const Tensor& grad_out,
                         const BatchNormGrads& grads, const Tensor& second_grad_out) {
  norm_backward(stream, lowered(norm), grad_out, {grads.x, {grads.weight, grads.bias}, grads.skip},
                second_grad_out);
}

}  // namespace xpufuse
