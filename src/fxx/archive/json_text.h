// Pieces of JSON as text. Building a document first would take ten times as long.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string>
#include <string_view>

#include "fxx/archive/schema.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/value.h"

namespace fxx::archive {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::string text;
  text.reserve((std::string_view(parts).size() + ...));
  (text.append(parts), ...);
  return text;
}

/// The items of a list or the members of an object, with commas between them.
class Items {
 public:
  template <class... Parts>
  void add(const Parts&... parts) {
    if (!text_.empty()) text_ += ',';
    (text_.append(parts), ...);
  }
  std::string list() const { return join("[", text_, "]"); }
  std::string object() const { return join("{", text_, "}"); }

 private:
  std::string text_;
};

template <class Values, class Spell>
std::string list_of(const Values& values, const Spell& spell) {
  Items items;
  for (const auto& value : values) items.add(spell(value));
  return items.list();
}

/// `{"tag": value}`
inline std::string tagged(std::string_view tag, std::string_view value) {
  return join("{\"", tag, "\":", value, "}");
}

std::string quote(std::string_view text);
std::string spell(double number);
inline std::string_view spell(bool truth) { return truth ? "true" : "false"; }
std::string spell(c10::Device device);

template <class T>
std::string encode(T value) {
  for (const Encoding<T>& code : codes_of<T>()) {
    if (code.value == value) return std::to_string(code.number);
  }
  refuse(Reason::NotPortable, c10::str("a tensor or an argument of type ", value));
}

/// `number` spells a size or a stride.
std::string spell(const TensorSpec& spec,
                  c10::function_ref<std::string(const c10::SymInt&)> number);

}  // namespace fxx::archive
