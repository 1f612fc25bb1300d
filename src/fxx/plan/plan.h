// A graph made ready for one set of input sizes: native kernels on buffers whose places are fixed,
// and ordinary calls for the rest. Views have become offsets and strides, and are no steps at all.
#pragma once

#include <variant>

#include "fxx/interpreter/operands.h"
#include "fxx/interpreter/storage.h"
#include "fxx/plan/layout.h"
#include "fxx/targets/cpu/int8/layer.h"
#include "fxx/targets/cpu/tasks.h"

namespace fxx::plan {

using BufferId = uint32_t;

struct Buffer {
  enum class Kind : uint8_t {
    Arena,      ///< A stretch of the workspace, which other buffers use before and after it.
    Constant,   ///< It belongs to the plan.
    Allocated,  ///< Anew on each call, since it is large or an ordinary call may keep it.
    Given,      ///< By the caller, or as the result of an ordinary call.
  };

  Kind kind;
  size_t bytes = 0;
  size_t offset = 0;     ///< In the arena.
  c10::Storage storage;  ///< Of a constant.
  bool is_input = false;
  bool is_updated =
      false;  ///< The caller will copy a result to this input, so steps may write to it.
};

/// A tensor in a buffer.
struct View {
  BufferId buffer;
  int64_t offset;
  Layout layout;
};

/// An ordinary call. Its operands refer to slots, which also hold the values that are boxed.
struct FallbackCall {
  struct Input {
    uint32_t slot;
    std::variant<View, c10::IValue> value;
  };
  struct Result {
    size_t index;  ///< Among the results, or in the list that is the only one.
    View view;
  };

  Target target;
  std::vector<Operand> operands;
  std::vector<Input> inputs;
  std::vector<Result> results;
  std::optional<uint32_t> boxed_result;  ///< A slot.
  std::vector<uint32_t> spent_slots;     ///< Nothing reads them later.
  std::string_view reason;               ///< Why it is no kernel.
  bool lacks_sizes = false;              ///< Whether nothing else keeps it from being one.
};

struct Int8Call {
  std::shared_ptr<const int8::Layer> layer;
  View input;
  std::optional<View> residual;
  View result;
};

struct Step {
  const Node* node;
  std::variant<kernels::Elementwise, kernels::Gemm, kernels::Attention, kernels::AttentionBackward,
               kernels::Window, kernels::WeightGradient, kernels::Moments, Int8Call, FallbackCall>
      task;
  std::vector<BufferId> reads;
  std::vector<BufferId> writes;
  std::vector<BufferId> allocates;
  std::vector<BufferId> releases;
};

/// What one call works in. It serves any plan, one at a time.
struct Workspace {
  c10::Storage arena;
  PagePool pages;
  std::vector<std::byte*> addresses;
  std::vector<c10::Storage> storages;
  Stack slots;
  Stack stack;
};

/// Immutable, so threads may run it at once, each in a workspace of its own.
struct Plan {
  /// The inputs must have the sizes and dtypes that the plan was made for, and may have any
  /// strides. A failure leaves the workspace unfit for use.
  /// `release_inputs` is called once the plan holds its inputs. If the caller then drops them, each
  /// is freed after its last reader.
  Stack run(const Stack& values, Workspace& workspace,
            c10::function_ref<void()> release_inputs = nullptr) const;
  bool has_kernels() const;
  /// One line for each step.
  std::string str() const;

  std::shared_ptr<const Graph> graph;
  /// For each input that is read: its position, and its view or its slot.
  std::vector<std::pair<size_t, std::variant<View, uint32_t>>> inputs;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;  ///< The last is a call without a target, whose operand is the results.
  std::vector<size_t> quantized;  ///< The products among them that can use nibbles.
  size_t arena_bytes = 0;
  size_t slot_count = 0;
  size_t own_bytes =
      0;  ///< About what it holds besides the weights, as in masks that it has computed.
};

/// Decides when each buffer is allocated and released, or where in the arena it lies.
void assign_memory(Plan& plan, size_t largest_in_arena);

}  // namespace fxx::plan
