#include "fxx/python/compile/guards/guards.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/guards/torch_state.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/cpython/objects.h"
#include "fxx/record/listener.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx::compile {
namespace {

bool is_special(py::handle name) {
  if (!PyUnicode_CheckExact(name.ptr()) || !PyUnicode_IS_COMPACT_ASCII(name.ptr())) return false;
  const std::string_view text(static_cast<const char*>(PyUnicode_DATA(name.ptr())),
                              PyUnicode_GET_LENGTH(name.ptr()));
  return text.starts_with("__") && text.ends_with("__");
}

/// A weak reference gives its object when called.
py::object referent(const py::object& weak) { return own(PyObject_CallNoArgs(weak.ptr())); }

bool load_contents(const Command& command, const py::object& container, py::object* out) {
  if (size_of(container, command.kind) != command.number) return false;
  if (command.kind == Kind::Tuple || command.kind == Kind::List) {
    for (const py::handle item : items_of(container)) *out++ = borrow(item);
    return true;
  }
  Objects contents = contents_of(container, command.kind);
  if (std::ssize(contents) != command.number * (command.kind == Kind::Dict ? 2 : 1)) return false;
  std::ranges::move(contents, out);
  return true;
}

py::handle find_item(const Command& command, const py::object& dict) {
  const uint64_t version = dict_version(dict);
  if (version == 0 || version != command.version) {
    command.found = dict_entry(dict, command.constant).ptr();
    command.version = version;
  }
  return static_cast<PyObject*>(command.found);
}

py::object get_unseen(const py::object& descriptor, const py::object& object) {
  const FunctionStateGuard unseen(at::impl::ALL_DISABLED);
  return own(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), object.ptr(), nullptr));
}

void prefetch(const Command& command) {
  constexpr size_t kCacheLine = 64;
  const auto* object = static_cast<const std::byte*>(command.found);
  if (object == nullptr) return;
  const size_t bytes = command.code == Command::Tensor ? sizeof(c10::TensorImpl) : kCacheLine / 2;
  for (size_t offset = 0; offset <= bytes; offset += kCacheLine / 2)
    __builtin_prefetch(object + offset);
}

int kind_of_tangent(const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  const at::Tensor& tangent = tensor._fw_grad(0);
  if (!tangent.defined()) return -1;
  return (2 * static_cast<int>(tangent.scalar_type())) + (tangent.requires_grad() ? 1 : 0);
}

bool is_droppable(const py::object& object, bool parts_only) {
  const auto is_owned = [](py::handle part) { return Py_REFCNT(part.ptr()) == 1; };
  return parts_only ? !has_part_that_dies_visibly(object, is_owned)
                    : !object || is_atom(object) || !dies_visibly(object, is_owned);
}

bool is_or_holds(py::handle whole, py::handle part) {
  return whole.is(part) ||
         (PyTuple_Check(whole.ptr()) &&
          std::ranges::any_of(items_of(whole), [&](py::handle i) { return is_or_holds(i, part); }));
}

bool has_no_attributes(const py::object& object) {
  PyObject* const* dict = _PyObject_GetDictPtr(object.ptr());
  return dict == nullptr || *dict == nullptr || PyDict_GET_SIZE(*dict) == 0;
}

}  // namespace

TensorGuard::TensorGuard(py::handle tensor, std::optional<Dimensions> varying)
    : keys(as_tensor(tensor).key_set()),
      dtype(as_tensor(tensor).dtype()),
      device(as_tensor(tensor).device()),
      requires_grad(as_tensor(tensor).requires_grad()),
      is_leaf(as_tensor(tensor).is_leaf()),
      is_strided((is_plain(as_tensor(tensor)) && !is_fake(as_tensor(tensor))) ||
                 has_python_dispatch(as_tensor(tensor))),
      varying(varying) {
  if (!is_strided) return;
  if (TorchState::has_dual_level()) tangent = kind_of_tangent(as_tensor(tensor));
  sizes.append(as_tensor(tensor).sizes().begin(), as_tensor(tensor).sizes().end());
  strides.append(as_tensor(tensor).strides().begin(), as_tensor(tensor).strides().end());
}

bool TensorGuard::matches(py::handle tensor) const {
  const at::Tensor& given = as_tensor(tensor);
  if (given.key_set() != keys) return false;
  if (!is_strided) return true;
  if (given.dtype() != dtype || given.device() != device ||
      given.requires_grad() != requires_grad || (requires_grad && given.is_leaf() != is_leaf)) {
    return false;
  }
  if (tangent && kind_of_tangent(given) != tangent) return false;
  const c10::IntArrayRef now = given.sizes();
  if (!varying)
    return now == c10::IntArrayRef(sizes) && given.strides() == c10::IntArrayRef(strides);
  if (now.size() != sizes.size()) return false;
  for (size_t d = 0; d < now.size(); ++d) {
    if (now[d] != sizes[d] && (*varying >> d) % 2 == 0) return false;
  }
  return true;
}

uint64_t digest_specials(py::handle type, const std::function<void(py::handle, py::handle)>& each) {
  const auto address = [](py::handle object) { return reinterpret_cast<uintptr_t>(object.ptr()); };
  uint64_t digest = as_type(type)->tp_flags & (Py_TPFLAGS_SEQUENCE | Py_TPFLAGS_MAPPING);
  for (const py::handle base : items_of(as_type(type)->tp_mro)) {
    digest = c10::twang_mix64(digest + address(base));
    if (is_immutable_type(base)) continue;
    for (const auto [name, value] : borrow<py::dict>(as_type(base)->tp_dict)) {
      // `copyreg` and `type` cache a list and a dict here, which are read as any attribute is.
      if (!is_special(name) || PyList_CheckExact(value.ptr()) || PyDict_CheckExact(value.ptr()))
        continue;
      digest = c10::twang_mix64(c10::twang_mix64(digest + address(name)) + address(value));
      if (each) each(name, value);
    }
  }
  return digest;
}

void Guards::name(Reg reg, Path path, py::object label) {
  paths_[reg] = path;
  labels_.emplace_back(reg, std::move(label));
}

Path Guards::path_of(const Command& load) const {
  const py::handle key = load.constant;
  const uint64_t word =
      key && is_atom(key) ? py::hash(key) : reinterpret_cast<uintptr_t>(key.ptr());
  switch (load.code) {
    case Command::Constant: return Path().child(word);
    case Command::Weak:
      return Path().child(reinterpret_cast<uintptr_t>(referent(load.constant).ptr()));
    case Command::ItemAt: return paths_[load.a].child(paths_[load.b].hash);
    case Command::Cached:
    case Command::Call: {
      Path path = paths_[load.a];
      for (const Reg argument : argument_lists_[load.number])
        path = path.child(paths_[argument].hash);
      return path;
    }
    default: return paths_[load.a].child(word + (load.number * 64) + load.code);
  }
}

Reg Guards::load(Command command) {
  command.out = register_count_;
  const bool several = command.code == Command::Contents;
  register_count_ += command.width();
  paths_.resize(register_count_);
  for (Reg reg = command.out; reg < register_count_; ++reg)
    paths_[reg] = several ? paths_[command.a].child(reg - command.out) : path_of(command);
  return commands_.emplace_back(std::move(command)).out;
}

Reg Guards::load_call(Reg callee, std::vector<Reg> arguments, py::object keywords,
                      Command::Code code) {
  argument_lists_.push_back(std::move(arguments));
  return load({.code = code,
               .a = callee,
               .number = std::ssize(argument_lists_) - 1,
               .constant = std::move(keywords)});
}

void Guards::check_tensor(Reg reg, TensorGuard guard) {
  check({.code = Command::Tensor, .a = reg, .number = std::ssize(tensors_)});
  tensors_.push_back(std::move(guard));
}

void Guards::check_number(Reg reg, py::handle example) {
  check({.code = Command::Number, .a = reg, .constant = borrow(py::type::handle_of(example))});
}

void Guards::check_specials(Reg reg, uint64_t digest) {
  check({.code = Command::Specials, .a = reg, .number = std::ssize(specials_)});
  specials_.push_back({digest});
}

void Guards::check_distinct(Reg reg, py::handle object) {
  distinct_.emplace_back(reg, object.ptr());
}

void Guards::check_identity(py::handle constant) {
  for (Command& command : commands_) {
    if (command.code != Command::Equal || !is_or_holds(command.constant, constant)) continue;
    command.code = Command::Address;
    command.number = address_of(command.constant.ptr());
  }
}

void Guards::find_updates(c10::function_ref<bool(const Command&)> is_written) {
  std::vector<bool> holds_tensor(register_count_);
  for (size_t i = commands_.size(); i-- > 0;) {
    const Command& command = commands_[i];
    if (command.code == Command::Tensor) holds_tensor[command.a] = true;
    const bool is_only_dropped = i + 1 < commands_.size() && command.width() == 1 &&
                                 commands_[i + 1].code == Command::Droppable &&
                                 commands_[i + 1].number == 0;
    if (is_only_dropped || !is_written(command)) continue;
    updates_.push_back(i);
    has_atomic_updates_ |= command.width() != 1 || !holds_tensor[command.out];
  }
}

py::object Guards::call(const Command& command, const py::object* registers) const {
  c10::SmallVector<PyObject*, 8> arguments;
  for (const Reg reg : argument_lists_[command.number]) arguments.push_back(registers[reg].ptr());
  if (command.code == Command::Cached)
    return peek_lru_cache(registers[command.a], {arguments.data(), arguments.size()},
                          command.constant);
  const size_t keywords = command.constant ? PyTuple_GET_SIZE(command.constant.ptr()) : 0;
  return own(PyObject_Vectorcall(registers[command.a].ptr(), arguments.data(),
                                 arguments.size() - keywords, command.constant.ptr()));
}

C10_ALWAYS_INLINE bool Guards::run(const Command& command, py::object* registers) const {
  const py::object& a = registers[command.a];
  const py::object& constant = command.constant;
  const auto load = [&](py::object value) {
    command.found = value.ptr();
    registers[command.out] = std::move(value);
    return true;
  };
  switch (command.code) {
    case Command::Constant: return load(constant);
    case Command::Weak: return load(referent(constant)) && !registers[command.out].is_none();
    case Command::Lookup: return load(borrow(_PyType_Lookup(as_type(a), constant.ptr())));
    case Command::ClassDict: return load(borrow(as_type(a)->tp_dict));
    case Command::InstanceDict: return load(own(PyObject_GenericGetDict(a.ptr(), nullptr)));
    case Command::Item: return load(borrow(find_item(command, a)));
    case Command::ItemAt: return load(borrow(dict_entry(a, registers[command.b])));
    case Command::Index: return load(borrow(list_entry(a, command.number)));
    case Command::Contents: return load_contents(command, a, registers + command.out);
    case Command::Member: return load(borrow(member_at(a, command.number)));
    case Command::Get: return load(get_unseen(constant, a));
    case Command::Size:
      return load(py::int_(command.number == kAllDimensions ? as_tensor(a).numel()
                                                            : as_tensor(a).size(command.number)));
    case Command::Call: return load(call(command, registers));
    case Command::Cached: return load(call(command, registers)) && registers[command.out];

    case Command::Missing: return !a;
    case Command::Present: return static_cast<bool>(a);
    case Command::Equal: return a.is(constant) || (a && same_value(a, constant));
    case Command::Address: return reinterpret_cast<intptr_t>(a.ptr()) == command.number;
    case Command::Same: return a.is(registers[command.b]);
    case Command::Type: return a && Py_TYPE(a.ptr()) == as_type(registers[command.b]);
    case Command::Specials: {
      const auto& [digest, version] = specials_[command.number];
      if (version != 0 && version == as_type(a)->tp_version_tag) return true;
      if (digest_specials(a) != digest) return false;
      version = as_type(a)->tp_version_tag;
      return true;
    }
    case Command::Definition:
      return a && PyCFunction_Check(a.ptr()) &&
             reinterpret_cast<intptr_t>(reinterpret_cast<PyCFunctionObject*>(a.ptr())->m_ml) ==
                 command.number;
    case Command::Length: return size_of(a, command.kind) == command.number;
    case Command::NotEmpty: return size_of(a, command.kind) > 0;
    case Command::EmptyDict:
      return a && (PyODict_CheckExact(a.ptr()) || PyDict_CheckExact(a.ptr())) &&
             PyDict_GET_SIZE(a.ptr()) == 0;
    case Command::NoAttributes: return has_no_attributes(a);
    case Command::Tensor:
      command.found = as_tensor(a).unsafeGetTensorImpl();
      return tensors_[command.number].matches(a);
    case Command::Number: return a && Py_TYPE(a.ptr()) == as_type(constant) && is_plain_number(a);
    case Command::Droppable: return is_droppable(a, command.number != 0);
  }
  return false;
}

bool Guards::are_distinct(const Registers& registers) const {
  c10::SmallVector<const PyObject*, 16> moved;
  for (const auto& [reg, address] : distinct_) {
    if (registers[reg].ptr() != address) moved.push_back(registers[reg].ptr());
  }
  if (moved.empty()) return true;
  if (distinct_by_address_.empty()) {
    for (const auto& [reg, address] : distinct_) distinct_by_address_.emplace(address, reg);
  }
  std::ranges::sort(moved);
  return std::ranges::adjacent_find(moved) == moved.end() &&
         std::ranges::none_of(moved, [&](const PyObject* address) {
           const auto former = distinct_by_address_.find(address);
           return former != distinct_by_address_.end() &&
                  registers[former->second].ptr() == address;
         });
}

std::optional<size_t> Guards::first_failure(Registers& registers) const {
  registers.resize(register_count_);
  size_t position = 0;
  try {
    for (; position < commands_.size(); ++position) {
      // After a model's kernels, none of its objects is in the caches.
      constexpr size_t kAhead = 48;
      if (position + kAhead < commands_.size()) prefetch(commands_[position + kAhead]);
      if (!run(commands_[position], registers.data())) return position;
    }
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return position;
  } catch (const py::builtin_exception&) {
    return position;
  }
  return are_distinct(registers) ? std::nullopt : std::optional(position);
}

bool Guards::is_current(Registers& registers) const {
  return std::ranges::all_of(updates_, [&](size_t position) {
    const Command& command = commands_[position];
    const std::span loaded(registers.data() + command.out, command.width());
    Objects before(loaded.begin(), loaded.end());
    const bool holds =
        run(command, registers.data()) && std::ranges::equal(loaded, before, is_interchangeable);
    std::ranges::move(before, loaded.begin());
    return holds;
  });
}

bool Guards::is_dead() const {
  return std::ranges::any_of(commands_, [](const Command& command) {
    return command.code == Command::Weak && referent(command.constant).is_none();
  });
}

}  // namespace fxx::compile
