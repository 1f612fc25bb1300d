#include "fxx/python/export/module/python_program.h"

#include <unordered_set>

#include "fxx/interpreter/conditions.h"

namespace fxx {
namespace {

std::string_view parent_of(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

py::str last_part(std::string_view path) { return path.substr(path.rfind('.') + 1); }

}  // namespace

size_t Owners::add(const std::string& path) {
  if (const auto known = indices_.find(path); known != indices_.end()) return known->second;
  const Nesting nesting;
  entries_.push_back({add_holder(path), last_part(path)});
  return indices_[path] = entries_.size() - 1;
}

size_t Owners::add_holder(const std::string& path) { return add(std::string(parent_of(path))); }

std::vector<PythonProgram::StateSlot> PythonProgram::place_state(Owners& modules) const {
  std::vector<StateSlot> places;
  for (const Program::Input& input : std::span(flat.inputs).first(flat.state_count()))
    places.push_back({py::str(input.path), modules.add_holder(input.path), last_part(input.path)});
  return places;
}

void PythonProgram::set_flat(Program program) {
  flat = std::move(program);
  lazy_executables.assign(1 + flat.alternatives.size(), nullptr);
  // In the model's order, which is that of its `state_dict()`.
  std::unordered_set<std::string_view> holders;
  for (const Program::Input& input : std::span(flat.inputs).first(flat.state_count()))
    holders.insert(parent_of(input.path));
  owners = {};
  for (const std::string& path : flat.modules) {
    if (holders.contains(path)) owners.add(path);
  }
  state = place_state(owners);
}

const Executable& PythonProgram::executable(size_t variant) const {
  std::shared_ptr<const Executable>& executable = lazy_executables.at(variant);
  if (!executable) executable = std::make_shared<Executable>(variant_of(flat, variant));
  return *executable;
}

}  // namespace fxx
