#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace fxx {

/// An immutable string that is as cheap to hold and to compare as a pointer. It is never freed.
class Text {
 public:
  explicit Text(std::string_view text);

  const std::string& str() const { return *text_; }
  bool operator==(const Text&) const = default;

 private:
  const std::string* text_;
};

}  // namespace fxx

template <>
struct std::hash<fxx::Text> {
  size_t operator()(const fxx::Text& text) const { return std::hash<const void*>()(&text.str()); }
};
