// Guards in words, for `fxx.explain`.
#include <c10/util/StringUtil.h>

#include "fxx/python/compile/guards/guards.h"

namespace fxx::compile {
namespace {

constexpr const char* kDistinct = "objects that were distinct are still distinct";

std::string qualname_of(py::handle object) {
  const py::object name = py::getattr(object, "__qualname__", py::none());
  return py::str(name.is_none() ? py::type::handle_of(object).attr("__qualname__") : name);
}

/// Never runs the user's `__repr__`.
std::string shown(py::handle value) {
  constexpr size_t kMaxLength = 60;
  if (!value) return "missing";
  PyTypeObject* type = Py_TYPE(value.ptr());
  const Kind kind = classify(type);
  if (kind == Kind::Tensor) return "a " + TensorGuard(value).describe();
  if (kind == Kind::Type || kind == Kind::Function || kind == Kind::Builtin)
    return qualname_of(value);
  if (kind == Kind::Tuple && Py_SIZE(value.ptr()) < 10) {
    std::vector<std::string> items;
    for (const py::handle item : items_of(value)) items.push_back(shown(item));
    return '(' + c10::Join(", ", items) + (items.size() == 1 ? ",)" : ")");
  }
  if (is_container(kind)) return c10::str("a ", type->tp_name, " of ", size_of(value, kind));
  if (kind != Kind::Value) return c10::str("a ", type->tp_name);
  const auto text = py::reinterpret_steal<py::object>(native_base(type)->tp_repr(value.ptr()));
  if (!text) {
    PyErr_Clear();
    return c10::str("a long ", type->tp_name);
  }
  return py::len(text) > kMaxLength
             ? std::string(py::str(text[py::slice(0, kMaxLength, 1)])) + "..."
             : std::string(py::str(text));
}

}  // namespace

class GuardText {
 public:
  explicit GuardText(const Guards& guards)
      : guards_(guards), loads_(guards.register_count_), labels_(guards.register_count_) {
    for (const auto& [reg, name] : guards.labels_) labels_[reg] = name;
    for (const Command& command : guards.commands_) {
      std::fill_n(loads_.begin() + command.out, command.width(), &command);
    }
  }

  /// Empty for a load that cannot fail.
  std::string describe(const Command& command) const {
    const std::string a = path(command.a);
    switch (command.code) {
      case Command::Weak: return path(command.out) + " exists";
      case Command::Contents:
      case Command::Length: return c10::str("len(", a, ") == ", command.number);
      case Command::Missing: return a + " is missing";
      case Command::Present: return a + " exists";
      case Command::Equal: return a + " == " + shown(command.constant);
      case Command::Address:
      case Command::Definition:
        return a + (command.constant ? " is " + shown(command.constant) : " is the same object");
      case Command::Same: return a + " is " + path(command.b);
      case Command::Type: return "type(" + a + ") is " + path(command.b);
      case Command::Specials: return a + " has the same bases and special methods";
      case Command::NotEmpty: return a + " is not empty";
      case Command::EmptyDict: return a + " is empty";
      case Command::NoAttributes: return a + " has no attributes";
      case Command::Tensor: return a + " is a " + guards_.tensors_[command.number].describe();
      case Command::Number: return a + " is any " + qualname_of(command.constant);
      case Command::Droppable: return a + " has no finalizer";
      default: return {};
    }
  }

  std::string path(Reg reg) const {
    if (labels_[reg]) return py::str(labels_[reg]);
    const Command& load = *loads_[reg];
    if (load.code == Command::Constant) return shown(load.constant);
    if (load.code == Command::Weak)
      return load.constant().is_none() ? "a deleted object" : qualname_of(load.constant());
    const std::string a = path(load.a);
    switch (load.code) {
      case Command::Lookup:
      case Command::Member:
        if (load.constant.equal(py::str("__self__")) && a.starts_with("self.") && labels_[load.a])
          return "self";
        return a + '.' + std::string(py::str(load.constant));
      case Command::Get: return a + '.' + std::string(py::str(load.constant.attr("__name__")));
      case Command::Item: return item_path(a, load.constant);
      case Command::ItemAt: return a + '[' + path(load.b) + ']';
      case Command::Index: return c10::str(a, '[', load.number, ']');
      case Command::Contents: return content_path(a, load, reg - load.out);
      case Command::Size:
        return load.number == kAllDimensions ? a + ".numel()"
                                             : c10::str(a, ".shape[", load.number, ']');
      case Command::Cached:
      case Command::Call: return call_path(a, load);
      default: return a + ".__dict__";
    }
  }

 private:
  static std::string item_path(std::string_view dict, py::handle key) {
    if (PyUnicode_CheckExact(key.ptr()) && PyUnicode_IsIdentifier(key.ptr()) != 0) {
      std::string name = py::str(key);
      if (dict.ends_with(".__globals__") || dict.ends_with(".__builtins__")) return name;
      for (const std::string_view hidden :
           {".__dict__", "._modules", "._parameters", "._buffers"}) {
        if (dict.ends_with(hidden))
          return c10::str(dict.substr(0, dict.size() - hidden.size()), '.', name);
      }
    }
    return c10::str(dict, '[', shown(key), ']');
  }

  static std::string content_path(const std::string& container, const Command& load, Reg index) {
    if (load.kind != Kind::Dict) return c10::str(container, '[', index, ']');
    return c10::str(container, index % 2 == 0 ? ".keys()[" : ".values()[", index / 2, ']');
  }

  std::string call_path(const std::string& callee, const Command& load) const {
    std::vector<std::string> arguments;
    for (const Reg reg : guards_.argument_lists_[load.number]) arguments.push_back(path(reg));
    return callee + '(' + c10::Join(", ", arguments) + ')';
  }

  const Guards& guards_;
  std::vector<const Command*> loads_;
  std::vector<py::handle> labels_;
};

std::string TensorGuard::describe() const {
  if (!is_strided) return "tensor that is not an ordinary strided one";
  const char* history = !requires_grad ? ""
                        : is_leaf      ? ", a leaf that requires grad"
                                       : ", requires grad";
  std::vector<std::string> shown(sizes.size());
  for (size_t d = 0; d < sizes.size(); ++d)
    shown[d] = varying && (*varying >> d) % 2 == 1 ? "*" : std::to_string(sizes[d]);
  return c10::str("tensor of size [", c10::Join(", ", shown), "], ",
                  varying ? "any strides" : c10::str("strides ", c10::IntArrayRef(strides)), ", ",
                  c10::getDtypeNames(dtype.toScalarType()).first, ", on ", device, history,
                  keys.has(c10::DispatchKey::ADInplaceOrView) ? "" : ", made in inference mode");
}

std::string Guards::describe_failure(size_t position, const Registers& registers) const {
  if (position == commands_.size()) return kDistinct;
  const GuardText text(*this);
  const Command& command = commands_[position];
  const std::string guard = text.describe(command);
  if (guard.empty()) return text.path(command.out) + " can be read";
  const bool shows_value = command.code != Command::Weak && command.code != Command::Specials;
  return shows_value ? guard + ", but it is " + shown(registers[command.a]) : guard;
}

std::vector<std::string> Guards::describe_all() const {
  const GuardText text(*this);
  std::vector<std::string> lines;
  for (const Command& command : commands_) {
    if (std::string line = text.describe(command); !line.empty()) lines.push_back(std::move(line));
  }
  lines.emplace_back(kDistinct);
  return lines;
}

}  // namespace fxx::compile
