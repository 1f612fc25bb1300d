#include "fxx/record/modes.h"

#include <ATen/autocast_mode.h>

#include <algorithm>

#include "fxx/record/settings.h"

namespace fxx {
namespace {

// The state of autocast is its dtype, shifted left, and whether it is on.
bool autocast_on(int64_t state) { return state % 2 == 1; }
c10::ScalarType autocast_dtype(int64_t state) { return static_cast<c10::ScalarType>(state / 2); }
int64_t autocast_state(c10::ScalarType dtype, bool on) {
  return (static_cast<int64_t>(dtype) * 2) + (on ? 1 : 0);
}

int64_t exchange(Mode mode, int64_t state) {
  const int64_t saved = mode.read();
  mode.write(state);
  return saved;
}

int64_t enter_autocast(const std::string& device_type, std::optional<c10::ScalarType> dtype) {
  const Mode mode = Mode::autocast(device_type);
  return exchange(mode,
                  autocast_state(dtype.value_or(autocast_dtype(mode.read())), dtype.has_value()));
}

Arguments device_argument(Mode mode) {
  if (!mode.autocast_device) return {};
  return {c10::IValue(c10::DeviceTypeName(*mode.autocast_device, /*lower_case=*/true))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  // TorchScript would otherwise take them for dead code.
  const auto with_effects = [](const char* schema) {
    return torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE);
  };
  library.def(with_effects("enter_grad_mode(bool enabled) -> int"),
              [](bool enabled) { return exchange(Mode::grad(), enabled ? 1 : 0); });
  library.def(with_effects("exit_grad_mode(int saved) -> ()"),
              [](int64_t saved) { Mode::grad().write(saved); });
  library.def(with_effects("enter_autocast(str device_type, ScalarType? dtype) -> int"),
              enter_autocast);
  library.def(with_effects("exit_autocast(str device_type, int saved) -> ()"),
              [](const std::string& type, int64_t saved) { Mode::autocast(type).write(saved); });
}

Mode Mode::autocast(const std::string& device_type) { return {c10::Device(device_type).type()}; }

int64_t Mode::read() const {
  if (!autocast_device) return c10::GradMode::is_enabled() ? 1 : 0;
  return autocast_state(at::autocast::get_autocast_dtype(*autocast_device),
                        at::autocast::is_autocast_enabled(*autocast_device));
}

void Mode::write(int64_t state) const {
  if (!autocast_device) return c10::GradMode::set_enabled(state != 0);
  at::autocast::set_autocast_dtype(*autocast_device, autocast_dtype(state));
  at::autocast::set_autocast_enabled(*autocast_device, autocast_on(state));
  clear_autocast_cache();  // Cached casts would outlive the next update of the weights.
}

void clear_autocast_cache() { at::autocast::clear_cache(); }

ModeStates::ModeStates() : pushed_settings_(pushed_settings()) {
  states_.emplace_back(Mode::grad(), Mode::grad().read());
  for (const c10::DeviceType device : at::autocast::_AUTOCAST_SUPPORTED_DEVICES) {
    states_.emplace_back(Mode{device}, Mode{device}.read());
  }
}

void ModeStates::restore() const {
  pop_settings_to(pushed_settings_);
  for (const auto& [mode, state] : states_) {
    if (mode.read() != state) mode.write(state);
  }
}

bool ModeStates::autocast_unchanged() const {
  return std::ranges::all_of(states_, [](const auto& entry) {
    const auto& [mode, then] = entry;
    const int64_t now = mode.read();
    return !mode.autocast_device || now == then || (!autocast_on(now) && !autocast_on(then));
  });
}

int64_t& ModeTracker::expected(Mode mode) {
  auto* entry = std::ranges::find(expected_.states_, mode, &std::pair<Mode, int64_t>::first);
  TORCH_CHECK(entry != expected_.states_.end(), "autocast does not support this type of device");
  return entry->second;
}

void ModeTracker::entered(const void* block, Mode mode) {
  static const Operator& enter_grad_mode = Operator::named("fxx::enter_grad_mode");
  static const Operator& enter_autocast = Operator::named("fxx::enter_autocast");
  if (muted) return;
  const int64_t state = mode.read();
  Arguments args = device_argument(mode);
  if (mode.autocast_device) {
    args.push_back(autocast_on(state) ? Argument(autocast_dtype(state)) : Argument());
  } else {
    args.emplace_back(c10::IValue(state != 0));
  }
  Node* entry = append_(mode.autocast_device ? enter_autocast : enter_grad_mode, std::move(args));
  scopes_.push_back({block, mode, std::exchange(expected(mode), state), entry});
}

void ModeTracker::exited(const void* block) {
  if (muted) return;
  const auto scope = std::ranges::find(scopes_.rbegin(), scopes_.rend(), block, &Scope::block);
  if (scope != scopes_.rend()) leave(std::prev(scope.base()));
}

void ModeTracker::sync() {
  if (muted) return;
  for (const auto& [mode, state] : expected_.states_) {
    const int64_t now = mode.read();
    if (now == state) continue;
    const bool undoes_last = !scopes_.empty() && scopes_.back().block == nullptr &&
                             scopes_.back().mode == mode && scopes_.back().before == now;
    if (undoes_last) {
      leave(std::prev(scopes_.end()));
    } else {
      entered(nullptr, mode);
    }
  }
}

bool ModeTracker::is_set(Mode mode) const {
  return std::ranges::count(scopes_, mode, &Scope::mode) > 0;
}

void ModeTracker::leave(std::vector<Scope>::iterator scope) {
  static const Operator& exit_grad_mode = Operator::named("fxx::exit_grad_mode");
  static const Operator& exit_autocast = Operator::named("fxx::exit_autocast");
  Arguments args = device_argument(scope->mode);
  args.emplace_back(scope->entry);
  append_(scope->mode.autocast_device ? exit_autocast : exit_grad_mode, std::move(args));
  expected(scope->mode) = scope->before;
  scopes_.erase(scope);
}

}  // namespace fxx
