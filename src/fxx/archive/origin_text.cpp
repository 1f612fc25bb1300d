#include "fxx/archive/origin_text.h"

#include <charconv>

#include "fxx/archive/json_text.h"

namespace fxx::archive {
namespace {

// A longer chain would overflow the stack when it is freed.
constexpr size_t kMaxLevels = 1000;

/// The text up to `end`, which is taken off `rest` with it. All of it if there is none.
std::string_view take_until(std::string_view& rest, std::string_view end) {
  const std::string_view taken = rest.substr(0, rest.find(end));
  rest.remove_prefix(std::min(rest.size(), taken.size() + end.size()));
  return taken;
}

int number_in(std::string_view text) {
  int number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

std::string unquoted(std::string_view text) {
  const std::string quoted = quote(text);
  return quoted.substr(1, quoted.size() - 2);
}

class SavedLine final : public Code {
 public:
  explicit SavedLine(std::string_view frame) {
    line_.file = take_until(frame, "\", line ");
    line_.number = number_in(take_until(frame, ", in "));
    line_.function = take_until(frame, "\n    ");
    line_.text = take_until(frame, "\n");
  }
  SourceLine line_at(int /*offset*/) const override { return line_; }
  /// The file may come from a machine where PyTorch is installed elsewhere.
  bool belongs_to_user() const override {
    return line_.file.find("-packages/torch/") == std::string::npos;
  }

 private:
  SourceLine line_;
};

class SavedAnnotations final : public Annotations {
 public:
  explicit SavedAnnotations(std::string text) : text_(std::move(text)) {}
  std::string json() const override { return text_; }

 private:
  std::string text_;
};

std::string sources(const Provenance* from) {
  if (from == nullptr) return "[]";
  return join(R"([{"name":)", quote(from->name), R"(,"target":)", quote(from->target),
              R"(,"graph_id":0,"action":"create","pass_name":)", quote(from->pass),
              R"(,"from_node":)", sources(from->earlier.get()), "}]");
}

/// Of a node that was made from several, only the first is kept.
std::shared_ptr<const Provenance> first_source(const Json& list, size_t level) {
  if (!list.is_array() || list.empty() || !list[0].is_object() || level == kMaxLevels)
    return nullptr;
  const auto word = [&](const char* key) {
    const Json* value = optional_field(list[0], key);
    return value != nullptr && value->is_string() ? text(*value) : std::string();
  };
  const Json* earlier = optional_field(list[0], "from_node");
  return std::make_shared<Provenance>(
      Provenance{earlier ? first_source(*earlier, level + 1) : nullptr, word("name"),
                 word("target"), word("pass_name")});
}

}  // namespace

std::string OriginPrinter::metadata(const Origin& origin) {
  std::string trace;
  for (const CallSite* site = origin.site.get(); site != nullptr; site = site->caller.get()) {
    const auto [frame, is_new] = frames_.try_emplace({site->code.get(), site->offset});
    if (is_new) frame->second = unquoted(site->describe());
    if (!frame->second.empty()) trace = join(frame->second, trace.empty() ? "" : "\\n  ", trace);
  }
  return join(R"({"stack_trace":")", trace, R"(","nn_module_stack":)",
              module_stack(origin.module ? origin.module.get() : root),
              origin.custom ? join(R"(,"custom":)", quote(origin.custom->json())) : "",
              origin.from ? join(R"(,"from_node":)", quote(sources(origin.from.get()))) : "", "}");
}

const std::string& OriginPrinter::module_stack(const ModuleCall* call) {
  if (const auto known = stacks_.find(call); known != stacks_.end()) return known->second;
  if (call == nullptr) return stacks_[call] = quote("");
  std::string stack = module_stack(call->caller.get());
  // The format has no way to escape its separators.
  if (join(call->path, call->type).find_first_of(",;[]()") == std::string::npos) {
    const std::string level = join("L__self__", call->key(), ",", call->path, ",", call->type);
    stack.insert(stack.size() - 1, join(stack == quote("") ? "" : ";", unquoted(level)));
  }
  return stacks_[call] = std::move(stack);
}

Origin OriginParser::origin(const Json& metadata) {
  Origin origin;
  if (const Json* trace = optional_field(metadata, "stack_trace")) origin.site = site(text(*trace));
  if (const Json* stack = optional_field(metadata, "nn_module_stack"))
    origin.module = call(text(*stack));
  if (const Json* custom = optional_field(metadata, "custom")) {
    parse_json(text(*custom));
    origin.custom = std::make_shared<SavedAnnotations>(text(*custom));
  }
  if (const Json* from = optional_field(metadata, "from_node"))
    origin.from = first_source(parse_json(text(*from)), 0);
  return origin;
}

std::shared_ptr<const CallSite> OriginParser::site(const std::string& stack_trace) {
  const auto [known, is_new] = sites_.try_emplace(stack_trace);
  constexpr std::string_view kStart = "File \"";
  std::string_view rest = is_new ? std::string_view(stack_trace) : "";
  take_until(rest, kStart);
  for (size_t level = 0; !rest.empty() && level < kMaxLevels; ++level) {
    auto line = std::make_shared<SavedLine>(take_until(rest, kStart));
    known->second = std::make_shared<CallSite>(CallSite{known->second, std::move(line), 0});
  }
  return known->second;
}

std::shared_ptr<const ModuleCall> OriginParser::call(std::string_view module_stack) {
  if (const auto known = calls_.find(module_stack); known != calls_.end()) return known->second;
  std::shared_ptr<const ModuleCall> call;
  std::string_view rest = module_stack;
  for (size_t depth = 0; !rest.empty() && depth < kMaxLevels; ++depth) {
    std::string_view level = take_until(rest, ";");
    std::string_view key = take_until(level, ",");
    const std::string_view path = take_until(level, ",");
    if (!path.empty() && !modules_.contains(path)) continue;
    // A module's own name may have an `@`, if the model was an unflattened one.
    const size_t mark = key.ends_with(path) && !path.empty() ? std::string::npos : key.rfind('@');
    const ModuleCall made{call, std::string(path), std::string(level),
                          mark != std::string::npos ? number_in(key.substr(mark + 1)) : 0};
    std::shared_ptr<const ModuleCall>& known = by_key_[made.key()];
    if (!known || known->caller != call) known = std::make_shared<ModuleCall>(made);
    call = known;
  }
  return calls_.emplace(module_stack, call).first->second;
}

std::shared_ptr<const ModuleCall> OriginParser::find(const std::string& key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? found->second : nullptr;
}

}  // namespace fxx::archive
