#include "fxx/runtime/replay.h"

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "fxx/shape/tensors.h"

namespace fxx {

const std::byte* gpu_address(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().is_cuda()) return nullptr;
  return static_cast<const std::byte*>(value.toTensor().const_data_ptr());
}

Replay::Replay(const Executor& executor, const Stack& inputs, const std::vector<Use>& uses) {
  // The casts of weights belong into the graph, and their results to its pool.
  const auto restore = c10::make_scope_exit([was_on = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(was_on);
  });
  at::autocast::set_autocast_cache_enabled(false);
  graph_ = lane_.capture([&] {
    Stack values;
    for (size_t i = 0; i < inputs.size(); ++i)
      values.push_back(stand_in_for(i, inputs[i], uses[i]));
    for (const c10::IValue& result : executor.run(values))
      results_.push_back(add_result(result, values));
    for (Input& input : written_) {
      const at::Tensor& tensor = values[input.position].toTensor();
      if (!tensor.is_inference()) input.writes = tensor._version();
    }
  });
}

/// A tensor with a version counter of its own, since a capture does not really write.
c10::IValue Replay::stand_in_for(size_t position, const c10::IValue& input, Use use) {
  if (!input.isTensor()) return input;
  const at::Tensor& real = input.toTensor();
  at::Tensor tensor = real.variable_data();
  if (gpu_address(input) != nullptr) {
    const size_t bytes = spanned_bytes(real);
    if (use.is_staged) {
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(cuda::allocate(bytes));
      tensor.unsafeGetTensorImpl()->set_storage_offset(0);
    }
    auto& inputs = use.is_staged ? staged_ : use.is_written ? written_ : read_;
    inputs.push_back({position, gpu_address(tensor), bytes});
  }
  // Some operators choose their kernel by it.
  if (real.requires_grad()) tensor.set_requires_grad(true);
  return tensor;
}

size_t Replay::add_result(const c10::IValue& result, Stack& values) {
  const auto add = [&](Step step) {
    steps_.push_back(std::move(step));
    values.push_back(result);
    return values.size() - 1;
  };
  const auto find = [&](const auto& test) {
    return static_cast<size_t>(std::ranges::find_if(values,
                                                    [&](const c10::IValue& value) {
                                                      return value.isTensor() &&
                                                             test(value.toTensor());
                                                    }) -
                               values.begin());
  };
  if (result.isScalar() || result.isNone() || (result.isTensor() && !result.toTensor().defined()))
    return add({.kind = Step::Kind::Constant, .constant = result});
  TORCH_CHECK(result.isTensor() && is_plain(result.toTensor()), "a result is no plain tensor");
  const at::Tensor& tensor = result.toTensor();
  if (const size_t same = find([&](auto& t) { return t.is_same(tensor); }); same < values.size())
    return same;
  TORCH_CHECK(!tensor.is_conj() && !tensor.is_neg(), "a result is a conjugate or negative view");

  Step step{.layout = plan::Layout::of(tensor), .offset = tensor.storage_offset()};
  step.source = tensor.is_view() ? add_result(at::Tensor(tensor._base()), values)
                                 : find([&](auto& t) { return t.is_alias_of(tensor); });
  if (step.source < values.size()) {
    const at::Tensor& source = values[step.source].toTensor();
    TORCH_CHECK(source.dtype() == tensor.dtype(), "a result is a view with another dtype");
    step.kind = tensor.is_view() ? Step::Kind::View : Step::Kind::Alias;
    step.offset -= source.storage_offset();
  } else if (tensor.is_cuda()) {
    step.kind = Step::Kind::Copy;
    step.memory = tensor.storage().data();
    step.bytes = tensor.storage().nbytes();
  } else {
    step = {.kind = Step::Kind::Constant, .constant = result};
  }
  return add(std::move(step));
}

c10::IValue Replay::make(const Step& step, const Stack& values) {
  if (step.kind == Step::Kind::Constant)
    return map_tensors(step.constant, [](const at::Tensor& tensor) { return tensor.clone(); });
  if (step.kind == Step::Kind::Copy) return step.layout.on(cuda::allocate(step.bytes), step.offset);
  const auto& [dtype, sizes, strides] = step.layout;
  const at::Tensor& source = values[step.source].toTensor();
  const int64_t offset = source.storage_offset() + step.offset;
  if (step.kind == Step::Kind::View) return source.as_strided(sizes, strides, offset);
  const at::Tensor alias = source.detach();
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return alias;
}

bool Replay::finds(const Stack& inputs) const {
  const auto is_there = [&](const Input& input) {
    return gpu_address(inputs[input.position]) == input.address;
  };
  return std::ranges::all_of(read_, is_there) && std::ranges::all_of(written_, is_there);
}

bool Replay::misses_a_write(const Stack& inputs) const {
  return std::ranges::any_of(staged_, [&](const Input& copy) {
    const std::byte* begin = gpu_address(inputs[copy.position]);
    return std::ranges::any_of(written_, [&](const Input& target) {
      return begin < target.address + target.bytes && target.address < begin + copy.bytes;
    });
  });
}

Stack Replay::run(const Stack& inputs) const {
  Stack values;
  values.reserve(inputs.size() + steps_.size());
  values.insert(values.end(), inputs.begin(), inputs.end());
  for (const Step& step : steps_) values.push_back(make(step, values));
  {
    const cuda::Handle stream = cuda::driver_stream(cuda::current_device());
    const std::scoped_lock lock(lane_.mutex);
    for (const Input& input : staged_) {
      cuda::driver().copy(const_cast<std::byte*>(input.address),
                          gpu_address(inputs[input.position]), input.bytes, stream);
    }
    graph_->replay();
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (steps_[i].bytes == 0) continue;
      cuda::driver().copy(values[inputs.size() + i].toTensor().storage().mutable_data(),
                          steps_[i].memory, steps_[i].bytes, stream);
    }
  }
  for (const Input& input : written_) {
    for (int64_t n = 0; n < input.writes; ++n)
      inputs[input.position].unsafeToTensorImpl()->bump_version();
  }
  Stack results;
  results.reserve(results_.size());
  for (const size_t position : results_) results.push_back(values[position]);
  return results;
}

}  // namespace fxx
