#include "fxx/shape/rule.h"

#include <c10/core/WrapDimMinimal.h>

#include <ranges>

namespace fxx {

const std::map<std::string, Rule>& rules_by_name() {
  static const auto kRules = [] {
    std::map<std::string, Rule> rules;
    for (const Rules family :
         {factory_rules(), fourier_rules(), indexing_rules(), layer_rules(), pointwise_rules(),
          product_rules(), reduction_rules(), view_rules()}) {
      for (const auto& [rule, operators] : family) {
        for (const auto& name : std::views::split(operators, ' ')) {
          rules.emplace("aten::" + std::string(name.begin(), name.end()), rule);
        }
      }
    }
    return rules;
  }();
  return kRules;
}

const c10::IValue& BoundCall::operator[](std::string_view name) const {
  static const c10::IValue none;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (schema_.arguments()[i].name() == name) return arguments_[i];
  }
  return none;
}

Sizes BoundCall::sizes(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  if (value.isNone()) return {};
  if (!value.isList()) return {value.toSymInt()};
  Sizes result;
  for (const c10::IValue& item : value.toListRef()) result.push_back(item.toSymInt());
  return result;
}

int64_t BoundCall::dim(std::string_view name) const {
  return c10::maybe_wrap_dim((*this)[name].toInt(), self().dim());
}

at::Tensor fresh(const at::Tensor& like, c10::SymIntArrayRef sizes,
                 std::optional<c10::ScalarType> dtype, c10::MemoryFormat format) {
  return fresh_strided(like, sizes, dense_strides(sizes, format), dtype);
}

at::Tensor fresh_strided(const at::Tensor& like, c10::SymIntArrayRef sizes, Sizes strides,
                         std::optional<c10::ScalarType> dtype) {
  return make_fake(
      {Sizes(sizes), std::move(strides), 0, dtype.value_or(like.scalar_type()), like.device()});
}

c10::MemoryFormat suggested_format(const at::Tensor& tensor) {
  return typical(tensor).suggest_memory_format();
}

}  // namespace fxx
