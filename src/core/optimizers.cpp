#include "core/backend.h"
#include "core/checks.h"

namespace xpufuse {
namespace {

void check_parameters(const Checks& check, std::span<const Parameter> parameters, int states) {
  for (const Parameter& parameter : parameters) {
    check.given("parameter", parameter.value);
    check.dense("parameter", parameter.value);
    check.given("grad", parameter.grad);
    check.alike("grad", parameter.grad, parameter.value);
    for (const Tensor& state : std::span(parameter.state).first(states)) {
      check.given("state", state);
      check.alike("state", state, parameter.value);
    }
    check.dtype("step_on_device", parameter.step_on_device, DType::float32);
    check.shape("step_on_device", parameter.step_on_device, {});
    if (parameter.step < 1) {
      check.fail("steps count from 1, but step is " + std::to_string(parameter.step));
    }
  }
}

}  // namespace

void sgd_step(const Stream& stream, std::span<const Parameter> parameters,
              const SgdOptions& options) {
  check_parameters(Checks("sgd", stream), parameters, options.momentum != 0 ? 1 : 0);
  stream.backend->sgd_step(stream, parameters, options);
}

void adam_step(const Stream& stream, std::span<const Parameter> parameters,
               const AdamOptions& options) {
  check_parameters(Checks("adam", stream), parameters, options.amsgrad ? 3 : 2);
  stream.backend->adam_step(stream, parameters, options);
}

}  // namespace xpufuse
