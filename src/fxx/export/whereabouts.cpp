#include "fxx/export/whereabouts.h"

namespace fxx {
namespace {

// The variables of `Module._call_impl(self, *args, **kwargs)`.
constexpr int kSelf = 0;
constexpr int kKeywords = 2;

}  // namespace

Whereabouts::Whereabouts(const ModuleTree& tree) : base_(Frame::current()) {
  modules_.reserve(tree.modules.size());
  for (const auto& [path, object] : tree.modules) modules_.emplace(object.ptr(), Module{&path});
}

Origin Whereabouts::now() {
  frames_below(base_, frames_);
  return at(frames_);
}

Origin Whereabouts::at(std::span<const Frame> frames) {
  static const py::handle module_call = import_forever("fxx.export._support", "MODULE_CALL_CODE");
  static const py::handle wrapper = import_forever("fxx.export._support", "MODULE_WRAPPER_CODE");
  size_t depth = 0;
  bool callers_unchanged = true;
  for (const Frame& frame : frames) {
    if (frame.code.is(wrapper)) continue;
    if (depth == levels_.size()) levels_.emplace_back();
    Level& level = levels_[depth++];
    const bool calls_module = frame.code.is(module_call);
    const bool same_call =
        calls_module ? level.call.is(frame.slot(kKeywords)) : level.code.is(frame.code);
    callers_unchanged = callers_unchanged && same_call && level.offset == frame.offset;
    if (callers_unchanged) continue;

    Origin origin = depth > 1 ? levels_[depth - 2].origin : Origin();
    if (calls_module) {
      origin.module = same_call ? level.origin.module
                                : enter_module(frame.local(kSelf), std::move(origin.module));
    } else {
      origin.site = std::make_shared<CallSite>(
          CallSite{std::move(origin.site), code_of(frame.code), frame.offset});
    }
    level = {frame.code, frame.offset, calls_module ? borrow(frame.slot(kKeywords)) : py::object(),
             std::move(origin)};
  }
  levels_.resize(depth);
  return levels_.empty() ? Origin() : levels_.back().origin;
}

std::shared_ptr<const Code> Whereabouts::code_of(py::handle code) {
  static const py::handle libraries = import_forever("fxx.export._support", "LIBRARY_PATHS");
  std::shared_ptr<const Code>& known = codes_[code.ptr()];
  if (!known) {
    const bool in_library = code.attr("co_filename").attr("startswith")(libraries).cast<bool>();
    known = describe_code(borrow(code), !in_library);
  }
  return known;
}

std::shared_ptr<const ModuleCall> Whereabouts::enter_module(
    py::handle object, std::shared_ptr<const ModuleCall> caller) {
  const auto module = modules_.find(object.ptr());
  if (module == modules_.end()) return caller;  // It is no registered submodule, so it has no path.

  const py::handle type = py::type::handle_of(object);
  std::string& type_name = type_names_[type.ptr()];
  if (type_name.empty()) type_name = qualified_type_name(type);
  return std::make_shared<ModuleCall>(
      ModuleCall{std::move(caller), *module->second.path, type_name, module->second.calls++});
}

}  // namespace fxx
