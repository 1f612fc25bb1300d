#include "fxx/python/objects/meta.h"

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

py::object example_of(const Value& value) {
  if (const TensorSpec* spec = value.tensor())
    return to_python(make_fake(*spec), hooks().FakeTensor);
  if (const c10::Scalar* number = value.number()) return to_python(c10::IValue(*number));
  if (value.items() == nullptr) return py::none();
  py::list items;
  for (const Value& item : *value.items()) items.append(example_of(item));
  return py::tuple(items);
}

}  // namespace

py::dict module_stack(const ModuleCall* innermost) {
  if (innermost == nullptr) return {};
  const ModuleCall& call = *innermost;
  py::dict stack = module_stack(call.caller.get());
  const std::string key = call.key();
  if (const auto* type = static_cast<const py::object*>(call.host_type.get())) {
    stack[py::str(key)] = py::make_tuple(call.path, *type);
  } else {
    stack[py::str("L__self__" + key)] = py::make_tuple(call.path, call.type);
  }
  return stack;
}

py::dict initial_meta(const Node& node) {
  py::dict meta;
  const py::object example = example_of(node.value);
  if (node.origin.site || !example.is_none()) meta["val"] = example;
  if (node.origin.site || node.origin.module)
    meta["nn_module_stack"] = module_stack(node.origin.module.get());
  if (node.origin.site) meta["stack_trace"] = node.origin.stack_trace();
  return meta;
}

}  // namespace fxx
