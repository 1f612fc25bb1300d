#include "fxx/export/whereabouts.h"

namespace fxx {

Whereabouts::Whereabouts(const ModuleTree& tree) : base_(current_frame()) {
  for (const auto& [path, object] : tree.modules) modules_.emplace(object.ptr(), Module{path});
}

Origin Whereabouts::at(std::vector<Frame> frames) {
  static const py::handle module_call = import_forever("fxx.export._support", "MODULE_CALL_CODE");
  bool callers_unchanged = true;
  Origin origin;
  for (size_t i = 0; i < frames.size(); ++i) {
    const bool same_frame = i < levels_.size() && levels_[i].frame.frame.is(frames[i].frame);
    callers_unchanged =
        callers_unchanged && same_frame && levels_[i].frame.offset == frames[i].offset;
    if (callers_unchanged) continue;
    if (!origin.site && i > 0) origin = levels_[i - 1].origin;

    py::object code = frames[i].code();
    if (code.is(module_call)) {
      origin.module =
          same_frame ? levels_[i].origin.module : enter_module(frames[i], origin.module);
    }
    origin.site = std::make_shared<CallSite>(
        CallSite{origin.site, code_of(std::move(code)), frames[i].offset});
    if (i == levels_.size()) levels_.emplace_back();
    levels_[i] = {std::move(frames[i]), origin};
  }
  levels_.resize(frames.size());
  return levels_.empty() ? Origin() : levels_.back().origin;
}

std::shared_ptr<const Code> Whereabouts::code_of(py::object code) {
  static const py::handle libraries = import_forever("fxx.export._support", "LIBRARY_PATHS");
  std::shared_ptr<const Code>& known = codes_[code.ptr()];
  if (!known) {
    const bool in_library = code.attr("co_filename").attr("startswith")(libraries).cast<bool>();
    known = describe_code(std::move(code), !in_library);
  }
  return known;
}

std::shared_ptr<const ModuleCall> Whereabouts::enter_module(
    const Frame& frame, std::shared_ptr<const ModuleCall> caller) {
  static const py::handle self = interned("self");
  const py::object object = frame.local(self);
  const auto module = modules_.find(object.ptr());
  if (module == modules_.end()) return caller;  // It is no registered submodule, so it has no path.

  const py::handle type = py::type::handle_of(object);
  std::string& type_name = type_names_[type.ptr()];
  if (type_name.empty()) type_name = qualified_type_name(type);
  return std::make_shared<ModuleCall>(
      ModuleCall{std::move(caller), module->second.path, type_name, module->second.calls++});
}

}  // namespace fxx
