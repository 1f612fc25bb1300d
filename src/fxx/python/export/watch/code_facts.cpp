#include "fxx/python/export/watch/code_facts.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/cpython/bytecode.h"
#include "fxx/python/cpython/frames.h"

namespace fxx {
namespace {

constexpr Words kImportedSources("random time datetime secrets uuid numpy.random subprocess");
constexpr Words kSourceAttributes(
    "random rng urandom times stdin read readv readline readlines get_nowait recv recv_into "
    "communicate");

void read_instructions(py::handle code, CodeFacts& facts) {
  const Bytecode bytecode(code);
  bool top_is_fixed = false;  // A constant, a global, or an attribute of one.
  for (const Instruction* at = &bytecode.at(0); at != nullptr; at = bytecode.after(*at)) {
    const auto name = [&] { return bytecode.name(at->arg).cast<std::string_view>(); };
    const auto add_to = [&](std::vector<py::handle>& names) {
      if (std::ranges::count(names, bytecode.name(at->arg).ptr(),
                             [](py::handle h) { return h.ptr(); }) == 0)
        names.push_back(bytecode.name(at->arg));
    };
    switch (at->touch) {
      case Touch::LoadGlobal: add_to(facts.globals); break;
      case Touch::LoadAttr:
        add_to(facts.attributes);
        facts.names_source |= kSourceAttributes.contains(name());
        break;
      case Touch::StoreGlobal:
      case Touch::DeleteGlobal: add_to(facts.stored_globals); break;
      case Touch::StoreAttr:
      case Touch::DeleteAttr: add_to(facts.stored_attributes); break;
      case Touch::StoreCell:
      case Touch::DeleteCell: facts.stores_cells = true; break;
      case Touch::Import:
      case Touch::ImportFrom: facts.names_source |= kImportedSources.contains(name()); break;
      default: facts.asks_identity |= at->op == Op::Is && !top_is_fixed;
    }
    top_is_fixed = at->op == Op::LoadConstant || at->touch == Touch::LoadGlobal ||
                   (top_is_fixed && at->touch == Touch::LoadAttr);
  }
  const auto names = [&](Words words) {
    const auto is_listed = [&](py::handle name) {
      return words.contains(name.cast<std::string_view>());
    };
    return std::ranges::any_of(facts.globals, is_listed) ||
           std::ranges::any_of(facts.attributes, is_listed);
  };
  facts.names_source |= std::ranges::count(facts.globals, interned("input").ptr(),
                                           [](py::handle name) { return name.ptr(); }) > 0;
  facts.asks_type = names(Words("type")) && names(Words("int float bool __name__"));
  facts.asks_class =
      names(Words("Parameter")) || (names(Words("type __class__")) && names(Words("Tensor")));
}

}  // namespace

const CodeFacts& CodeFacts::of(py::handle code) {
  struct Entry {
    CodeFacts facts;
    py::weakref lifetime;
  };
  static auto& known = *new ska::flat_hash_map<const PyObject*, std::unique_ptr<Entry>>;
  if (const auto found = known.find(code.ptr()); found != known.end()) return found->second->facts;
  auto entry = std::make_unique<Entry>(Entry{
      {find_author(code)},
      py::weakref(code, py::cpp_function([key = code.ptr()](py::handle) { known.erase(key); }))});
  if (entry->facts.is_users()) read_instructions(code, entry->facts);
  return known.emplace(code.ptr(), std::move(entry)).first->second->facts;
}

bool is_called_by_user(int depth) {
  for (Frame frame = Frame::current(); frame.raw != nullptr; frame = frame.caller()) {
    const Author author = CodeFacts::of(frame.code).author;
    if (author == Author::User) return true;
    if (is_pytorchs(author) && depth-- == 0) break;
  }
  return false;
}

std::string function_name(py::handle function) {
  return py::str(py::getattr(function, "__name__", py::none()));
}

bool is_type_test(py::handle function) {
  return Words("isinstance hasattr getattr callable").contains(function_name(function));
}

/// A C method is bound anew for each call, and a model has many modules of each class.
Callees::Key Callees::key_of(py::handle function) {
  static const py::handle module = import_forever("torch.nn", "Module");
  if (PyCFunction_Check(function.ptr())) {
    const auto* method = reinterpret_cast<PyCFunctionObject*>(function.ptr());
    return {method->m_ml, method->m_self != nullptr ? Py_TYPE(method->m_self) : nullptr};
  }
  return {is_instance(function, module) ? nullptr : function.ptr(), Py_TYPE(function.ptr())};
}

Callees::Role Callees::role_of(py::handle function) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"user", "output", "open", "message", "text", "harmless", "unknown"});
  if (PyFunction_Check(function.ptr()) &&
      CodeFacts::of(PyFunction_GET_CODE(function.ptr())).is_users())
    return Role::User;
  const Key key = key_of(function);
  auto known = roles_.find(key);
  if (known == roles_.end()) {
    const auto* name =
        std::ranges::find(kNames, hooks().role_in_replay(function).cast<std::string>());
    const auto role = static_cast<Role>(name - kNames.begin());
    known = roles_.emplace(key, std::pair(borrow(function), role)).first;
  }
  return known->second.second;
}

void Callees::mute(Step& call) {
  const py::handle open = hooks().open_unwritten;
  const Step::CallOperands parts = call.call();
  const Role role = role_of(parts.function);
  if (role == Role::Output) skip(call);
  if (role == Role::Open)
    call.set_callee(parts.self ? own(PyMethod_New(open.ptr(), parts.self.ptr())) : borrow(open));
}

void Callees::skip(Step& call) { call.set_callee(borrow(hooks().do_nothing)); }

}  // namespace fxx
