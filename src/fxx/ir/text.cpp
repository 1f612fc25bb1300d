#include "fxx/ir/text.h"

#include <mutex>
#include <unordered_set>

namespace fxx {

Text::Text(std::string_view text) {
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  static std::mutex mutex;
  static auto& known = *new std::unordered_set<std::string, Hash, std::equal_to<>>;
  const std::scoped_lock lock(mutex);
  const auto found = known.find(text);
  text_ = &*(found != known.end() ? found : known.emplace(text).first);
}

}  // namespace fxx
