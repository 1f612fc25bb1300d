#include "fxx/ir/name.h"

#include <algorithm>
#include <charconv>
#include <deque>
#include <mutex>

namespace fxx {
namespace {

// Each list starts and ends with a space, so that a whole word can be searched for.
constexpr std::string_view kKeywords =
    " False None True and as assert async await break class continue def del elif else except"
    " finally for from global if import in is lambda nonlocal not or pass raise return try while"
    " with yield self torch ";
constexpr std::string_view kBuiltins =
    " abs aiter all anext any ascii bin bool breakpoint bytearray bytes callable chr classmethod"
    " compile complex delattr device dict dir divmod enumerate eval exec filter float format"
    " frozenset getattr globals hasattr hash help hex id inf input int isinstance issubclass iter"
    " len list locals map math max memoryview min nan next object oct open ord pow print property"
    " range repr reversed round set setattr slice sorted staticmethod str sum super tuple type"
    " vars zip ";

// Larger numbers stay part of the stem, which bounds the table of taken suffixes.
constexpr size_t kMaxSuffixDigits = 6;

bool listed(std::string_view words, const std::string& word) {
  return words.find(' ' + word + ' ') != std::string_view::npos;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::string identifier(std::string_view text) {
  std::string result(text.empty() || is_digit(text.front()) ? "_" : "");
  result.reserve(text.size() + 1);
  for (const char c : text) {
    const bool letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    result += letter || is_digit(c) ? c : '_';
  }
  return result;
}

}  // namespace

Stem::Stem(std::string_view text) {
  struct Table {
    std::mutex mutex;
    std::deque<Entry> entries;
    ska::flat_hash_map<std::string_view, const Entry*> index;
  };
  static auto& table = *new Table;  // Never freed: graphs may outlive static destructors.

  std::string word = identifier(text);
  const std::scoped_lock lock(table.mutex);
  if (const auto known = table.index.find(word); known != table.index.end()) {
    entry_ = known->second;
    return;
  }
  const bool reserved = listed(kKeywords, word) || listed(kBuiltins, word);
  entry_ = &table.entries.emplace_back(Entry{std::move(word), reserved});
  table.index.emplace(entry_->text, entry_);
}

Name Name::parse(std::string_view text) {
  const std::string word = identifier(text);
  const size_t mark = word.rfind('_');
  if (mark == std::string::npos || mark == 0) return {Stem(word)};
  const std::string_view digits = std::string_view(word).substr(mark + 1);
  if (digits.empty() || digits.size() > kMaxSuffixDigits || digits.front() == '0' ||
      !std::ranges::all_of(digits, is_digit)) {
    return {Stem(word)};
  }
  uint32_t suffix = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), suffix);
  return {Stem(std::string_view(word).substr(0, mark)), suffix};
}

std::string Name::str() const {
  return suffix == 0 ? stem.text() : stem.text() + '_' + std::to_string(suffix);
}

Name Namespace::claim(Name wanted) {
  if (wanted.suffix == 0 && wanted.stem.reserved()) wanted.suffix = 1;
  return take(wanted);
}

Name Namespace::claim_parameter(Name wanted) {
  const bool keyword = wanted.stem.reserved() && listed(kKeywords, wanted.stem.text());
  return keyword ? claim(wanted) : take(wanted);
}

Name Namespace::take(Name wanted) {
  auto& [taken, last] = stems_[wanted.stem.id()];
  const auto is_taken = [&](uint32_t suffix) { return suffix < taken.size() && taken[suffix]; };
  if (is_taken(wanted.suffix)) {
    wanted.suffix = std::max(wanted.suffix, last);
    while (is_taken(wanted.suffix)) ++wanted.suffix;
    last = wanted.suffix;
  }
  if (wanted.suffix >= taken.size()) taken.resize(wanted.suffix + 1);
  taken[wanted.suffix] = true;
  return wanted;
}

}  // namespace fxx
