#include "fxx/python/model/module_tree.h"

#include <algorithm>
#include <array>
#include <span>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"

namespace fxx {
namespace {

py::object attribute(py::handle module, py::handle name) {
  const py::handle usual = own_attribute(module, name);
  return usual ? borrow(usual) : module.attr(name);
}

/// A TorchScript module has objects that only resemble dicts.
py::dict members(py::handle module, py::handle kind) {
  const py::object found = attribute(module, kind);
  return PyDict_Check(found.ptr()) ? borrow<py::dict>(found) : py::dict(found.attr("items")());
}

std::string join(const std::string& path, py::handle name) {
  const auto text = name.cast<std::string_view>();
  std::string joined;
  joined.reserve(path.size() + text.size() + 1);
  return joined.append(path).append(path.empty() ? "" : ".").append(text);
}

}  // namespace

bool has_hooks(py::handle module, HookKind kind) {
  static const std::array tables = {interned("_forward_hooks"), interned("_forward_pre_hooks"),
                                    interned("_backward_hooks"), interned("_backward_pre_hooks")};
  return std::ranges::any_of(
      std::span(tables).last(kind == HookKind::Any ? 4 : 2),
      [&](py::handle table) { return py::len(attribute(module, table)) > 0; });
}

bool has_global_hooks() {
  static const py::handle scope = import_forever("torch.nn.modules.module", "__dict__");
  return std::ranges::any_of(items_of(hooks().GLOBAL_HOOKS),
                             [](py::handle name) { return py::len(scope[name]) > 0; });
}

ModuleTree::ModuleTree(py::handle root) {
  static const py::handle children = interned("_modules");
  static const py::handle parameters = interned("_parameters");
  static const py::handle buffers = interned("_buffers");
  static const py::handle transient = interned("_non_persistent_buffers_set");

  std::vector<std::pair<Module, size_t>> todo = {{{"", borrow(root)}, 0}};
  std::vector<PyObject*> ancestors;
  while (!todo.empty()) {
    auto [next, depth] = std::move(todo.back());
    todo.pop_back();
    ancestors.resize(depth);
    if (std::ranges::count(ancestors, next.object.ptr()) > 0) continue;  // A link to a parent.
    ancestors.push_back(next.object.ptr());
    const Module& module = modules.emplace_back(std::move(next));

    for (const InputKind kind : {InputKind::Parameter, InputKind::Buffer}) {
      const bool is_buffer = kind == InputKind::Buffer;
      for (const auto [name, value] : members(module.object, is_buffer ? buffers : parameters)) {
        if (!is_tensor(value)) continue;
        const bool persistent =
            !is_buffer ||
            PySequence_Contains(attribute(module.object, transient).ptr(), name.ptr()) != 1;
        tensors.push_back({kind, persistent, join(module.path, name), borrow(value)});
      }
    }
    const auto siblings = std::ssize(todo);
    for (const auto [name, child] : members(module.object, children)) {
      if (!child.is_none()) todo.push_back({{join(module.path, name), borrow(child)}, depth + 1});
    }
    std::reverse(todo.begin() + siblings, todo.end());
  }
}

}  // namespace fxx
