// A back end with one operator, which declines all the others.
#include "common/backend.h"

#include "target.h"

namespace xpufuse::test::backend_test {
namespace {

constinit Backend backend{.name = "partial"};

Plan plan_softmax(const Stream& /*stream*/, const SoftmaxProblem& problem) {
  return {"copy", problem.rows < 8 ? kTooSmall : nullptr};
}
XPUFUSE_REGISTER(plan_softmax);

void softmax_forward(const Stream& /*stream*/, const Tensor& x, float scale, const Tensor& /*mask*/,
                     const Tensor& out) {
  *static_cast<float*>(out.data) = *static_cast<float*>(x.data) * scale;
}
XPUFUSE_REGISTER(softmax_forward);

class PartialBackend : public testing::Test, private Allocator {
 protected:
  float input = 3;
  float result = 0;
  Tensor x = Tensor::contiguous(&input, DType::float32, {1, 1});
  Tensor out = Tensor::contiguous(&result, DType::float32, {1, 1});
  Stream stream{.backend = &backend, .workspace = this};

 private:
  void* allocate(std::size_t /*bytes*/) override { throw std::bad_alloc(); }
  void release(void* /*memory*/) noexcept override {}
};

TEST_F(PartialBackend, RunsWhatItHasEvenWhereThatDoesNotPay) {
  const Plan plan = xpufuse::plan_softmax(stream, {DType::float32, 1, 1, 1});
  EXPECT_STREQ(plan.kernel, "copy");
  EXPECT_STREQ(plan.objection, kTooSmall);
  xpufuse::softmax_forward(stream, x, 2, {}, out);
  EXPECT_EQ(result, 6);
}

TEST_F(PartialBackend, PlansNoKernelForWhatItLacks) {
  for (const Plan plan :
       {plan_linear(stream, {DType::float32, 1, 1, 1}), plan_rotary(stream, DType::float32, 8),
        plan_linear_cross_entropy(stream, {DType::float32, 1, 1, 1})}) {
    EXPECT_EQ(plan.kernel, nullptr);
    EXPECT_STREQ(plan.objection, "the back end has no kernel for this operator");
  }
}

TEST_F(PartialBackend, NamesWhatItLacksAndWritesNothing) {
  try {
    softmax_backward(stream, x, 1, x, out, {});
    ADD_FAILURE() << "nothing was thrown";
  } catch (const std::invalid_argument& error) {
    EXPECT_STREQ(error.what(),
                 "softmax_backward: the partial back end has no kernel for this operator");
  }
  EXPECT_THROW(linear_forward(stream, x, x, {}, out), std::invalid_argument);
  EXPECT_EQ(result, 0);
}

TEST_F(PartialBackend, MayHaveNothingAtAll) {
  const Backend empty;
  stream.backend = &empty;
  EXPECT_EQ(xpufuse::plan_softmax(stream, {DType::float32, 1, 1, 1}).kernel, nullptr);
  EXPECT_THROW(xpufuse::softmax_forward(stream, x, 2, {}, out), std::invalid_argument);
}

TEST_F(PartialBackend, LeavesEachCallToItsWrapper) {
  Backend wrapped = backend;
  wrapped.wrapper = [](const Stream&, const char* kernel, Backend::Closure call, const void* data) {
    call(data);
    throw std::runtime_error(kernel);
  };
  stream.backend = &wrapped;
  EXPECT_THROW(xpufuse::softmax_forward(stream, x, 2, {}, out), std::runtime_error);
  EXPECT_EQ(result, 6);
}

}  // namespace
}  // namespace xpufuse::test::backend_test
