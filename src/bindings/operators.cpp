// A tuple in Python stands for each struct of the C++ API, with its fields in the same order.
#include "bindings/operators.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/casters.h"
#include "xpufuse/xpufuse.h"

namespace xpufuse::bindings {
namespace {

namespace nb = nanobind;

using Index = std::int64_t;
using Pair = Conv2dGeometry::Pair;
using Shape = Conv2dProblem::Shape;
using EpilogueFields = std::tuple<Tensor, Activation, Tensor, Tensor>;
using GradFields = std::tuple<Tensor, Activation, Tensor, Tensor>;
using GeometryFields = std::tuple<Pair, Pair, Pair, Index>;
using AffineFields = std::tuple<Tensor, Tensor, Tensor>;
using ParameterFields = std::tuple<Tensor, Tensor, std::array<Tensor, 3>, Index>;

template <class Struct, class Fields>
Struct from(const Fields& fields) {
  return std::apply([](const auto&... each) { return Struct{each...}; }, fields);
}

// `counters` is empty, or has each parameter's step_on_device.
std::vector<Parameter> parameters_from(const std::vector<ParameterFields>& fields,
                                       const std::vector<Tensor>& counters) {
  std::vector<Parameter> parameters;
  parameters.reserve(fields.size());
  for (const auto& each : fields) parameters.push_back(from<Parameter>(each));
  for (std::size_t index = 0; index < counters.size(); ++index) {
    parameters.at(index).step_on_device = counters[index];
  }
  return parameters;
}

std::pair<const char*, const char*> fields_of(Plan plan) { return {plan.kernel, plan.objection}; }

template <class Kernel, class... Names>
void bind_kernel(nb::module_& module, const char* name, Kernel kernel, const Names&... names) {
  module.def(name, kernel, names..., nb::call_guard<nb::gil_scoped_release>());
}

template <class Kernel>
void bind_step(nb::module_& module, const char* name, Kernel kernel) {
  bind_kernel(module, name, kernel, nb::arg("stream"), nb::arg("parameters"), nb::arg("options"),
              nb::arg("counters") = nb::tuple());
}

void bind_epilogue(nb::module_& module) {
  module.def("plan_epilogue", [](const Stream& stream, DType dtype, Index elements) {
    return fields_of(plan_epilogue(stream, dtype, elements));
  });
  bind_kernel(
      module, "epilogue_forward",
      [](const Stream& stream, const Tensor& z, const EpilogueFields& epilogue, const Tensor& out) {
        epilogue_forward(stream, z, from<Epilogue>(epilogue), out);
      });
  bind_kernel(module, "epilogue_backward",
              [](const Stream& stream, const GradFields& grad, const std::array<Tensor, 1>& grads) {
                epilogue_backward(stream, from<EpilogueGrad>(grad), grads[0]);
              });
}

void bind_linear(nb::module_& module) {
  module.def("plan_linear", [](const Stream& stream, DType dtype, Index rows, Index in, Index out) {
    return fields_of(plan_linear(stream, {dtype, rows, in, out}));
  });
  bind_kernel(module, "linear_forward",
              [](const Stream& stream, const Tensor& x, const Tensor& weight,
                 const EpilogueFields& epilogue, const Tensor& out) {
                linear_forward(stream, x, weight, from<Epilogue>(epilogue), out);
              });
  bind_kernel(module, "linear_backward",
              [](const Stream& stream, const Tensor& x, const Tensor& weight,
                 const GradFields& grad, const std::array<Tensor, 2>& grads) {
                linear_backward(stream, x, weight, from<EpilogueGrad>(grad), grads[0], grads[1]);
              });
}

void bind_conv2d(nb::module_& module) {
  module.def(
      "plan_conv2d", [](const Stream& stream, DType dtype, const Shape& x, const Shape& weight,
                        const GeometryFields& geometry, bool channels_last) {
        return fields_of(
            plan_conv2d(stream, {dtype, x, weight, from<Conv2dGeometry>(geometry), channels_last}));
      });
  bind_kernel(
      module, "conv2d_forward",
      [](const Stream& stream, const Tensor& x, const Tensor& weight,
         const GeometryFields& geometry, const EpilogueFields& epilogue, const Tensor& out) {
        conv2d_forward(stream, x, weight, from<Conv2dGeometry>(geometry), from<Epilogue>(epilogue),
                       out);
      });
  bind_kernel(module, "conv2d_backward",
              [](const Stream& stream, const Tensor& x, const Tensor& weight,
                 const GeometryFields& geometry, const GradFields& grad,
                 const std::array<Tensor, 2>& grads) {
                conv2d_backward(stream, x, weight, from<Conv2dGeometry>(geometry),
                                from<EpilogueGrad>(grad), grads[0], grads[1]);
              });
}

void bind_group_norm(nb::module_& module) {
  module.def("plan_group_norm", [](const Stream& stream, const Tensor& x, Activation activation) {
    return fields_of(plan_group_norm(stream, x, activation));
  });
  bind_kernel(
      module, "group_norm_forward",
      [](const Stream& stream, const Tensor& x, const AffineFields& affine, Activation activation,
         const Tensor& stats, float eps, const std::array<Tensor, 1>& residual, const Tensor& out) {
        group_norm_forward(stream, {x, from<GroupNormAffine>(affine), activation, stats}, eps,
                           residual[0], out);
      });
  bind_kernel(
      module, "group_norm_backward",
      [](const Stream& stream, const Tensor& x, const AffineFields& affine, Activation activation,
         const Tensor& stats, const Tensor& grad_out, const std::array<Tensor, 4>& grads) {
        group_norm_backward(stream, {x, from<GroupNormAffine>(affine), activation, stats}, grad_out,
                            grads[0], {grads[1], grads[2], grads[3]});
      });
}

void bind_optimizers(nb::module_& module) {
  bind_step(module, "sgd_step",
            [](const Stream& stream, const std::vector<ParameterFields>& parameters,
               const std::tuple<double, double, double, double, bool, bool>& options,
               const std::vector<Tensor>& counters) {
              sgd_step(stream, parameters_from(parameters, counters), from<SgdOptions>(options));
            });
  bind_step(module, "adam_step",
            [](const Stream& stream, const std::vector<ParameterFields>& parameters,
               const std::tuple<double, double, double, double, double, bool, bool, bool>& options,
               const std::vector<Tensor>& counters) {
              adam_step(stream, parameters_from(parameters, counters), from<AdamOptions>(options));
            });
}

}  // namespace

void bind_operators(nb::module_& module) {
  // Now, because an import inside a static initialiser could deadlock with another thread.
  TorchNames::get();
  // Python caches streams until it exits, which nanobind would report as a leak.
  nb::set_leak_warnings(false);
  [[maybe_unused]] const nb::class_<Stream> stream(module, "Stream");
  bind_epilogue(module);
  bind_linear(module);
  bind_conv2d(module);
  bind_group_norm(module);
  bind_optimizers(module);
}

}  // namespace xpufuse::bindings
