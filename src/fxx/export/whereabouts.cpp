#include "fxx/export/whereabouts.h"

#include "fxx/export/code_facts.h"
#include "fxx/export/module_calls.h"

namespace fxx {

Origin Whereabouts::now() {
  if (pinned) return *pinned;
  frames_below(base_, frames_);
  return {site_of(frames_), ModuleCalls::current()};
}

std::shared_ptr<const CallSite> Whereabouts::site_of(std::span<const Frame> frames) {
  static const py::handle module_call = import_forever("fxx.export._support", "MODULE_CALL_CODE");
  static const py::handle wrapper = import_forever("fxx.export._support", "MODULE_WRAPPER_CODE");
  size_t depth = 0;
  for (const Frame& frame : frames) {
    if (frame.code.is(wrapper) || frame.code.is(module_call)) continue;
    if (depth == levels_.size() || !levels_[depth].code.is(frame.code) ||
        levels_[depth].site->offset != frame.offset) {
      levels_.resize(depth);
      const CallSite site{depth > 0 ? levels_.back().site : nullptr, code_of(frame.code),
                          frame.offset};
      levels_.push_back({frame.code, std::make_shared<CallSite>(site)});
    }
    ++depth;
  }
  levels_.resize(depth);
  return levels_.empty() ? nullptr : levels_.back().site;
}

std::shared_ptr<const Code> Whereabouts::code_of(py::handle code) {
  std::shared_ptr<const Code>& known = codes_[code.ptr()];
  if (!known) known = describe_code(borrow(code), CodeFacts::of(code).is_users());
  return known;
}

}  // namespace fxx
