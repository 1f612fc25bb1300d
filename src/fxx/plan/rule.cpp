#include "fxx/plan/rule.h"

namespace fxx::plan {

const Rule* Rules::find(const Operator& op) {
  static const Rules all = [] {
    Rules rules;
    for (const auto add : {add_pointwise_rules, add_row_rules, add_movement_rules,
                           add_product_rules, add_image_rules})
      add(rules);
    return rules;
  }();
  const auto found = all.rules_.find(op.path());
  return found != all.rules_.end() ? &found->second : nullptr;
}

void Rules::add(std::initializer_list<std::string_view> names, const Rule& rule,
                std::string_view space) {
  for (const std::string_view name : names) {
    const bool has_overload = name.find('.') != std::string_view::npos;
    rules_.emplace(c10::str(space, '.', name, has_overload ? "" : ".default"), rule);
  }
}

}  // namespace fxx::plan
