// Node names. They are valid Python identifiers, unique in their graph, and chosen as torch.fx
// chooses them, so that graphs of the two can be compared by name.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fxx {

/// An interned identifier without a numeric suffix: the `add` of `add_3`.
class Stem {
 public:
  /// Characters that an identifier cannot hold become underscores.
  explicit Stem(std::string_view text);

  const std::string& text() const { return entry_->text; }
  /// Whether generated code needs the bare word for itself, as it does `and` or `sum`.
  bool reserved() const { return entry_->reserved; }
  const void* id() const { return entry_; }

 private:
  struct Entry {
    std::string text;
    bool reserved;
  };
  const Entry* entry_;
};

struct Name {
  Stem stem;
  uint32_t suffix = 0;  ///< Zero stands for none.

  /// Splits `add_3` into its stem and suffix.
  static Name parse(std::string_view text);
  std::string str() const;
};

/// The names in use in one graph.
class Namespace {
 public:
  /// Takes `wanted` if it is free and not reserved, and otherwise the next free suffix.
  Name claim(Name wanted);
  /// As `claim`, but may shadow a builtin, as a function's parameter named `input` does.
  Name claim_parameter(Name wanted);

 private:
  struct Suffixes {
    std::vector<bool> taken;
    uint32_t last = 0;
  };
  Name take(Name wanted);

  ska::flat_hash_map<const void*, Suffixes> stems_;
};

}  // namespace fxx
