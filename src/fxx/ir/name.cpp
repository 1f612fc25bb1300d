#include "fxx/ir/name.h"

#include <algorithm>
#include <charconv>
#include <deque>
#include <mutex>

#include "fxx/ir/words.h"

namespace fxx {
namespace {

constexpr Words kKeywords(
    "False None True and as assert async await break class continue def del elif else except "
    "finally for from global if import in is lambda nonlocal not or pass raise return try while "
    "with yield __debug__");
constexpr Words kAlwaysTaken("self torch");
constexpr Words kPythonBuiltins(
    "abs aiter all anext any ascii bin bool breakpoint bytearray bytes callable chr classmethod "
    "compile complex copyright credits delattr device dict dir divmod enumerate eval exec exit "
    "filter float format frozenset fx_pytree getattr globals hasattr hash help hex id inf input "
    "int isinstance issubclass iter len license list locals map max memoryview min nan next "
    "object oct open ord pow print property pytree quit range repr reversed round set setattr "
    "slice sorted staticmethod str sum super tuple type vars zip Ellipsis NoneType");

// Larger numbers stay part of the stem.
constexpr size_t kMaxSuffixDigits = 9;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
bool is_word(char c) { return is_lower(c) || is_upper(c) || is_digit(c) || c == '_'; }

std::string identifier(std::string_view text) {
  if (text.empty()) return "_unnamed";
  std::string result(is_digit(text.front()) ? "_" : "");
  result.reserve(text.size() + 1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (is_word(text[i])) {
      result += text[i];
    } else if (i == 0 || is_word(text[i - 1])) {
      result += '_';
    }
  }
  return result;
}

uint64_t run_of(Name name) { return (uint64_t{name.stem.id()} << 32U) | ((name.suffix + 1U) / 64); }
uint64_t bit_of(Name name) { return uint64_t{1} << ((name.suffix + 1U) % 64); }

bool is_unusable(std::string_view word) {
  return kKeywords.contains(word) || kAlwaysTaken.contains(word);
}

}  // namespace

Stem::Stem(std::string_view identifier) {
  struct Table {
    std::mutex mutex;
    std::deque<Entry> entries;
    ska::flat_hash_map<std::string_view, const Entry*> index;
  };
  static auto& table = *new Table;  // Never freed: graphs may outlive static destructors.

  const std::scoped_lock lock(table.mutex);
  if (const auto known = table.index.find(identifier); known != table.index.end()) {
    entry_ = known->second;
    return;
  }
  entry_ = &table.entries.emplace_back(
      Entry{std::string(identifier), static_cast<uint32_t>(table.entries.size()),
            is_unusable(identifier) || kPythonBuiltins.contains(identifier)});
  table.index.emplace(entry_->text, entry_);
}

Name Name::parse(std::string_view text) {
  const std::string word = identifier(text);
  const size_t mark = word.rfind('_');
  if (mark == std::string::npos || mark == 0) return {Stem(word)};
  const std::string_view digits = std::string_view(word).substr(mark + 1);
  if (digits.empty() || digits.size() > kMaxSuffixDigits ||
      (digits.size() > 1 && digits.front() == '0') || !std::ranges::all_of(digits, is_digit)) {
    return {Stem(word)};
  }
  int32_t suffix = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), suffix);
  return {Stem(std::string_view(word).substr(0, mark)), suffix};
}

Name Name::after(std::string_view word) {
  if (word.size() >= 4 && word.starts_with("__") && word.ends_with("__")) {
    word = word.substr(2, word.size() - 4);
  }
  std::string snake;
  for (size_t i = 0; i < word.size(); ++i) {
    if (is_upper(word[i]) && i > 0 && is_lower(word[i - 1])) snake += '_';
    snake += is_upper(word[i]) ? static_cast<char>(word[i] - 'A' + 'a') : word[i];
  }
  return parse(snake);
}

std::string Name::str() const {
  return suffix == kBare ? stem.text() : stem.text() + '_' + std::to_string(suffix);
}

bool is_python_name(std::string_view text) {
  return !text.empty() && !is_digit(text.front()) && std::ranges::all_of(text, is_word) &&
         !kKeywords.contains(text);
}

bool is_plain_identifier(std::string_view text) {
  const bool mangled_in_class = text.starts_with("__") && !text.ends_with("__");
  return !mangled_in_class && is_python_name(text);
}

Name Namespace::claim(Name wanted) {
  int32_t& last = last_suffix_[wanted.stem.id()];
  const bool bare = wanted.suffix == Name::kBare;
  if (!(bare && wanted.stem.reserved()) && take(wanted)) {
    if (!bare) last = wanted.suffix;
    return wanted;
  }
  do {
    wanted.suffix = ++last;
  } while (!take(wanted));
  return wanted;
}

Name Namespace::claim_parameter(Name wanted) {
  const bool shadows = wanted.stem.reserved() && !is_unusable(wanted.stem.text());
  return shadows && take(wanted) ? wanted : claim(wanted);
}

bool Namespace::take(Name name) {
  uint64_t& run = taken_[run_of(name)];
  return (std::exchange(run, run | bit_of(name)) & bit_of(name)) == 0;
}

bool Namespace::has(Name name) const {
  const auto run = taken_.find(run_of(name));
  return run != taken_.end() && (run->second & bit_of(name)) != 0;
}

}  // namespace fxx
