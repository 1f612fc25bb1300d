// fxx for C++: load, inspect, lower and run a `.pt2` file, or capture a program and save it.
//
//   fxx::Model model = fxx::Model::load("model.pt2").lower();
//   at::Tensor y = model.run({x})[0].toTensor();
//
//   fxx::capture(module, x).save("model.pt2");
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#define FXX_API __attribute__((visibility("default")))

namespace fxx::inline api {

/// Such as "0.1.0".
FXX_API const char* version();

class FXX_API Error : public std::runtime_error {
 public:
  enum class Kind : uint8_t {
    File,     ///< A file cannot be read or written.
    Input,    ///< The arguments do not fit. Nothing has run.
    Capture,  ///< A graph cannot do what the program does.
    Run,      ///< An operator or a check in the graph failed.
  };
  template <class... Parts>
  explicit Error(Kind kind, const Parts&... parts)
      : std::runtime_error(c10::str(parts...)), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

/// A size that may differ from call to call. All sizes with one name are equal.
struct Dim {
  std::string name;
  int64_t min = 0;
  int64_t max = std::numeric_limits<int64_t>::max();
};

/// One input or output. Containers are flattened, so each of their leaves has a port.
struct FXX_API Port {
  enum class Kind : uint8_t { Tensor, Number, Constant };
  struct Size {
    int64_t value;           ///< The example's, if it varies.
    std::string expression;  ///< Such as `2*batch`. Empty if it is fixed.
  };

  std::string name;  ///< Such as `x`, `batch.ids`, `output`, `output.0` or `output.logits`.
  Kind kind = Kind::Constant;
  c10::ScalarType dtype = c10::ScalarType::Undefined;  ///< Of a tensor or a number.
  std::vector<Size> sizes;
  c10::IValue constant;

  /// Such as `x: float32[batch, 3]`, `steps: int64` or `causal = True`.
  std::string str() const;
};

using Values = std::vector<c10::IValue>;
using NamedValues = std::map<std::string, c10::IValue>;
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

struct LoadOptions {
  /// Leaves the weights in the file, to be read on first use and shared among processes. Their
  /// checksums are then not verified, and nothing may write into the file while they are in use.
  bool mmap = false;
};

/// A program with its weights. Copies are handles to the same one.
class FXX_API Model {
 public:
  /// Reads the whole file and verifies its checksums. The model then no longer needs it.
  static Model load(const std::filesystem::path& path, LoadOptions options = {});
  /// Replaces `path` only once the new file is whole.
  void save(const std::filesystem::path& path) const;

  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  std::vector<Dim> dims() const;
  /// The parameters, buffers and constants themselves, as the latest call left them.
  NamedTensors state() const;
  /// The names of the state and the inputs that a call changes, such as a cache.
  std::vector<std::string> written() const;
  const std::map<std::string, std::string>& extra_files() const;
  /// One line for each node.
  std::string graph() const;

  /// A faster model for the CPU, with a frozen copy of the state. Its results differ by rounding.
  Model lower() const&;
  /// The same, but it takes over the weights that nothing else holds, so they are not held twice.
  Model lower() &&;

  /// Gives one value for each output, and updates the buffers that the model updates.
  ///
  /// `values` are for all inputs in order, or for the first of those that are neither named nor
  /// constants. It records no gradients and ignores the caller's autocast. Any number of threads
  /// may run a model that does not write to its state.
  Values run(const Values& values, const NamedValues& named = {}) const;

  struct Impl;
  explicit Model(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

 private:
  std::shared_ptr<Impl> impl_;
};

/// For an input, the output that it gets in the next call. Both may be containers, as in
/// `{"cache", "output.cache"}`, whose leaves then pair up in order.
using Feeds = std::map<std::string, std::string>;

/// Calls a model again and again, with some of its outputs as the next inputs. Nothing is copied.
class FXX_API Loop {
 public:
  /// A tensor that is fed or written to may be left out of `first`. It then starts as zeros, and as
  /// short as the model allows, like an empty cache.
  Loop(Model model, NamedValues first, const Feeds& feeds = {});

  /// Makes one call, and gives its outputs.
  Values step();

  NamedValues inputs;  ///< Of the next call.

 private:
  Model model_;
  std::map<std::string, size_t> feeds_;
};

// NOLINTBEGIN(readability-redundant-member-init): or -Wextra warns of each field left out.
struct GenerateOptions {
  int64_t max_new_tokens = 64;
  /// A row that has given one of these repeats it until all rows have.
  std::vector<int64_t> stop_tokens = {};
  /// The name of an input that gets the position of each token, if there is one.
  std::string positions = {};
  /// How many tokens the cache holds already, as in a later turn of a chat.
  int64_t first_position = 0;
  Feeds feeds = {};
  NamedValues inputs = {};  ///< Any others, for the first call.
  /// Gives a token for each row of scores. By default it takes the greatest.
  std::function<at::Tensor(const at::Tensor& scores)> choose = {};
  /// Sees the tokens of each step, one for each row.
  std::function<void(const at::Tensor& tokens)> on_tokens = {};
};

/// Continues the token ids of `prompt`, a row or a batch of rows, and gives the new ones.
///
/// The model's first input takes the ids. Its first output has scores or ids, of which the last
/// position counts. A model that is fed or writes to a tensor is taken to have a cache, and gets
/// only the newest token. Any other gets the whole text on each call.
FXX_API at::Tensor generate(const Model& model, const at::Tensor& prompt,
                            const GenerateOptions& options = {});

/// An input for `capture`. Only its shape, dtype and device matter.
struct Example {
  at::Tensor tensor;
  std::string name = {};             ///< By default `x`, or `x0`, `x1` and so on among several.
  std::map<int64_t, Dim> dims = {};  ///< By the index of each dimension that varies.
};

namespace detail {

struct Source {
  std::function<c10::IValue(const std::vector<at::Tensor>&)> function;
  NamedTensors parameters = {};
  NamedTensors buffers = {};
  std::vector<std::string> modules = {};
  std::optional<bool> training = {};
};
// NOLINTEND(readability-redundant-member-init)

FXX_API Model capture(const Source& source, std::vector<Example> examples);

template <size_t kCount, class Function>
auto spreading(Function& function) {
  return [&function](const std::vector<at::Tensor>& inputs) {
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return c10::IValue(function(at::Tensor(inputs[kIndex])...));
    }(std::make_index_sequence<kCount>());
  };
}

template <size_t kCount, class Module>
Model capture_module(Module& module, std::vector<Example> examples) {
  // A shallow copy takes whatever `forward` assigns to the members of the outermost module.
  std::shared_ptr<Module> copy;
  if constexpr (std::is_copy_constructible_v<Module>) {
    if (typeid(module) == typeid(Module)) copy = std::make_shared<Module>(std::as_const(module));
  }
  auto forward = [&](auto... inputs) { return (copy ? *copy : module).forward(inputs...); };
  const Source source{
      spreading<kCount>(forward), module.named_parameters().pairs(), module.named_buffers().pairs(),
      module.named_modules("", /*include_self=*/false).keys(), module.is_training()};
  return capture(source, std::move(examples));
}

}  // namespace detail

/// Records what `program` does to tensors like `examples`, which are `at::Tensor`s or `Example`s.
///
/// `program` is a `torch::nn::Module`, a holder or a pointer to one, or a function. It returns
/// tensors, in any tuples, vectors and `c10::Dict`s. It runs once, on tensors without data, and
/// the model gets its own copy of every other tensor that it reads.
template <class Program, class... Examples>
Model capture(Program&& program, const Examples&... examples) {
  constexpr size_t kCount = sizeof...(Examples);
  if constexpr (requires { program.named_buffers(); }) {
    return detail::capture_module<kCount>(program, {Example{examples}...});
  } else if constexpr (requires { program->named_buffers(); }) {
    return detail::capture_module<kCount>(*program, {Example{examples}...});
  } else {
    return detail::capture({detail::spreading<kCount>(program)}, {Example{examples}...});
  }
}

}  // namespace fxx::inline api
