#include "fxx/runtime/open_inputs.h"

#include <algorithm>
#include <bit>

#include "fxx/ir/words.h"
#include "fxx/passes/effects.h"

namespace fxx {
namespace {

/// Sizes that come this many times more in a row are likely to stay.
constexpr int kSteady = 3;
/// A choice is worth a try once the same inputs have been new this many times in a row.
constexpr int kTrend = 3;

void describe(const c10::IValue& input, PlanCache::Key& key) {
  if (input.isTensor()) {
    const at::Tensor& tensor = input.toTensor();
    key.push_back((tensor.dim() << 8) + static_cast<int64_t>(tensor.scalar_type()));
    key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    if (tensor.layout() == c10::kStrided)
      key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  } else if (input.isInt() || input.isDouble() || input.isBool()) {
    const c10::Scalar number = input.toScalar();
    key.push_back(-1 - static_cast<int64_t>(number.type()));
    key.push_back(input.isDouble() ? std::bit_cast<int64_t>(input.toDouble()) : number.toLong());
  }
}

/// Whether the layers have their kernels, and most other work does.
bool pays(const plan::Plan& plan) {
  constexpr Words kLayers("linear addmm mm conv1d conv2d conv3d convolution");
  int64_t balance = 0;
  bool has_product = false;
  for (const plan::Step& step : plan.steps) {
    const auto* call = std::get_if<plan::FallbackCall>(&step.task);
    if (call != nullptr && call->lacks_sizes && kLayers.contains(operation_of(*step.node)))
      return false;
    balance += call == nullptr ? 1 : call->lacks_sizes ? -1 : 0;
    has_product = has_product || std::holds_alternative<kernels::Gemm>(step.task);
  }
  return has_product && balance >= 0;
}

}  // namespace

PlanCache::Key OpenInputs::key(const Stack& inputs, const Choice& open) const {
  PlanCache::Key key;
  key.reserve(2 + (6 * inputs.size()));
  key = {graph_, PlanCache::settings()};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!open.empty() && open[i]) {
      key.push_back(std::numeric_limits<int64_t>::min());
    } else {
      describe(inputs[i], key);
    }
  }
  return key;
}

std::optional<OpenInputs::Found> OpenInputs::find(PlanCache& cache, const Stack& inputs,
                                                  const PlanCache::Key& exact) {
  if (!has_choices_) return std::nullopt;
  const size_t call = c10::hash<PlanCache::Key>()(exact);
  const std::scoped_lock lock(mutex_);
  repeats_ = std::exchange(last_call_, call) == call ? repeats_ + 1 : 0;
  if (repeats_ >= kSteady) return std::nullopt;
  for (const Choice& open : good_) {
    if (auto entry = cache.find(key(inputs, open))) return Found{open, std::move(entry)};
  }
  return std::nullopt;
}

std::optional<OpenInputs::Choice> OpenInputs::note_miss(const Stack& inputs) {
  const std::scoped_lock lock(mutex_);
  if (tries_left_ == 0 || repeats_ >= kSteady) return std::nullopt;
  const bool is_first = missed_.empty();
  missed_.resize(inputs.size());
  Choice open(inputs.size());
  PlanCache::Key layout;
  for (size_t i = 0; i < inputs.size(); ++i, layout.clear()) {
    describe(inputs[i], layout);
    const size_t hash = c10::hash<PlanCache::Key>()(layout);
    open[i] = std::exchange(missed_[i], hash) != hash;
  }
  trend_ = std::exchange(last_choice_, open) == open ? trend_ + 1 : 1;
  if (is_first || std::ranges::count(open, true) == 0 || std::ranges::count(bad_, open) > 0)
    return std::nullopt;
  // A choice that has paid is worth a plan for each new size of the other inputs.
  if (std::ranges::count(good_, open) > 0) return open;
  if (trend_ < kTrend) return std::nullopt;
  --tries_left_;
  return open;
}

bool OpenInputs::settle(const Choice& open, const plan::Plan* plan) {
  const bool is_good = plan != nullptr && pays(*plan);
  const std::scoped_lock lock(mutex_);
  std::erase(good_, open);
  (is_good ? good_ : bad_).push_back(open);
  has_choices_ = !good_.empty();
  repeats_ = 0;
  return is_good;
}

}  // namespace fxx
