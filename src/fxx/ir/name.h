// Node names. They are valid Python identifiers, unique in their graph, and chosen as torch.fx
// chooses them, so that graphs of the two can be compared by name.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace fxx {

/// An interned identifier without a numeric suffix: the `add` of `add_3`.
class Stem {
 public:
  explicit Stem(std::string_view identifier);

  const std::string& text() const { return entry_->text; }
  /// Whether generated code needs the bare word for itself, as it does `and` or `sum`.
  bool reserved() const { return entry_->reserved; }
  uint32_t id() const { return entry_->id; }
  bool operator==(const Stem&) const = default;

 private:
  struct Entry {
    std::string text;
    uint32_t id;
    bool reserved;
  };
  const Entry* entry_;
};

/// An immutable string that is as cheap to hold and to compare as a pointer. It is never freed.
class Text {
 public:
  explicit Text(std::string_view text) : interned_(text) {}

  const std::string& str() const { return interned_.text(); }
  bool operator==(const Text&) const = default;

 private:
  Stem interned_;  ///< The table of stems takes any string.
};

struct Name {
  static constexpr int32_t kBare = -1;

  Stem stem;
  int32_t suffix = kBare;

  /// Splits `add_3` into stem and suffix. What an identifier cannot hold becomes an underscore.
  static Name parse(std::string_view text);
  /// The name for a node that calls or reads `word`: `MaxPool` gives `max_pool`.
  static Name after(std::string_view word);
  std::string str() const;
  bool operator==(const Name&) const = default;
};

/// Whether `text` is an ASCII identifier, and no keyword of Python's.
bool is_python_name(std::string_view text);
/// Whether source code can hold `text` as it is, as a variable, a keyword or an attribute.
bool is_plain_identifier(std::string_view text);

/// The names in use in one graph.
class Namespace {
 public:
  /// Takes `wanted` if it is free and not reserved, and otherwise the next free suffix.
  Name claim(Name wanted);
  /// As `claim`, but may shadow a builtin, as a function's parameter named `input` does.
  Name claim_parameter(Name wanted);
  /// Takes exactly this name, and says whether it was free.
  bool take(Name name);
  bool has(Name name) const;

 private:
  ska::flat_hash_map<uint32_t, int32_t> last_suffix_;
  /// One bit for each name, by stem and run of 64 suffixes.
  ska::flat_hash_map<uint64_t, uint64_t> taken_;
};

}  // namespace fxx

template <>
struct std::hash<fxx::Text> {
  size_t operator()(const fxx::Text& text) const { return std::hash<const void*>()(&text.str()); }
};
