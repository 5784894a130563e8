#include "sycl/onednn/recipe.h"

#include <stdexcept>
#include <string_view>

#include "common/checks.h"

namespace xpufuse::xpu {
namespace {

bool needs_post_ops(const Product& product) {
  return product.activation != Activation::none || product.tensors[Product::kResidual];
}

// Best first. Widening serves devices on which oneDNN lacks a 16-bit type.
std::vector<Form> forms_of(const Product& product) {
  std::vector<DType> dtypes{product.tensors[Product::kX].dtype};
  if (dtypes[0] != DType::float32) dtypes.push_back(DType::float32);
  std::vector<Form> forms;
  for (const DType dtype : dtypes) {
    for (const bool post_ops : {true, false}) {
      if (post_ops && !needs_post_ops(product)) continue;
      forms.push_back({dtype, post_ops, false});
      if (product.pass != Pass::matmul) forms.push_back({dtype, post_ops, true});
    }
  }
  return forms;
}

// Such as "ref:any" or "ocl:ref:any": for checking results, and hundreds of times slower.
bool is_reference(const dnnl::primitive_desc& primitive) {
  const std::string_view name = primitive.impl_info_str();
  return name.starts_with("ref") || name.find(":ref") != std::string_view::npos;
}

Step step_of(const dnnl::primitive_desc_base& primitive) {
  return {dnnl::primitive(primitive.get()), primitive.scratchpad_desc()};
}

Step reorder(const dnnl::engine& engine, const dnnl::memory::desc& from,
             const dnnl::memory::desc& to) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return step_of(dnnl::reorder::primitive_desc(engine, from, engine, to, attributes));
}

Recipe recipe_of(const dnnl::engine& engine, const Product& product, const Form& form,
                 const dnnl::primitive_desc& primitive) {
  Recipe recipe{step_of(primitive), {}, form.post_ops || !needs_post_ops(product)};
  const Descriptors actual = actual_descriptors(product);
  for (int index = 0; index < Product::kRoles; ++index) {
    const auto role = static_cast<Product::Role>(index);
    if (!product.tensors[role] || (role == Product::kResidual && !form.post_ops)) continue;
    const int id = argument_id(product, role);
    Argument argument{role, id, actual[role], primitive.query_md(dnnl::query::exec_arg_md, id)};
    if (argument.actual != argument.wanted) {
      const bool is_result = role == product.result();
      if (is_result) argument.after = reorder(engine, argument.wanted, argument.actual);
      if (!is_result || product.adds_to_y) {
        argument.before = reorder(engine, argument.actual, argument.wanted);
      }
    }
    recipe.arguments.push_back(std::move(argument));
  }
  return recipe;
}

}  // namespace

Recipe choose_recipe(const dnnl::engine& engine, const Options& options, const Product& product) {
  const std::vector<Form> forms = forms_of(product);
  for (const bool accept_reference : {false, true}) {
    for (const Form& form : forms) {
      const auto primitive = describe_primitive(engine, options, product, form);
      if (primitive && primitive.scratchpad_desc().get_size() <= kMostScratchBytes &&
          (accept_reference || !is_reference(primitive))) {
        return recipe_of(engine, product, form, primitive);
      }
    }
  }
  throw std::runtime_error("oneDNN has no primitive for " + describe(product.tensors[Product::kX]) +
                           " and " + describe(product.tensors[Product::kWeight]));
}

}  // namespace xpufuse::xpu
