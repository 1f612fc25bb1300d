#include "fxx/export/state_table.h"

#include <array>
#include <cctype>

namespace fxx {

StateTable::StateTable(Capture& capture) : capture_(capture) {
  capture_.program.owners.push_back({0, py::str()});
}

size_t StateTable::owner_of(const std::string& path) {
  const size_t last_dot = path.rfind('.');
  if (last_dot == std::string::npos) return 0;
  const std::string prefix = path.substr(0, last_dot);
  if (const auto known = owners_.find(prefix); known != owners_.end()) return known->second;
  const size_t parent = owner_of(prefix);
  std::vector<Program::Owner>& owners = capture_.program.owners;
  owners.push_back({parent, py::str(prefix.substr(prefix.rfind('.') + 1))});
  return owners_[prefix] = owners.size() - 1;
}

void StateTable::add(const ModuleTree::Tensor& tensor, const Node* placeholder) {
  const py::str path(tensor.path);
  const py::str name(tensor.path.substr(tensor.path.rfind('.') + 1));
  capture_.program.state.push_back(
      {tensor.kind, tensor.persistent, path, owner_of(tensor.path), name, placeholder});
  (tensor.persistent ? capture_.state_dict : capture_.constants)[path] = tensor.object;
}

std::string StateTable::free_path(std::string wanted) const {
  while (capture_.state_dict.contains(wanted) || capture_.constants.contains(wanted) ||
         owners_.contains(wanted)) {
    wanted += '_';
  }
  return wanted;
}

std::string placeholder_name(StateKind kind, std::string_view path) {
  constexpr std::array<const char*, 3> kPrefixes = {"p_", "b_", "c_"};
  return kPrefixes.at(static_cast<size_t>(kind)) + placeholder_name(path);
}

std::string placeholder_name(std::string_view path) {
  std::string name;
  name.reserve(path.size() + 2);
  for (const char c : path) {
    if (c != ']' && c != '\'')
      name += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return name;  // The graph turns the remaining punctuation into underscores.
}

}  // namespace fxx
