#include "fxx/python/convert/source_locator.h"

#include <algorithm>

#include "fxx/python/convert/hooks.h"

namespace fxx {

std::shared_ptr<const CallSite> SourceLocator::now() {
  frames_below(base_, frames_);
  return site_of(frames_);
}

std::shared_ptr<const CallSite> SourceLocator::site_of(std::span<const Frame> frames) {
  size_t depth = 0;
  for (const Frame& frame : frames) {
    if (frame.code.is(hooks().MODULE_WRAPPER_CODE) || frame.code.is(hooks().MODULE_CALL_CODE))
      continue;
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

std::shared_ptr<const Code> SourceLocator::code_of(py::handle code) {
  std::shared_ptr<const Code>& known = codes_[code.ptr()];
  if (!known) known = describe_code(borrow(code), find_author(code) == Author::User);
  return known;
}

Author find_author(py::handle code) {
  const py::object starts_with = code.attr("co_filename").attr("startswith");
  const auto row = std::ranges::find_if(items_of(hooks().AUTHORS), [&](py::handle entry) {
    return starts_with(py::handle(items_of(entry)[0])).cast<bool>();
  });
  return static_cast<Author>(PyLong_AsLong(items_of(*row)[1]));
}

}  // namespace fxx
