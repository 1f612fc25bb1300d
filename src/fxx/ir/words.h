#pragma once

#include <string_view>

namespace fxx {

/// A set of words, written with a space between each two.
class Words {
 public:
  constexpr explicit Words(std::string_view text) : text_(text) {}

  constexpr bool contains(std::string_view word) const {
    if (word.empty() || word.find(' ') != std::string_view::npos) return false;
    for (size_t at = text_.find(word); at != std::string_view::npos;
         at = text_.find(word, at + 1)) {
      const size_t end = at + word.size();
      if ((at == 0 || text_[at - 1] == ' ') && (end == text_.size() || text_[end] == ' '))
        return true;
    }
    return false;
  }

 private:
  std::string_view text_;
};

}  // namespace fxx
