#include "fxx/python/objects/module_effects.h"

#include "fxx/ir/words.h"
#include "fxx/python/model/module_tree.h"
#include "fxx/python/objects/attributes.h"

namespace fxx {
namespace {

constexpr Words kMayReturnInput("Identity Flatten Unflatten");
constexpr Words kRandomInTraining("RReLU MultiheadAttention RNN LSTM GRU");

bool is_on(py::handle module, const char* flag) {
  return own_attribute(module, py::str(flag)).ptr() == Py_True;
}

/// Only torch's own layers without children or hooks are understood.
Effects effects_of_module(py::handle module) {
  if (!module || !is_module(module)) return {};
  const py::handle type = py::type::handle_of(module);
  const std::string_view name = as_type(type)->tp_name;
  const bool is_dropout = name.find("Dropout") != std::string_view::npos;
  const bool has_hook = has_hooks(module, HookKind::Any);
  const bool training = is_on(module, "training");
  Effects effects{
      .known = !has_hook &&
               std::string(py::str(type.attr("__module__"))).starts_with("torch.nn.modules."),
      .writes = is_on(module, "inplace"),
      .random = training && (is_dropout || kRandomInTraining.contains(name)),
      .ordered = has_hook || (training && is_on(module, "track_running_stats")) ||
                 is_on(module, "_is_impure") ||
                 py::getattr(type, "_is_impure", py::none()).ptr() == Py_True};
  bool is_first = true;
  for (const py::handle child : module.attr("_modules").attr("values")()) {
    const Effects part = effects_of_module(child);
    effects.known = false;
    effects.writes = effects.writes || (std::exchange(is_first, false) && part.writes);
    effects.random = effects.random || part.random;
    effects.ordered = effects.ordered || part.ordered;
  }
  if (effects.known && !effects.writes && !is_dropout && !kMayReturnInput.contains(name))
    effects.result = Effects::Result::Fresh;
  return effects;
}

}  // namespace

EffectAnalysis effects_in(py::object root) {
  return EffectAnalysis(
      [root = std::move(root),
       known = ska::flat_hash_map<std::string, Effects>()](const Node& node) mutable {
        if (known.count(node.path()) == 0)
          known[node.path()] = effects_of_module(find_attribute(root, node.path()));
        return known[node.path()];
      });
}

}  // namespace fxx
