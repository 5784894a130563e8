#include "bindings/operators.h"

#include "bindings/binder.h"
#include "bindings/optimizers.h"
#include "common/backend.h"

namespace xpufuse::bindings {

XPUFUSE_FIELDS(Step, operation, first, second, operand, mask, grad_operand);
XPUFUSE_FIELDS(Epilogue, bias, activation, residual, pre_activation, steps, truths);
XPUFUSE_FIELDS(EpilogueGrad, grad_out, activation, pre_activation, grad_bias, steps);
XPUFUSE_FIELDS(Rotation, cos, sin, width, interleaved, backward);
XPUFUSE_FIELDS(LinearProblem, dtype, rows, in_features, out_features);
XPUFUSE_FIELDS(Projection, weight, bias, out);
XPUFUSE_FIELDS(ProjectionGrad, weight, grad_out, grad_weight, grad_bias);
XPUFUSE_FIELDS(Gate, gate, up, activation);
XPUFUSE_FIELDS(Conv2dGeometry, stride, padding, dilation, groups);
XPUFUSE_FIELDS(Conv2dProblem, dtype, x, weight, geometry, channels_last);
XPUFUSE_FIELDS(GroupNormAffine, weight, bias, shift);
XPUFUSE_FIELDS(GroupNorm, x, affine, activation, stats);
XPUFUSE_FIELDS(RunningStats, mean, variance, momentum);
XPUFUSE_FIELDS(BatchNorm, x, weight, bias, skip, activation, training, stats);
XPUFUSE_FIELDS(BatchNormGrads, x, weight, bias, skip);
XPUFUSE_FIELDS(RowNormProblem, dtype, rows, width, centered, has_residual);
XPUFUSE_FIELDS(RowNorm, x, weight, bias, width, centered, stats);
XPUFUSE_FIELDS(RowNormGrads, x, residual, weight, bias);
XPUFUSE_FIELDS(SoftmaxProblem, dtype, rows, width, steps);
XPUFUSE_FIELDS(Labels, values, ignore_index, reduction, smoothing);
XPUFUSE_FIELDS(Head, x, weight, bias, chunk_rows);
XPUFUSE_FIELDS(HeadGradients, x, weight, bias, grad_loss, factor);
XPUFUSE_FIELDS(Distributions, targets, ignore_index, classes, scale, softcap, temperature, stats,
               target_logits);
XPUFUSE_FIELDS(LogProbs, log_probs, entropy, mean_logits, is_top1, log_sum_sq_probs);
XPUFUSE_FIELDS(LogProbsGrads, log_probs, entropy);
XPUFUSE_FIELDS(OutputLayer, x, weight, bias, chunk_classes);
XPUFUSE_FIELDS(OutputLayerGrads, x, weight, bias);
XPUFUSE_FIELDS(AttentionOutline, dtype, sequences, heads, queries, keys, features, window, is_dense,
               bends_scores, drops, trains, learns_mask);
XPUFUSE_FIELDS(Sequences, query_starts, key_starts, context_lengths, block_tables);
XPUFUSE_FIELDS(Attention, query, key, value, mask, slopes, seed, sequences, scale, left, right,
               softcap, dropout, kept);
XPUFUSE_FIELDS(AttentionGrads, query, key, value, mask);
XPUFUSE_FIELDS(CacheWrite, tokens, cache);
XPUFUSE_FIELDS(QuantizedProblem, dtype, kind, rows, in_features, out_features, backward);
XPUFUSE_FIELDS(QuantizedMatrix, kind, rows, columns, group_size, codes, scales, zeros);
XPUFUSE_FIELDS(QuantizedLayer, weight, bias, out);
XPUFUSE_FIELDS(Adapter, hidden, up);

namespace {

std::int64_t logit_chunk_rows(const Stream& /*stream*/, const LinearProblem& problem) {
  return xpufuse::logit_chunk_rows(problem);
}

}  // namespace

void bind_operators(nb::module_& module) {
  TensorReader::get();
  PausedRecorder::stack();
  // Python caches streams until it exits, which nanobind would report as a leak.
  nb::set_leak_warnings(false);
  [[maybe_unused]] const nb::class_<Stream> stream(module, "Stream");
  module.attr("FLOAT16_GAIN") = kFloat16Gain;
  module.def("has_kernel", [](const Stream& on, std::string_view name) {
    return on.backend->find(name) != nullptr;
  });
  bind_optimizers(module);

  XPUFUSE_BIND(module, plan_epilogue, dtype, elements);
  XPUFUSE_BIND(module, plan_steps, dtype, elements, passes_saved);
  XPUFUSE_BIND(module, epilogue_forward, z, epilogue, out);
  XPUFUSE_BIND(module, epilogue_backward, grad, grad_z);
  XPUFUSE_BIND(module, plan_rotary, dtype, elements);
  XPUFUSE_BIND(module, apply_rotary, rotation, x, out);

  XPUFUSE_BIND(module, plan_linear, problem);
  XPUFUSE_BIND(module, linear_forward, x, weight, epilogue, out);
  XPUFUSE_BIND(module, linear_backward, x, weight, grad, grad_x, grad_weight);
  XPUFUSE_BIND(module, multi_linear_forward, x, projections);
  XPUFUSE_BIND(module, multi_linear_backward, x, projections, grad_x);
  XPUFUSE_BIND(module, gate_forward, gate, out);
  XPUFUSE_BIND(module, gate_backward, gate, grad_out, grad_gate, grad_up, out);
  XPUFUSE_BIND(module, gated_linear_forward, x, gate, up, activation, out);

  XPUFUSE_BIND(module, plan_conv2d, problem);
  XPUFUSE_BIND(module, conv2d_forward, x, weight, geometry, epilogue, out);
  XPUFUSE_BIND(module, conv2d_backward, x, weight, geometry, grad, grad_x, grad_weight);

  XPUFUSE_BIND(module, plan_group_norm, x, activation);
  XPUFUSE_BIND(module, group_norm_forward, norm, eps, residual, out);
  XPUFUSE_BIND(module, group_norm_backward, norm, grad_out, grad_x, grad_affine);
  XPUFUSE_BIND(module, plan_batch_norm, x, activation);
  XPUFUSE_BIND(module, batch_norm_forward, norm, running, eps, residual, out);
  XPUFUSE_BIND(module, batch_norm_backward, norm, grad_out, grads, second_grad_out);
  XPUFUSE_BIND(module, plan_row_norm, problem);
  XPUFUSE_BIND(module, row_norm_forward, norm, eps, residual, sum, out);
  XPUFUSE_BIND(module, row_norm_backward, norm, grad_out, grad_sum, grads);
  XPUFUSE_BIND(module, plan_softmax, problem);
  XPUFUSE_BIND(module, softmax_forward, x, scale, mask, out);
  XPUFUSE_BIND(module, softmax_backward, out, scale, grad_out, grad_x, grad_scores);

  XPUFUSE_BIND(module, plan_cross_entropy, dtype, rows, classes);
  XPUFUSE_BIND(module, cross_entropy_forward, logits, labels, stats, loss);
  XPUFUSE_BIND(module, cross_entropy_backward, logits, labels, stats, grad_loss, grad_logits);
  XPUFUSE_BIND(module, logit_chunk_rows, problem);
  XPUFUSE_BIND(module, plan_linear_cross_entropy, problem);
  XPUFUSE_BIND(module, linear_cross_entropy, head, labels, loss, grads);
  XPUFUSE_BIND(module, scale_gradient, source, factor, to);
  XPUFUSE_BIND(module, plan_log_probs, dtype, rows, classes);
  XPUFUSE_BIND(module, fold_logits, distributions, chunk, first_class);
  XPUFUSE_BIND(module, finish_log_probs, distributions, out);
  XPUFUSE_BIND(module, log_probs_backward, distributions, arriving, chunk, first_class);
  XPUFUSE_BIND(module, plan_linear_log_probs, problem);
  XPUFUSE_BIND(module, linear_log_probs_forward, layer, distributions, out);
  XPUFUSE_BIND(module, linear_log_probs_backward, layer, distributions, arriving, grads);

  XPUFUSE_BIND(module, plan_attention, outline);
  XPUFUSE_BIND(module, attention_forward, attention, out, stats);
  XPUFUSE_BIND(module, attention_backward, attention, out, stats, grad_out, grads);
  XPUFUSE_BIND(module, write_paged_cache, keys, values, slots);

  XPUFUSE_BIND(module, plan_quantized_linear, problem);
  XPUFUSE_BIND(module, quantized_linear_forward, x, weight, adapter, epilogue, out);
  XPUFUSE_BIND(module, quantized_linear_backward, grad_z, weight, adapter, grad_x);
  XPUFUSE_BIND(module, quantized_multi_linear, x, layers);
  XPUFUSE_BIND(module, quantized_gated_linear, x, gate, up, activation, out);
  XPUFUSE_BIND(module, dequantize, matrix, first_row, first_column, out);
}

}  // namespace xpufuse::bindings
