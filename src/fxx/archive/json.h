// JSON from a file that may hold anything. What is missing or of another type throws.
#pragma once

#include <nlohmann/json.hpp>

#include "fxx/archive/package.h"
#include "fxx/archive/schema.h"

namespace fxx::archive {

using Json = nlohmann::json;

/// Says how a text is beyond what `parse_json` takes, if it is.
std::optional<std::string> exceeded_limit(std::string_view text);
/// It also takes Python's `Infinity` and `NaN`, as strings.
Json parse_json(std::string_view text);

/// Null if the field is missing or null.
const Json* optional_field(const Json& object, std::string_view key);
const Json& field(const Json& object, std::string_view key);
const Json::array_t& items(const Json& array);
const Json::object_t& members(const Json& object);
const std::string& text(const Json& string);
int64_t integer(const Json& number);
double real(const Json& number);
bool flag(const Json& boolean);
c10::Device device(const Json& object);

/// For PyTorch's description of the containers around some leaves.
inline const Json::array_t& children_of(const Json& tree) {
  return items(field(tree, "children_spec"));
}
inline bool is_leaf(const Json& tree) { return optional_field(tree, "type") == nullptr; }

/// The one field of a union.
struct Choice {
  explicit Choice(const Json& object);
  const std::string& tag;
  const Json& value;
};

template <class T>
T decode(const Json& number) {
  for (const Encoding<T>& code : codes_of<T>()) {
    if (code.number == integer(number)) return code.value;
  }
  throw Error("it has a dtype, layout or memory format that fxx does not support");
}

}  // namespace fxx::archive
