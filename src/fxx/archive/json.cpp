#include "fxx/archive/json.h"

#include <limits>

namespace fxx::archive {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr auto kNotFinite = std::to_array<std::pair<std::string_view, double>>({
    {"Infinity", kInfinity},
    {"-Infinity", -kInfinity},
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
});

[[noreturn]] void expected(std::string_view what, const Json& found) {
  throw Error("its JSON has a value of type ", found.type_name(), " where ", what, " belongs");
}

/// The end of the string that starts at `at`.
size_t skip_string(std::string_view text, size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
  return at;
}

const Json::object_t::value_type& only_member(const Json& object) {
  if (members(object).size() != 1) expected("an object with one field", object);
  return *members(object).begin();
}

}  // namespace

std::optional<std::string> exceeded_limit(std::string_view text) {
  if (text.size() > kMaxJsonBytes) return c10::str("is larger than ", kMaxJsonBytes >> 20, " MiB");
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') at = skip_string(text, at);
    if (c == ']' || c == '}') --depth;
    if ((c == '[' || c == '{') && ++depth > kMaxJsonDepth)
      return c10::str("is nested more than ", kMaxJsonDepth, " deep");
  }
  return std::nullopt;
}

Json parse_json(std::string_view text) {
  if (const std::optional<std::string> excess = exceeded_limit(text))
    throw Error("its JSON ", *excess);
  std::string quoted;
  size_t copied = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      at = skip_string(text, at);
    } else if (c == 'I' || c == 'N' || c == '-') {
      for (const auto& [word, value] : kNotFinite) {
        if (!text.substr(at).starts_with(word)) continue;
        quoted.append(text.substr(copied, at - copied)).append(c10::str('"', word, '"'));
        copied = at + word.size();
        at = copied - 1;
        break;
      }
    }
  }
  try {
    return Json::parse(copied > 0 ? quoted.append(text.substr(copied)) : text);
  } catch (const Json::parse_error& error) {
    throw Error("its JSON is malformed at byte ", error.byte);
  } catch (const Json::exception&) {
    throw Error("its JSON has a number that is too large");
  }
}

const Json* optional_field(const Json& object, std::string_view key) {
  const auto found = members(object).find(key);
  return found != members(object).end() && !found->second.is_null() ? &found->second : nullptr;
}

const Json& field(const Json& object, std::string_view key) {
  const Json* found = optional_field(object, key);
  if (found == nullptr) throw Error("its JSON lacks the field '", key, "'");
  return *found;
}

const Json::array_t& items(const Json& array) {
  if (!array.is_array()) expected("a list", array);
  return array.get_ref<const Json::array_t&>();
}

const Json::object_t& members(const Json& object) {
  if (!object.is_object()) expected("an object", object);
  return object.get_ref<const Json::object_t&>();
}

const std::string& text(const Json& string) {
  if (!string.is_string()) expected("a string", string);
  return string.get_ref<const std::string&>();
}

int64_t integer(const Json& number) {
  if (number.is_boolean()) return flag(number) ? 1 : 0;
  if (!number.is_number_integer() || (number.is_number_unsigned() && number.get<int64_t>() < 0))
    expected("an integer of 64 bits", number);
  return number.get<int64_t>();
}

double real(const Json& number) {
  for (const auto& [word, value] : kNotFinite) {
    if (number.is_string() && text(number) == word) return value;
  }
  if (!number.is_number()) expected("a number", number);
  return number.get<double>();
}

bool flag(const Json& boolean) {
  if (!boolean.is_boolean()) expected("true or false", boolean);
  return boolean.get<bool>();
}

c10::Device device(const Json& object) {
  const std::string& type = text(field(object, "type"));
  const Json* index = optional_field(object, "index");
  if (type == "cpu") return c10::kCPU;
  return {index != nullptr ? c10::str(type, ':', integer(*index)) : type};
}

Choice::Choice(const Json& object)
    : tag(only_member(object).first), value(only_member(object).second) {}

}  // namespace fxx::archive
