// The command line of fxx-run.
#pragma once

#include <charconv>
#include <map>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace fxx::cli {

class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Options {
  /// Throws `UsageError`.
  static Options parse(std::span<char* const> words);
  static std::string help();

  std::string model;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> libraries;
  std::optional<int> threads;
  std::optional<int> runs;
  std::optional<int> steps;
  std::optional<int> new_tokens;
  std::map<std::string, std::string> feeds;
  std::string positions;
  std::vector<int64_t> stop_tokens;
  bool lower = false;
  bool mmap = false;
  bool time = false;
  bool info = false;
  bool graph = false;
  bool wants_help = false;
  bool wants_version = false;
};

/// Nothing unless all of `text` is such a number.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

}  // namespace fxx::cli
