// Captures C++ code.
//
// The members of a C++ object cannot be listed, so the program keeps its real tensors, and the
// recorder swaps them for fakes as they reach an operator. Nothing writes to them. What the program
// can still do is to keep a fake one. That shows once the recorder is gone, and is refused.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <set>

#include "fxx/api/model.h"
#include "fxx/api/ports.h"
#include "fxx/ir/name.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/target.h"
#include "fxx/ops/torch_versions.h"
#include "fxx/record/recorder.h"
#include "fxx/runtime/executable.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

constexpr std::string_view kStayInTensors =
    "Keep the values in tensors, with torch::where in place of a branch for example.";
/// In the place of those that speak of Python.
constexpr auto kRemedies = std::to_array<std::pair<Reason, std::string_view>>({
    {Reason::BranchOnData, kStayInTensors},
    {Reason::NumberFromData, kStayInTensors},
    {Reason::NeedsData, kStayInTensors},
    {Reason::NoShapeRule, "Register a Meta kernel for it, or do this step outside the program."},
    {Reason::UnsupportedTensor, "Convert it first, with to_dense() or dequantize()."},
});

[[noreturn]] void decline(std::string_view cause, std::string_view remedy) {
  throw Error(Error::Kind::Capture, cause, '\n', remedy);
}

[[noreturn]] void report(const Refusal& refusal) {
  const std::string_view text = refusal.what();
  const size_t end = text.find('\n');
  std::string cause(text.substr(0, end));
  if (refusal.reason() == Reason::NumberFromData) cause = "this reads a number out of a tensor";
  const auto* own =
      std::ranges::find(kRemedies, refusal.reason(), &std::pair<Reason, std::string_view>::first);
  decline(cause, own != kRemedies.end() ? own->second : text.substr(end + 1));
}

/// The program's own exceptions pass as they are.
[[noreturn]] void report(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const Refusal& refusal) {
    report(refusal);
  } catch (const c10::Error& error) {
    if (touched_fake_memory(error))
      decline("the program reaches for the memory of a tensor, and capture runs without data",
              "Use tensor operations. Make a tensor from a vector before the capture.");
    if (wanted_plain_sizes(error))
      decline("the program asks for a size that varies as a plain integer",
              "Use sym_size() and the operators that end in _symint, or leave the Dim out.");
    throw;
  }
}

bool is_identifier(std::string_view name) { return is_python_name(name) && name != "self"; }

const Expr& symbol_of(const Program::Dimension& dimension) {
  return *original_expr_of(dimension.symbol);
}

/// Checks that each has a tensor, and gives each a name that Python can use as a parameter.
void complete(std::vector<Example>& examples) {
  std::set<std::string> taken;
  for (Example& example : examples) {
    std::string& name = example.name;
    if (name.empty()) name = examples.size() == 1 ? "x" : c10::str('x', taken.size());
    if (!is_identifier(name) || !taken.insert(name).second)
      throw Error(Error::Kind::Input, "an input cannot be named '", name,
                  "'. Give each its own identifier, which Python does not reserve");
    if (!example.tensor.defined())
      throw Error(Error::Kind::Input, "the example '", name, "' is an undefined tensor");
  }
}

/// The sizes of `example`, with a symbol for each `Dim`. New ones are added to `dimensions`.
Sizes declare_sizes(const Example& example, const std::shared_ptr<ExprPool>& pool,
                    std::vector<Program::Dimension>& dimensions) {
  if (example.dims.empty()) return {};
  const int64_t rank = example.tensor.dim();
  Sizes sizes(example.tensor.sym_sizes());
  for (const auto& entry : example.dims) {
    const int64_t index = entry.first;
    const Dim& dim = entry.second;
    const auto misfit = [&](const auto&... why) {
      return Error(Error::Kind::Input, "the Dim '", dim.name, "' does not fit dimension ", index,
                   " of '", example.name, "': ", why...);
    };
    if (index < -rank || index >= rank) throw misfit("the example has ", rank, " dimensions");
    if (!is_identifier(dim.name)) throw misfit("its name must be an identifier");
    if (dim.min < 0 || dim.min >= dim.max) throw misfit("it needs 0 <= min < max");
    const int64_t size = example.tensor.size(index);
    if (size < dim.min || size > dim.max) throw misfit("the size ", size, " is out of its range");

    auto known = std::ranges::find(dimensions, dim.name,
                                   [](const auto& other) { return symbol_of(other).symbol; });
    if (known == dimensions.end()) {
      known = dimensions.insert(known, {0, dim.min, dim.max});
      const Expr* symbol = pool->symbol(NumberKind::Int, range_of(*known), size, dim.name);
      known->symbol = Symbolic::scalar(pool, symbol).toSymInt();
    }
    if (known->min != dim.min || known->max != dim.max) throw misfit("another Dim has its name");
    if (const int64_t earlier = symbol_of(*known).example.value_or(0).toLong(); earlier != size)
      throw misfit("it is ", size, " here, and ", earlier, " elsewhere");
    sizes[index < 0 ? index + rank : index] = known->symbol;
  }
  return sizes;
}

/// Refuses a dimension that the program has fixed.
void require_varying(std::span<const Program::Dimension> dimensions) {
  for (const Program::Dimension& dimension : dimensions) {
    if (const std::optional<int64_t> size = dimension.symbol.maybe_as_int())
      throw Error(Error::Kind::Capture, "the program works only if the Dim '",
                  symbol_of(dimension).symbol, "' is ", *size,
                  "\nUse sym_size() and the operators that end in _symint, or leave that Dim out.");
  }
}

/// `nn::MultiheadAttention` asks whether its query, key and value are equal, where Python asks
/// whether they are one tensor. That is the answer here too, and the graph checks it.
std::optional<bool> speculate_equal(const at::Tensor& a, const at::Tensor& b, Recorder& recorder) {
  if (!is_fake(a) || !a.sym_sizes().equals(b.sym_sizes()) || recorder.literal_value(a))
    return std::nullopt;
  const bool same = a.is_same(b);
  call_operator(
      "aten::_assert_async.msg",
      {same ? a.eq(b).all() : a.ne(b).any(),
       same ? "torch::equal was captured as true for a tensor and itself, but it has a NaN"
            : "torch::equal was captured as false for two tensors, but they are equal"});
  return same;
}

/// Copies of tensors, which share memory where the originals do.
class Copies {
 public:
  at::Tensor of(const at::Tensor& real) {
    const c10::InferenceMode normal_tensors(false);
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
    if (const auto known = tensors_.find(real.unsafeGetTensorImpl()); known != tensors_.end())
      return known->second.copy;
    const at::Tensor before = real.tensor_data();
    c10::Storage& storage = storages_[real.storage().unsafeGetStorageImpl()];
    if (!storage)
      storage =
          at::empty({0}, real.options().dtype(c10::kByte)).set_(real.storage()).clone().storage();
    const at::Tensor copy = at::empty({0}, real.options())
                                .set_(storage, real.storage_offset(), real.sizes(), real.strides());
    copy._set_conj(real.is_conj());
    copy._set_neg(real.is_neg());
    copy.set_requires_grad(real.requires_grad());
    tensors_.emplace(real.unsafeGetTensorImpl(), Entry{real, before, copy});
    return copy;
  }

  /// Takes back `set_data`, which passes no dispatcher. Says whether there was any.
  bool restore_originals() const {
    bool any = false;
    for (const auto& [impl, entry] : tensors_) {
      if (entry.real.storage().unsafeGetStorageImpl() ==
          entry.before.storage().unsafeGetStorageImpl())
        continue;
      entry.real.unsafeGetTensorImpl()->shallow_copy_from(entry.before.getIntrusivePtr());
      any = true;
    }
    return any;
  }

 private:
  struct Entry {
    at::Tensor real;
    at::Tensor before;
    at::Tensor copy;
  };
  std::unordered_map<const c10::TensorImpl*, Entry> tensors_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
};

bool describes(const TensorSpec& spec, const at::Tensor& tensor) {
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return known(a.sym_eq(b)); };
  return spec.dtype == tensor.scalar_type() &&
         std::ranges::equal(spec.sizes, tensor.sym_sizes(), same) &&
         std::ranges::equal(spec.strides, tensor.sym_strides(), same) &&
         same(spec.storage_offset, tensor.sym_storage_offset());
}

/// The fake tensors that a C++ program has been given. It keeps none of them alive.
class Fakes {
 public:
  void add(const at::Tensor& tensor, const Recorder& recorder) {
    Node* node = recorder.node_of(tensor);
    if (node == nullptr) return;
    // A spec does not tell a conjugate from its original.
    by_storage_[storage_of(tensor)].push_back({decltype(Fake::tensor)(tensor.getIntrusivePtr()),
                                               tensor.storage().getWeakStorageImpl(), node,
                                               !tensor.is_conj() && !tensor.is_neg()});
  }

  /// After a change of shape in place, the earlier nodes on that memory describe it no longer.
  void forget_views_of(const at::Tensor& tensor) {
    for (Fake& fake : by_storage_[storage_of(tensor)]) fake.is_described = false;
  }

  /// `torch::tensor` and `data()` copy a `TensorImpl` without the dispatcher. This records such a
  /// copy as a `detach` of the tensor that it came from.
  void adopt(const at::Tensor& tensor, Recorder& recorder) {
    static const Operator& detach = Operator::named("aten::detach");
    if (!is_fake(tensor) || recorder.node_of(tensor) || tensor.is_conj() || tensor.is_neg()) return;
    for (const Fake& fake : by_storage_[storage_of(tensor)]) {
      if (!fake.is_described || !describes(*fake.node->value.tensor(), tensor)) continue;
      recorder.record_node(&detach, {fake.node}, tensor);
      return add(tensor, recorder);
    }
  }

  /// Those that someone still holds, each with a node that gives it.
  std::vector<std::pair<at::Tensor, Node*>> alive() const {
    std::vector<std::pair<at::Tensor, Node*>> alive;
    for (const auto& [storage, fakes] : by_storage_) {
      for (const Fake& fake : fakes) {
        if (!fake.tensor.expired()) alive.emplace_back(fake.tensor.lock(), fake.node);
      }
    }
    return alive;
  }

 private:
  struct Fake {
    Pin<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Pin<c10::StorageImpl> storage;
    Node* node;
    bool is_described = true;
  };
  std::unordered_map<const c10::StorageImpl*, std::vector<Fake>> by_storage_;
};

class CaptureSession final : public Host {
 public:
  CaptureSession(const detail::Source& source, const std::vector<Example>& examples)
      : source_(source), examples_(examples) {}

  archive::Package run() {
    const RefusalLog log([] { return Origin(); });
    const std::exception_ptr failure = record();
    const bool keeps_tensors = fill_kept_tensors();
    const bool sets_data = copies_.restore_originals();
    if (const std::optional<Refusal>& refusal = log.first()) report(*refusal);
    if (failure) report(failure);
    if (keeps_tensors || sets_data) {
      decline("the program stores a tensor in a member or a global, which a graph cannot repeat",
              "Return it, or update a buffer with copy_(). To fill a cache, call the program once "
              "before the capture.");
    }
    require_varying(program_.dimensions);
    return std::move(package_);
  }

 private:
  std::exception_ptr record() {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const ModeStates modes;
    std::exception_ptr failure;
    Recorder recorder(*graph_, *this);
    try {
      call_program(recorder);
    } catch (...) {
      failure = std::current_exception();
    }
    modes.restore();
    return failure;
  }

  void call_program(Recorder& recorder) {
    for (const auto& [path, tensor] : source_.parameters)
      add_state(InputKind::Parameter, path, tensor, recorder.add_state("p_" + path, tensor));
    for (const auto& [path, tensor] : source_.buffers)
      add_state(InputKind::Buffer, path, tensor, recorder.add_state("b_" + path, tensor));
    std::vector<at::Tensor> inputs;
    for (const Example& example : examples_) {
      const Sizes sizes = declare_sizes(example, recorder.pool(), program_.dimensions);
      fakes_.add(inputs.emplace_back(recorder.add_input(example.name, example.tensor, sizes)),
                 recorder);
      program_.inputs.push_back(
          {InputKind::User, example.name, false, recorder.node_of(inputs.back())});
      package_.argument_names.push_back(example.name);
    }
    Stack leaves;
    package_.format.arguments =
        flatten(std::tuple(c10::ivalue::Tuple::create(Stack(inputs.begin(), inputs.end())),
                           c10::Dict<std::string, at::Tensor>()),
                leaves);
    leaves.clear();
    package_.format.result = flatten(source_.function(inputs), leaves);
    for_each_tensor(leaves, [&](const at::Tensor& leaf) { fakes_.adopt(leaf, recorder); });
    recorder.touch(leaves);
    recorder.finish(leaves);
    program_.graph = graph_;
    program_.modules = source_.modules;
    program_.sensitivity = recorder.sensitivity();
    program_.training = source_.training;
  }

  void add_state(InputKind kind, std::string path, const at::Tensor& real, const Node* node) {
    const at::Tensor copy = copies_.of(real);
    program_.inputs.insert(program_.inputs.begin() + std::ssize(package_.state),
                           {kind, std::move(path), kind != InputKind::Constant, node});
    package_.state.push_back(copy);
  }

  Node* lift_constant(const at::Tensor& real, bool /*literal*/, const AddInput& add) override {
    std::string path = c10::str("lifted_tensor_", constants_++);
    while (std::ranges::count(program_.inputs, path, &Program::Input::path) > 0) path += '_';
    Node* placeholder = add("c_" + path);
    add_state(InputKind::Constant, path, real, placeholder);
    return placeholder;
  }

  /// Makes the same call again, only to see its results.
  std::optional<Stack> expand(const Operator& op, c10::DispatchKeySet /*keys*/,
                              const Stack& arguments) override {
    if (std::exchange(is_repeating_, false)) return std::nullopt;
    Recorder& recorder = *Recorder::listening();
    for_each_tensor(arguments, [&](const at::Tensor& tensor) { fakes_.adopt(tensor, recorder); });
    if (op.path() == "aten.equal.default") {
      if (const auto answer =
              speculate_equal(arguments[0].toTensor(), arguments[1].toTensor(), recorder))
        return Stack{*answer};
    }
    if (op.handle().hasTag(at::Tag::inplace_view)) fakes_.forget_views_of(arguments[0].toTensor());
    is_repeating_ = true;
    Stack results = arguments;
    op.handle().callBoxed(results);
    for_each_tensor(results, [&](const at::Tensor& tensor) { fakes_.add(tensor, recorder); });
    return results;
  }

  /// A fake tensor would leave its holder useless, so it gets the values that a call on the
  /// examples would have given it. Says whether there were any.
  bool fill_kept_tensors() {
    const auto kept = fakes_.alive();
    if (kept.empty()) return false;
    Arguments nodes;
    for (const auto& [tensor, node] : kept) nodes.emplace_back(node);
    if (graph_->last()->opcode() == Opcode::Output) graph_->erase(*graph_->last());
    graph_->output(std::move(nodes));
    const c10::NoGradGuard no_grad;
    Stack inputs(package_.state.begin(), package_.state.end());
    for (const Example& example : examples_) inputs.emplace_back(example.tensor.clone());
    const Stack values = Executable(Program::of(graph_)).run(inputs);
    for (size_t i = 0; i < kept.size(); ++i) {
      c10::TensorImpl& impl = *kept[i].first.unsafeGetTensorImpl();
      impl.shallow_copy_from(values[i].toTensor().getIntrusivePtr());
      impl.set_autograd_meta(nullptr);
    }
    return true;
  }

  const detail::Source& source_;
  const std::vector<Example>& examples_;
  archive::Package package_;
  Program& program_ = package_.program;
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  Copies copies_;
  Fakes fakes_;
  size_t constants_ = 0;
  bool is_repeating_ = false;
};

}  // namespace

Model detail::capture(const Source& source, std::vector<Example> examples) {
  complete(examples);
  return make_model(CaptureSession(source, examples).run());
}

}  // namespace fxx
