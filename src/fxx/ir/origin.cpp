#include "fxx/ir/origin.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <vector>

namespace fxx {

std::string CallSite::describe() const {
  const SourceLine line = code->line_at(offset);
  const std::string function = line.function.substr(line.function.rfind('.') + 1);
  if (!code->belongs_to_user() && function != "forward") return {};
  return c10::str("File \"", line.file, "\", line ", line.number, ", in ", function, "\n    ",
                  line.text);
}

std::string ModuleCall::key() const {
  return earlier_calls > 0 ? path + '@' + std::to_string(earlier_calls) : path;
}

std::string Origin::stack_trace() const {
  std::vector<std::string> frames;
  for (const CallSite* at = site.get(); at != nullptr; at = at->caller.get()) {
    if (std::string frame = at->describe(); !frame.empty()) frames.push_back(std::move(frame));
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
