#include "fxx/record/settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <limits>

namespace fxx {
namespace {

using at::Context;
using Backend = at::Float32Backend;
using Layer = at::Float32Op;
using Precision = at::Float32Precision;

template <auto kRead, auto kWrite>
constexpr Setting flag(std::string_view name) {
  return {name, []() -> int64_t { return (at::globalContext().*kRead)() ? 1 : 0; },
          [](int64_t on) { (at::globalContext().*kWrite)(on != 0); }};
}

/// 0 for float32 itself, 1 for TF32 and 2 for bfloat16.
int64_t coarseness(Backend backend, Layer layer) {
  const Precision precision = at::globalContext().float32Precision(backend, layer);
  return precision == Precision::BF16 ? 2 : precision == Precision::TF32 ? 1 : 0;
}

template <Layer kLayer>
constexpr Setting onednn_precision(std::string_view name) {
  return {name, [] { return coarseness(Backend::MKLDNN, kLayer); },
          [](int64_t level) {
            constexpr std::array kLevels = {Precision::IEEE, Precision::TF32, Precision::BF16};
            at::globalContext().setFloat32Precision(Backend::MKLDNN, kLayer, kLevels.at(level));
          }};
}

constexpr auto kSettings = std::to_array<Setting>({
    {"float32_matmul_precision",
     [] {
       return std::max(coarseness(Backend::MKLDNN, Layer::MATMUL),
                       coarseness(Backend::CUDA, Layer::MATMUL));
     },
     [](int64_t level) {
       constexpr std::array kLevels = {"highest", "high", "medium"};
       at::globalContext().setFloat32MatmulPrecision(kLevels.at(level));
     }},
    onednn_precision<Layer::CONV>("mkldnn_conv_precision"),
    onednn_precision<Layer::RNN>("mkldnn_rnn_precision"),
    {"cudnn_allow_tf32", [] { return coarseness(Backend::CUDA, Layer::CONV); },
     [](int64_t on) { at::globalContext().setAllowTF32CuDNN(on != 0); }},
    {"flush_denormal",
     []() -> int64_t {
       const volatile float tiny = std::numeric_limits<float>::denorm_min();
       return tiny == 0 ? 1 : 0;
     },
     [](int64_t on) { Context::setFlushDenormal(on != 0); }},
    // 2 stands for `warn_only`.
    {"deterministic_algorithms",
     []() -> int64_t {
       const Context& context = at::globalContext();
       return !context.deterministicAlgorithms()          ? 0
              : context.deterministicAlgorithmsWarnOnly() ? 2
                                                          : 1;
     },
     [](int64_t level) { at::globalContext().setDeterministicAlgorithms(level != 0, level == 2); }},
    flag<&Context::userEnabledFlashSDP, &Context::setSDPUseFlash>("flash_sdp"),
    flag<&Context::userEnabledMemEfficientSDP, &Context::setSDPUseMemEfficient>(
        "mem_efficient_sdp"),
    flag<&Context::userEnabledMathSDP, &Context::setSDPUseMath>("math_sdp"),
    flag<&Context::userEnabledCuDNNSDP, &Context::setSDPUseCuDNN>("cudnn_sdp"),
    flag<&Context::userEnabledOverrideableSDP, &Context::setSDPUseOverrideable>("overrideable_sdp"),
    flag<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>("mkldnn"),
    flag<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>("nnpack"),
    flag<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>("cudnn"),
    flag<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>("cudnn_benchmark"),
    flag<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>("cudnn_deterministic"),
    {"anomaly_detection", []() -> int64_t { return torch::autograd::AnomalyMode::is_enabled(); },
     [](int64_t on) { torch::autograd::AnomalyMode::set_enabled(on != 0); }},
    {"num_threads", []() -> int64_t { return at::get_num_threads(); },
     [](int64_t count) { at::set_num_threads(static_cast<int>(count)); }},
});

/// With the value that each had before.
thread_local std::vector<std::pair<const Setting*, int64_t>> pushed;

void push_setting(const std::string& name, int64_t value) {
  const Setting& setting = Setting::named(name);
  pushed.emplace_back(&setting, setting.read());
  setting.write(value);
}

void pop_setting(const std::string& name) {
  const Setting* setting = &Setting::named(name);
  const auto latest = std::ranges::find_if(
      pushed.rbegin(), pushed.rend(), [&](const auto& entry) { return entry.first == setting; });
  TORCH_CHECK(latest != pushed.rend(), "the setting '", name, "' was not pushed");
  setting->write(latest->second);
  pushed.erase(std::next(latest).base());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  library.def("push_setting(str name, int value) -> ()", push_setting);
  library.def("pop_setting(str name) -> ()", pop_setting);
}

std::span<const Setting> Setting::all() { return kSettings; }

const Setting& Setting::named(std::string_view name) {
  const auto* found = std::ranges::find(kSettings, name, &Setting::name);
  TORCH_CHECK(found != kSettings.end(), "there is no setting named '", name, "'");
  return *found;
}

bool changes_setting(const Operator& op) {
  return op.path() == "fxx.push_setting.default" || op.path() == "fxx.pop_setting.default";
}

size_t pushed_settings() { return pushed.size(); }

void pop_settings_to(size_t count) {
  for (; pushed.size() > count; pushed.pop_back()) pushed.back().first->write(pushed.back().second);
}

SettingTracker::SettingTracker(Append append) : append_(std::move(append)) {
  for (const Setting& setting : kSettings) states_.push_back({setting.read()});
}

SettingTracker::~SettingTracker() {
  for (const Setting& setting : kSettings) {
    const std::vector<int64_t>& earlier = state_of(setting).earlier;
    if (!earlier.empty() && setting.read() != earlier.front()) setting.write(earlier.front());
  }
}

void SettingTracker::note(const Setting& setting) {
  static const Operator& push = Operator::named("fxx::push_setting");
  State& state = states_[&setting - kSettings.data()];
  const int64_t now = setting.read();
  state.has_changed = true;
  // A block puts back the value that it found, which in the graph is the caller's.
  if (!state.earlier.empty() && state.earlier.back() == now) return pop(setting, state);
  state.earlier.push_back(std::exchange(state.value, now));
  append_(push, {c10::IValue(setting.name), c10::IValue(now)});
}

void SettingTracker::pop(const Setting& setting, State& state) {
  static const Operator& pop = Operator::named("fxx::pop_setting");
  state.value = state.earlier.back();
  state.earlier.pop_back();
  append_(pop, {c10::IValue(setting.name)});
}

void SettingTracker::sync() {
  for (const Setting& setting : kSettings) {
    if (setting.read() != state_of(setting).value) note(setting);
  }
}

void SettingTracker::release() {
  for (State& state : states_) state.earlier.clear();
}

void SettingTracker::finish() {
  for (const Setting& setting : kSettings) {
    State& state = states_[&setting - kSettings.data()];
    if (state.earlier.empty()) continue;
    while (!state.earlier.empty()) pop(setting, state);
    setting.write(state.value);
  }
}

}  // namespace fxx
