#include "fxx/api/model.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "fxx/api/ports.h"
#include "fxx/archive/atomic_file.h"
#include "fxx/interpreter/conditions.h"
#include "fxx/interpreter/input_check.h"
#include "fxx/ir/print.h"
#include "fxx/passes/alternatives.h"
#include "fxx/record/recorder.h"
#include "fxx/runtime/lowered.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

/// Without libtorch's backtrace, and with the node if it came from one.
std::string message_of(const std::exception& error) {
  if (const auto* own = dynamic_cast<const c10::Error*>(&error)) return own->msg();
  if (const auto* context = dynamic_cast<const NodeError*>(&error)) {
    try {
      std::rethrow_if_nested(error);
    } catch (const std::exception& cause) {
      return message_of(cause) + '\n' + context->describe();
    }
  }
  return error.what();
}

/// Lets only `Error`s out of `work`. `context` begins the message of any other exception.
template <class Work>
auto reporting(Error::Kind kind, std::string_view context, const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    throw;
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error(kind, "cannot write '", error.path1().string(), "': ", error.code().message());
  } catch (const std::exception& error) {
    throw Error(kind, context, message_of(error));
  }
}

bool differentiates(const Graph& graph) {
  static const Operator& gradient = Operator::named("fxx::autograd_grad");
  for (const Node& node : graph.nodes()) {
    if (operator_of(node) == &gradient) return true;
  }
  return false;
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Error(Error::Kind::Input, parts...);
}

InputCheck::Mismatch mismatch(const InputCheck& check, const c10::IValue& value, const Port& port,
                              const Value& recorded) {
  if (port.kind != Port::Kind::Constant) return check.mismatch(value, recorded);
  if (same_constant(value, port.constant)) return {};
  return c10::str("is ", describe_boxed(value), ", but the program was exported with ",
                  describe_boxed(port.constant));
}

/// One value for each port, with the constants filled in.
Stack bind_arguments(const std::vector<Port>& ports, const Values& values,
                     const NamedValues& named) {
  if (named.empty() && values.size() == ports.size()) return values;
  for (const auto& [name, value] : named) {
    if (std::ranges::find(ports, name, &Port::name) == ports.end())
      reject("there is no input '", name, "'. The program takes ", list_ports(ports));
  }
  Stack arguments;
  auto next = values.begin();
  for (const Port& port : ports) {
    if (const auto found = named.find(port.name); found != named.end()) {
      arguments.push_back(found->second);
    } else if (port.kind == Port::Kind::Constant) {
      arguments.push_back(port.constant);
    } else if (next != values.end()) {
      arguments.push_back(*next++);
    } else {
      reject("the input '", port.name, "' is missing. The program takes ", list_ports(ports));
    }
  }
  if (next != values.end())
    reject("there are too many inputs. The program takes ", list_ports(ports));
  return arguments;
}

/// `ports` and `arguments` are for the inputs of `program` that come after `state`.
void check_arguments(const Program& program, const std::vector<Port>& ports, const Stack& arguments,
                     std::span<const at::Tensor> state) {
  InputCheck check(program.dimensions, program.sensitivity.strides);
  const auto recorded = [&](size_t i) -> const Value& {
    return program.inputs[state.size() + i].placeholder->value;
  };
  for (size_t i = 0; i < ports.size(); ++i) check.observe(arguments[i], recorded(i), ports[i].name);
  for (size_t i = 0; i < ports.size(); ++i) {
    if (const InputCheck::Mismatch reason = mismatch(check, arguments[i], ports[i], recorded(i)))
      reject("the input '", ports[i].name, "' ", *reason);
  }
  if (program.updates.empty()) return;
  Stack inputs(state.begin(), state.end());
  inputs.insert(inputs.end(), arguments.begin(), arguments.end());
  if (const std::optional<std::string> shared = find_shared_update(program, inputs))
    reject(*shared);
}

}  // namespace

struct Model::Impl {
  explicit Impl(archive::Package contents)
      : package(std::move(contents)),
        inputs(input_ports(package)),
        outputs(output_ports(package)),
        needs_grad_mode(differentiates(*package.program.graph)),
        has_updates(any_variant(package.program, [](auto& it) { return !it.updates.empty(); })) {
    for (size_t i = 0; i <= package.program.alternatives.size(); ++i)
      executables.emplace_back(variant_of(package.program, i));
  }

  /// Only a program with updates changes `package.state`.
  std::unique_lock<std::mutex> lock() {
    return has_updates ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
  }

  Stack with_state(const Stack& arguments) const {
    Stack all(package.state.begin(), package.state.end());
    all.insert(all.end(), arguments.begin(), arguments.end());
    return all;
  }

  Stack execute(size_t variant, const Stack& arguments) {
    Stack results = executables[variant].run(with_state(arguments));
    const c10::NoGradGuard no_grad;
    for (c10::IValue& result : results) {
      if (result.isTensor() && result.toTensor().requires_grad())
        result = result.toTensor().detach();
    }
    auto result = results.begin();
    for (const auto& [input, in_place] : variant_of(package.program, variant).updates) {
      if (!in_place) package.state[input] = result->toTensor();
      ++result;
    }
    results.erase(results.begin(), result);
    return results;
  }

  /// With all its weights as ordinary tensors.
  archive::Package unpacked() const {
    archive::Package copy = package;
    if (lowered) copy.state = lowered->frozen().state;
    return copy;
  }

  Stack execute_plan(const Lowered& plans, const Stack& arguments) {
    Stack results = plans.run(arguments);
    if (any_variant(package.program, rebinds_state)) package.state = plans.state();
    return results;
  }

  archive::Package package;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::deque<Executable> executables;  ///< One for each variant.
  std::optional<Lowered> lowered;
  bool needs_grad_mode;
  bool has_updates;
  std::mutex mutex;
};

namespace {

Model lower_package(archive::Package package) {
  return reporting(Error::Kind::Run, "cannot lower the program: ", [&] {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Host host;
    const Program program = for_inference(package.program, package.state);
    Frozen frozen = freeze(program, std::exchange(package.state, {}), host);
    package.program = frozen.program;
    package.preserved.clear();
    const auto impl = std::make_shared<Model::Impl>(std::move(package));
    // Plans run with gradients off.
    impl->package.state =
        impl->needs_grad_mode ? frozen.state : impl->lowered.emplace(std::move(frozen)).state();
    return Model(impl);
  });
}

}  // namespace

const char* api::version() { return FXX_VERSION; }

Model make_model(archive::Package package) {
  return Model(std::make_shared<Model::Impl>(std::move(package)));
}

Model Model::load(const std::filesystem::path& path, LoadOptions options) {
  // Buffers made in inference mode could not be updated outside it.
  const c10::InferenceMode normal_tensors(false);
  return reporting(Error::Kind::File, "cannot load '" + path.string() + "': ", [&] {
    return make_model(archive::read(archive::Source::file(path, options.mmap)));
  });
}

void Model::save(const std::filesystem::path& path) const {
  const auto lock = impl_->lock();
  reporting(Error::Kind::File, "cannot save '" + path.string() + "': ", [&] {
    archive::AtomicFile file(path);
    archive::write(impl_->unpacked(), [&](std::string_view data) { file.write(data); });
    file.commit();
  });
}

const std::vector<Port>& Model::inputs() const { return impl_->inputs; }
const std::vector<Port>& Model::outputs() const { return impl_->outputs; }

std::vector<Dim> Model::dims() const {
  std::vector<Dim> dims;
  for (const Program::Dimension& dimension : served_dimensions(impl_->package.program))
    dims.push_back({original_expr_of(dimension.symbol)->symbol, dimension.min, dimension.max});
  return dims;
}

NamedTensors Model::state() const {
  const auto lock = impl_->lock();
  NamedTensors state;
  for (const at::Tensor& tensor : impl_->unpacked().state)
    state.emplace_back(impl_->package.program.inputs[state.size()].path, tensor);
  return state;
}

const std::map<std::string, std::string>& Model::extra_files() const {
  return impl_->package.extra_files;
}

std::string Model::graph() const { return format_graph(*impl_->package.program.graph); }

std::vector<std::string> Model::written() const {
  const Program& program = impl_->package.program;
  const std::vector<bool> is_written = written_inputs(program);
  const size_t state = program.state_count();
  std::vector<std::string> names;
  for (size_t i = 0; i < is_written.size(); ++i) {
    if (is_written[i])
      names.push_back(i < state ? program.inputs[i].path : inputs()[i - state].name);
  }
  return names;
}

Model Model::lower() const& {
  const auto lock = impl_->lock();
  return lower_package(impl_->unpacked());
}

Model Model::lower() && {
  if (impl_.use_count() > 1) return lower();
  archive::Package package = impl_->unpacked();
  impl_.reset();
  return lower_package(std::move(package));
}

Values Model::run(const Values& values, const NamedValues& named) const {
  const auto lock = impl_->lock();
  const c10::AutoGradMode grad_mode(impl_->needs_grad_mode);
  size_t variant = 0;
  const Stack arguments = reporting(Error::Kind::Input, "", [&] {
    Stack bound = bind_arguments(impl_->inputs, values, named);
    const Program& program = impl_->package.program;
    const Stack asked =
        impl_->lowered || program.conditions.empty() ? bound : impl_->with_state(bound);
    variant = select_variant(program, asked);
    check_arguments(variant_of(program, variant), impl_->inputs, bound, impl_->package.state);
    if (const std::optional<std::string> unmet =
            find_unmet_condition(variant_of(program, variant), asked))
      throw Error(Error::Kind::Input, *unmet);
    return bound;
  });
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return reporting(Error::Kind::Run, "", [&] {
    const std::optional<Lowered>& lowered = impl_->lowered;
    return lowered ? impl_->execute_plan(*lowered, arguments) : impl_->execute(variant, arguments);
  });
}

}  // namespace fxx
