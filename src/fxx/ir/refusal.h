// Why a program cannot be captured. A refusal is about the user's program; a fault of fxx's own is
// a failed TORCH_INTERNAL_ASSERT.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "fxx/ir/origin.h"

namespace fxx {

// Bounds far above real use, past which fxx refuses rather than exhaust the stack or the memory.
/// In one capture. Mostly it stops a loop that never ends.
constexpr size_t kMaxCapturedNodes = 1'000'000;
/// Symbolic numbers in one capture, with each part of an expression counted once.
constexpr size_t kMaxExpressions = 1'000'000;
/// Containers within one another, and containers in all, in one value.
constexpr int kMaxNesting = 1000;
constexpr size_t kMaxContainers = 1'000'000;

enum class Reason : uint8_t {
  BranchOnData,
  NumberFromData,
  SizeFromData,
  NeedsData,
  NoShapeRule,
  StrayTensor,
  UnknownOrigin,
  UnsupportedTensor,
  UnsupportedValue,
  UnsupportedCall,
  HiddenInput,
  GlobalState,
  ChangingState,
  ChangingNumber,
  TooManyOutcomes,
  SavedTensorHooks,
  FreshGenerator,
  SharedState,
  ReshapedOuterTensor,
  BackwardHook,
  FixedDimension,
  NarrowedDimension,
  UnlikeResults,
  HiddenBySignature,
  NotFunctional,
  NotPortable,

  // A compiled call that meets one of these breaks.
  ReadsData,
  DecidesOnData,
  ReadsDataDependentSize,
  UnknownCall,
  UnknownObject,
  OpaqueObject,
  SpecialTensor,
  CannotRebuild,
  UnknownInstruction,
  CaughtOperatorError,
  CannotUndo,
  Backward,
  OutOfOrder,
  Finalizer,
  Contended,
  Initializing,
  GraphBreak,
  Stance,
  Disabled,
  ActiveMode,
  TooLong,
  CacheFull,
};

class Refusal : public std::runtime_error {
 public:
  /// `subject` fills the blank in the reason's text, where it has one.
  explicit Refusal(Reason reason, std::string_view subject = {}, const Origin& origin = {});

  Reason reason() const { return reason_; }
  const std::string& subject() const { return subject_; }

 private:
  Reason reason_;
  std::string subject_;
};

/// Remembers the first refusal on this thread, with the place where it arose. A program may catch
/// the exception and carry on down a path that it would never take on real tensors, so the capture
/// must fail all the same.
class RefusalLog {
 public:
  explicit RefusalLog(std::function<Origin()> locate);
  RefusalLog(const RefusalLog&) = delete;
  RefusalLog& operator=(const RefusalLog&) = delete;
  ~RefusalLog();

  const std::optional<Refusal>& first() const { return first_; }

  /// Logs a refusal if a log is open on this thread, and returns it.
  static Refusal note(Reason reason, std::string_view subject = {});

 private:
  std::function<Origin()> locate_;
  std::optional<Refusal> first_;
  RefusalLog* outer_;
};

/// Logs a refusal and throws it.
[[noreturn]] void refuse(Reason reason, std::string_view subject = {});

}  // namespace fxx
