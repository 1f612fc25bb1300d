// How operators become native steps. A rule sees a call whose tensors are all plannable, as
// stand-ins and constants. It gives the result, or an undefined tensor to leave an ordinary call.
//
// A functional graph cannot tell how its tensors lie in memory, so a rule may choose any layout,
// and may answer a copy with the original.
#pragma once

#include <functional>
#include <unordered_map>

#include "fxx/plan/buffers.h"
#include "fxx/plan/builder.h"

namespace fxx::plan {

/// The call that is being planned.
class Site {
 public:
  Site(Builder& builder, Weights& weights, const Stack& args, const Layout& recorded)
      : builder(builder), weights(weights), args(args), recorded(recorded) {}
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;
  virtual ~Site() = default;

  /// Undefined for None.
  at::Tensor tensor(size_t index) const {
    return args[index].isTensor() ? args[index].toTensor() : at::Tensor();
  }

  /// Whether `tensor` fills a buffer that no later node reads, and that may be written over.
  virtual bool is_last_reader(const at::Tensor& tensor) = 0;

  /// The operator that alone reads the result, if its other arguments are known by now. The result
  /// itself is None among them.
  struct Follower {
    std::string_view path;
    Stack args;
  };
  virtual std::optional<Follower> follower() = 0;
  /// Takes that operator's work over, so that the result is its result. Another may follow it.
  virtual void absorb_follower() = 0;
  /// Calls another operator in the place of this one. Its result should have this layout.
  virtual at::Tensor call(std::string_view name, const Stack& arguments, const Layout& layout) = 0;

  Builder& builder;
  Weights& weights;
  const Stack& args;       ///< As the schema lists them.
  const Layout& recorded;  ///< The first result as eager has it, less any gaps and overlap.
  Stack later_results;     ///< Of an operator that has several.
};

using Rule = std::function<at::Tensor(Site&)>;

/// Rules by operator. A name is as in `add.Tensor`, or `relu` for a default overload.
class Rules {
 public:
  static const Rule* find(const Operator& op);
  void add(std::initializer_list<std::string_view> names, const Rule& rule,
           std::string_view space = "aten");

 private:
  std::unordered_map<std::string, Rule> rules_;
};

void add_pointwise_rules(Rules& rules);
void add_row_rules(Rules& rules);
void add_movement_rules(Rules& rules);
void add_product_rules(Rules& rules);
void add_image_rules(Rules& rules);
void add_norm_rules(Rules& rules);
void add_attention_rules(Rules& rules);
void add_quantized_rules(Rules& rules);

}  // namespace fxx::plan
