// The settings of this thread and this process that decide what operators give.
#pragma once

#include <c10/core/DispatchKeySet.h>

#include <string_view>

#include "fxx/record/modes.h"

namespace fxx::compile {

class TorchState {
 public:
  TorchState();

  /// What must see each call as the program makes it, such as a torch dispatch mode. Or nothing.
  static std::string_view observer();

  /// A guard of PyTorch's that began during a capture puts the recorder's key back when it ends.
  static void drop_stray_key();

  /// Counts autocast blocks as entered or, if negative, as left.
  static void nest_autocast(int levels);

  /// Whether forward-mode AD is on.
  static bool has_dual_level();
  bool has_saving_hooks() const { return has_saving_hooks_; }
  /// A backend drops tangents, takes a dispatch mode for a tracer, and saves other tensors than the
  /// first call, which a checkpoint would not find again.
  bool suits_backends() const {
    return !has_tangents_ && !has_saving_hooks_ && dispatch_modes_ == 0;
  }
  /// Sets grad mode and autocast as they were.
  void restore_modes() const;
  /// The name of a setting that differs, or nothing. Without `modes`, it overlooks grad mode,
  /// autocast and torch function modes.
  std::string_view difference(const TorchState& other, bool modes = true) const;

 private:
  ModeStates modes_;
  bool inference_;
  bool autocast_cache_;
  bool has_tangents_;
  bool has_saving_hooks_;
  size_t dispatch_modes_ = 0;  ///< A digest of their classes.
  c10::ScalarType default_dtype_;
  c10::DispatchKeySet excluded_;
  int64_t function_modes_;
  int disabled_functions_;
  /// They choose between kernels whose results have different strides.
  std::array<bool, 7> kernels_;
};

/// Further settings, which operators read as they run and a backend may build into its code.
class BackendSettings {
 public:
  BackendSettings();

  /// The name of a setting that differs, or nothing.
  std::string_view difference(const BackendSettings& other) const;

 private:
  int threads_;
  std::array<bool, 5> determinism_;
  std::array<int, 9> precision_;
  bool uses_nnpack_;
};

}  // namespace fxx::compile
