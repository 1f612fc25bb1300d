// The settings by which PyTorch picks its kernels, such as `sdpa_kernel` and the precision of
// matrix products. Changing one emits no operator, so graphs have operators of fxx's own:
//
//   fxx.push_setting('math_sdp', 1)   ...   fxx.pop_setting('math_sdp')
//
// Outside such a pair a graph runs with whatever its caller has set.
#pragma once

#include <functional>
#include <span>

#include "fxx/ir/graph.h"

namespace fxx {

struct Setting {
  std::string_view name;
  int64_t (*read)();
  void (*write)(int64_t);

  static std::span<const Setting> all();
  /// Throws if there is none of that name.
  static const Setting& named(std::string_view name);
};

bool changes_setting(const Operator& op);

/// How many settings graphs have pushed on this thread, and not popped.
size_t pushed_settings();
void pop_settings_to(size_t count);

/// Adds the nodes that make a graph change settings where the program did.
class SettingTracker {
 public:
  using Append = std::function<void(const Operator&, Arguments)>;
  explicit SettingTracker(Append append);
  SettingTracker(const SettingTracker&) = delete;
  SettingTracker& operator=(const SettingTracker&) = delete;
  /// Puts back what the program has left changed.
  ~SettingTracker();

  /// The program has set it, if only to the value that it had: a later caller's may differ.
  void note(const Setting& setting);
  /// Catches up with changes that nobody announced.
  void sync();
  /// Leaves the settings as the program has them, also when this goes.
  void release();
  /// Pops whatever is still pushed.
  void finish();

  bool has_changed(const Setting& setting) const { return state_of(setting).has_changed; }

 private:
  struct State {
    int64_t value;
    std::vector<int64_t> earlier;  ///< One for each push.
    bool has_changed = false;
  };

  const State& state_of(const Setting& setting) const {
    return states_[&setting - Setting::all().data()];
  }
  void pop(const Setting& setting, State& state);

  Append append_;
  std::vector<State> states_;
};

}  // namespace fxx
