#include "fxx/archive/leaf_names.h"

#include <set>

#include "fxx/archive/json.h"

namespace fxx::archive {
namespace {

using Names = std::vector<std::string>;

/// The keys of a dict or the fields of a class if the file has them, and otherwise indices.
Names keys_of(const Json& tree) {
  const Json* own = optional_field(tree, "fxx");
  const Json* context = own != nullptr ? optional_field(*own, "fields") : nullptr;
  if (context == nullptr) context = optional_field(tree, "context");
  Json parsed;
  if (context != nullptr && context->is_string() && text(*context).starts_with('[')) {
    parsed = parse_json(text(*context));
    context = !parsed.empty() && parsed[0].is_array() ? &parsed[0] : &parsed;
  }
  const size_t count = children_of(tree).size();
  const bool has_keys = context != nullptr && context->is_array() && context->size() == count;
  Names keys;
  for (size_t i = 0; i < count; ++i) {
    const Json key = has_keys ? (*context)[i] : Json(i);
    keys.push_back(key.is_string() ? text(key) : key.dump());
  }
  return keys;
}

void add_leaf_names(const Json& tree, const std::string& path, Names& names) {
  if (is_leaf(tree)) return names.push_back(path);
  const Names keys = keys_of(tree);
  for (size_t i = 0; i < keys.size(); ++i)
    add_leaf_names(children_of(tree)[i], path + '.' + keys[i], names);
}

/// A file has the tree after the number of its version.
Json tree_in(const std::string& format) {
  Json pair = parse_json(format);
  if (items(pair).size() != 2) throw Error("its containers are malformed");
  return std::move(pair[1]);
}

Names distinct(Names names) {
  std::set<std::string> taken;
  for (std::string& name : names) {
    while (!taken.insert(name).second) name += '_';
  }
  return names;
}

}  // namespace

Names input_names(const CallFormat& format, const Names& argument_names) {
  const Json tree = tree_in(format.arguments);
  if (children_of(tree).size() != 2) throw Error("its containers are malformed");
  Names names;
  const Json::array_t& positional = children_of(children_of(tree)[0]);
  const bool are_named = argument_names.size() >= positional.size();
  for (size_t i = 0; i < positional.size(); ++i)
    add_leaf_names(positional[i], are_named ? argument_names[i] : c10::str("args.", i), names);
  const Json& named = children_of(tree)[1];
  const Names keywords = keys_of(named);
  for (size_t i = 0; i < keywords.size(); ++i)
    add_leaf_names(children_of(named)[i], keywords[i], names);
  return distinct(std::move(names));
}

Names output_names(const CallFormat& format) {
  Names names;
  add_leaf_names(tree_in(format.result), "output", names);
  return distinct(std::move(names));
}

}  // namespace fxx::archive
