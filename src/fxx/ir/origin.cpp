#include "fxx/ir/origin.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <vector>

namespace fxx {

std::string Origin::stack_trace() const {
  std::vector<std::string> frames;
  for (const CallSite* at = site.get(); at != nullptr; at = at->caller.get()) {
    const SourceLine line = at->code->line_at(at->offset);
    const std::string function = line.function.substr(line.function.rfind('.') + 1);
    if (at->code->belongs_to_user() || function == "forward") {
      frames.push_back(c10::str("File \"", line.file, "\", line ", line.number, ", in ", function,
                                "\n    ", line.text));
    }
  }
  std::ranges::reverse(frames);
  return c10::Join("\n  ", frames);
}

std::string Origin::user_line() const {
  if (!site) return {};
  const CallSite* at = site.get();
  while (at != nullptr && !at->code->belongs_to_user()) at = at->caller.get();
  if (at == nullptr) at = site.get();
  const SourceLine line = at->code->line_at(at->offset);
  const std::string where = module && !module->path.empty() ? " (" + module->path + ')' : "";
  return c10::str(line.file, ':', line.number, " in ", line.function, where, ":  ", line.text);
}

}  // namespace fxx
