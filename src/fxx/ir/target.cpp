#include "fxx/ir/target.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/overloaded.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace fxx {
namespace {

std::string path_of(const c10::OperatorName& name) {
  std::string path = name.name;
  path.replace(path.find("::"), 2, ".");
  return path + '.' + (name.overload_name.empty() ? "default" : name.overload_name);
}

Name name_of(std::string_view function) {
  return Name::after(function.substr(function.find_last_of(".:") + 1));
}

}  // namespace

Operator::Operator(const c10::OperatorHandle& handle)
    : handle_(new c10::OperatorHandle(handle)),
      path_(path_of(handle.operator_name())),
      node_name_(name_of(handle.operator_name().name)) {
  // A registration that is never undone keeps the dispatcher's entry, and so the handle, valid.
  static auto& pins = *new std::vector<c10::RegistrationHandleRAII>;
  pins.push_back(c10::Dispatcher::singleton().registerName(handle.operator_name()));
}

const Operator& Operator::of(const c10::OperatorHandle& handle) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<c10::OperatorHandle, Operator>;
  const std::scoped_lock lock(mutex);
  auto found = known.find(handle);
  if (found == known.end()) found = known.emplace(handle, Operator(handle)).first;
  return found->second;
}

const Operator& Operator::named(std::string_view name) {
  const size_t dot = name.find('.');
  const std::string base(name.substr(0, dot));
  const std::string overload(dot == std::string_view::npos ? "" : name.substr(dot + 1));
  return of(c10::Dispatcher::singleton().findSchemaOrThrow(base.c_str(), overload.c_str()));
}

std::vector<const Operator*> Operator::overloads(std::string_view aten_name) {
  static const auto& index = *[] {
    auto* by_name = new std::unordered_map<std::string, std::vector<c10::OperatorName>>;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames())
      (*by_name)[name.name].push_back(name);
    return by_name;
  }();
  std::vector<const Operator*> found;
  if (const auto entry = index.find(c10::str("aten::", aten_name)); entry != index.end()) {
    for (const c10::OperatorName& name : entry->second) {
      if (const auto handle = c10::Dispatcher::singleton().findSchema(name))
        found.push_back(&of(*handle));
    }
  }
  std::ranges::sort(found, {}, &Operator::path);
  return found;
}

const c10::FunctionSchema& Operator::schema() const {
  TORCH_CHECK(handle_->hasSchema(), "the operator ", path_, " is no longer defined");
  return handle_->schema();
}

c10::IValue Operator::call(Stack arguments) const {
  handle_->callBoxed(arguments);
  if (arguments.size() > 1) return c10::ivalue::Tuple::create(std::move(arguments));
  return arguments.empty() ? c10::IValue() : std::move(arguments.front());
}

bool same_target(const Target& a, const Target& b) {
  const auto* f = std::get_if<std::shared_ptr<const HostFunction>>(&a);
  const auto* g = std::get_if<std::shared_ptr<const HostFunction>>(&b);
  return a == b || (f != nullptr && g != nullptr && (*f)->equals(**g));
}

std::string qualified_name(const Target& target) {
  return std::visit(
      c10::overloaded(
          [](Text text) { return text.str(); },
          [](const Operator* op) { return "torch.ops." + op->path(); },
          [](Builtin f) { return c10::str(info(f).module, '.', info(f).function); },
          [](const std::shared_ptr<const HostFunction>& f) { return f->qualified_name(); }),
      target);
}

Name node_name(const Target& target) {
  if (const auto* op = std::get_if<const Operator*>(&target)) return (*op)->node_name();
  if (const auto* f = std::get_if<Builtin>(&target)) return name_of(info(*f).function);
  return name_of(qualified_name(target));
}

}  // namespace fxx
