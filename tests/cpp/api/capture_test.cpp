// The public API, through libfxx. Files from Python are in tests/python/deployment.
#include <ATen/autocast_mode.h>
#include <gtest/gtest.h>
#include <torch/nn/modules.h>
#include <torch/version.h>
#include <unistd.h>

#include <thread>

#include "fxx/fxx.h"

namespace {

namespace nn = torch::nn;
using at::Tensor;
using fxx::Example;
using Kind = fxx::Error::Kind;

Example batched(const Tensor& tensor) { return {tensor, "x", {{0, {"batch", 1}}}}; }

fxx::Model reloaded(const fxx::Model& model) {
  const std::filesystem::path path = c10::str(testing::TempDir(), "fxx é ", getpid(), ".pt2");
  model.save(path);
  fxx::Model loaded = fxx::Model::load(path);
  std::filesystem::resize_file(path, 0);  // The model owns its weights.
  std::filesystem::remove(path);
  return loaded;
}

void expect_error(Kind kind, std::string_view part, const std::function<void()>& work) {
  try {
    work();
    ADD_FAILURE() << "no error with: " << part;
  } catch (const fxx::Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_NE(std::string_view(error.what()).find(part), std::string_view::npos) << error.what();
  }
}

/// Compares with eager on a new input of the given sizes: as captured, from a file, and lowered.
template <class Module>
void check_module(Module module, const Example& example, at::IntArrayRef sizes) {
  module->eval();
  const fxx::Model model = fxx::capture(module, example);
  const Tensor x = torch::randn(sizes);
  const torch::NoGradGuard no_grad;
  const Tensor expected = module->forward(x);
  EXPECT_TRUE(model.run({x})[0].toTensor().equal(expected));
  EXPECT_TRUE(reloaded(model).run({x})[0].toTensor().equal(expected));
  for (const fxx::Model& lowered : {model.lower(), reloaded(model.lower())})
    EXPECT_TRUE(lowered.run({x})[0].toTensor().allclose(expected, 1e-4, 1e-5));
}

TEST(Capture, ConvolutionalLayersWithAnyBatch) {
  const nn::Sequential net(nn::Conv2d(3, 4, 3), nn::BatchNorm2d(4), nn::ReLU(), nn::MaxPool2d(2),
                           nn::Flatten(), nn::Dropout(), nn::Linear(36, 5),
                           nn::LayerNorm(nn::LayerNormOptions({5})), nn::GELU(), nn::LogSoftmax(1));
  check_module(net, batched(torch::randn({2, 3, 8, 8})), {7, 3, 8, 8});
}

TEST(Capture, TransformerLayer) {
  check_module(nn::TransformerEncoderLayer(8, 2), {torch::randn({5, 2, 8})}, {5, 2, 8});
}

TEST(Capture, EqualityOfTensorsIsChecked) {
  const auto function = [](const Tensor& a, const Tensor& b) { return a.equal(b) ? a : a + b; };
  const Tensor x = torch::randn({2});
  const fxx::Model model = reloaded(fxx::capture(function, x, x));
  EXPECT_TRUE(model.run({x, -x})[0].toTensor().equal(torch::zeros({2})));
  expect_error(Kind::Run, "they are equal", [&] { model.run({x, x}); });
}

TEST(Capture, DataOfATensorSharesItsMemory) {
  const auto function = [](const Tensor& x) {
    const Tensor y = x.sin();
    y.t().data()[0].zero_();
    return y.data();
  };
  const Tensor x = torch::randn({2, 2});
  EXPECT_TRUE(fxx::capture(function, x * 2).run({x})[0].toTensor().equal(function(x)));
}

TEST(Capture, NestedResultsOfARecurrentLayer) {
  nn::LSTM lstm(3, 4);
  const fxx::Model model = reloaded(fxx::capture(lstm, torch::randn({5, 2, 3})));
  EXPECT_EQ(model.outputs().at(2).str(), "output.1.1: float32[1, 2, 4]");
  const Tensor x = torch::randn({5, 2, 3});
  EXPECT_TRUE(model.run({x})[2].toTensor().allclose(std::get<1>(std::get<1>(lstm(x))), 1e-4, 1e-6));
}

TEST(Capture, LambdaWithConstantsAndADict) {
  const Tensor scale = torch::randn({3});
  const auto function = [&](const Tensor& a, const Tensor& b) {
    std::array<float, 3> local = {1, 2, 3};
    c10::Dict<std::string, Tensor> result;
    result.insert("sum", (a * scale) + b + torch::from_blob(local.data(), {3}));
    result.insert("flat", a.reshape_symint({a.sym_size(0) * 3}) * torch::tensor({2}));
    return result;
  };
  const fxx::Dim rows{"rows", 2, 9};
  const fxx::Model model =
      reloaded(fxx::capture(function, Example{torch::randn({2, 3}), "a", {{0, rows}}},
                            Example{torch::randn({2, 3}), "b", {{-2, rows}}}));
  EXPECT_EQ(model.inputs().at(1).str(), "b: float32[rows, 3]");
  EXPECT_EQ(model.outputs().at(1).name, "output.flat");
  EXPECT_EQ(model.dims().at(0).max, 9);
  EXPECT_NE(model.graph().find("aten.reshape"), std::string::npos);

  const Tensor a = torch::randn({4, 3});
  const Tensor b = torch::randn({4, 3});
  const fxx::Values results = model.run({b}, {{"a", a}});
  EXPECT_TRUE(results[0].toTensor().equal(function(a, b).at("sum")));
  EXPECT_TRUE(results[1].toTensor().equal(function(a, b).at("flat")));
  expect_error(Kind::Input, "'a' makes that 4", [&] { model.run({a, b.slice(0, 1)}); });
  expect_error(Kind::Input, "'b' is missing", [&] { model.run({a}); });
  expect_error(Kind::Input, "too many", [&] { model.run({a, b, b}); });
  expect_error(Kind::Input, "no input 'c'", [&] { model.run({a, b}, {{"c", b}}); });
  expect_error(Kind::Input, "undefined tensor", [&] { model.run({a, Tensor()}); });
  expect_error(Kind::Input, "is 3, but", [&] { model.run({a, 3}); });
}

TEST(Capture, BuffersChangeInTheModelAndNotInTheModule) {
  nn::BatchNorm1d norm(3);
  const Tensor x = torch::randn({4, 3});
  const fxx::Model model = fxx::capture(norm, torch::randn({4, 3}));
  const fxx::Model lowered = model.lower();
  for (const fxx::Model& each : {model, lowered, model, lowered}) each.run({x});
  EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), 0);
  EXPECT_TRUE(norm->running_mean.equal(torch::zeros({3})));

  norm(x);
  norm(x);
  for (const fxx::Model& each : {model, lowered, reloaded(model), reloaded(lowered)}) {
    size_t buffers = 0;
    for (const auto& [name, tensor] : each.state()) {
      const auto expected = norm->named_buffers();
      if (!expected.contains(name)) continue;
      EXPECT_TRUE(tensor.allclose(expected[name])) << name;
      ++buffers;
    }
    EXPECT_EQ(buffers, 3);
  }
}

TEST(Capture, TiedWeightsStayTied) {
  const nn::Linear shared(3, 3);
  const fxx::NamedTensors state =
      reloaded(fxx::capture(nn::Sequential(shared, shared), torch::randn({3}))).state();
  EXPECT_TRUE(state.at(0).second.is_same(state.at(2).second));
  EXPECT_FALSE(state.at(0).second.is_alias_of(shared->weight));
}

struct Accumulator : nn::Module {
  Tensor forward(const Tensor& x) {
    ++calls;
    total = total + x;
    return total * 2;
  }
  Tensor total = register_buffer("total", torch::zeros({2}));
  int calls = 0;
};

TEST(Capture, AssigningToAMemberIsRefusedAndLeavesNoTrace) {
  Accumulator module;
  expect_error(Kind::Capture, "copy_()", [&] { fxx::capture(module, torch::ones({2})); });
  EXPECT_TRUE(module.total.is_same(module.named_buffers()["total"]));
  EXPECT_TRUE(module.total.equal(torch::zeros({2})));
  EXPECT_EQ(module.calls, 0);
}

TEST(Capture, ATensorThatIsKeptOutOfReachGetsItsValues) {
  Tensor cache;
  const auto function = [&](const Tensor& x) {
    if (!cache.defined()) cache = torch::arange(4).slice(0, 2);
    return x + cache;
  };
  expect_error(Kind::Capture, "fill a cache", [&] { fxx::capture(function, torch::ones({2})); });
  EXPECT_TRUE(cache.equal(torch::tensor({2, 3})));
  const Tensor x = torch::randn({2});
  EXPECT_TRUE(fxx::capture(function, torch::ones({2})).run({x})[0].toTensor().equal(x + cache));

  nn::Sequential net{Accumulator()};
  expect_error(Kind::Capture, "member", [&] { fxx::capture(net, batched(torch::ones({3, 2}))); });
  EXPECT_TRUE(net->forward(torch::ones({2})).equal(torch::full({3, 2}, 4.0)));
}

TEST(Capture, SetDataIsTakenBack) {
  const Tensor weight = torch::ones({2});
  const auto function = [&](const Tensor& x) {
    weight.set_data(weight * x);
    return x + 1;
  };
  expect_error(Kind::Capture, "stores a tensor",
               [&] { fxx::capture(function, torch::randn({2})); });
  EXPECT_TRUE(weight.equal(torch::ones({2})));
}

TEST(Capture, RefusalsGiveAWayOut) {
  const auto refuses = [](std::string_view part, Tensor (*function)(const Tensor&)) {
    expect_error(Kind::Capture, part, [&] { fxx::capture(function, batched(torch::ones({3}))); });
  };
  refuses("torch::where", [](const Tensor& x) { return x.sum().item<float>() > 0 ? x : -x; });
  refuses("torch::where", [](const Tensor& x) { return x.any().is_nonzero() ? x : -x; });
  refuses("torch::where", [](const Tensor& x) {
    try {
      return x * x.sum().item<double>();
    } catch (const std::exception&) {
      return x;
    }
  });
  refuses("memory of a tensor", [](const Tensor& x) { return x * *x.sum().data_ptr<float>(); });
  refuses("sym_size()", [](const Tensor& x) { return torch::ones(x.sizes()); });
  // Up to torch 2.13, `size` goes through `sizes`.
  refuses(TORCH_VERSION_MINOR <= 13 ? "as a plain integer" : "'batch' is 3",
          [](const Tensor& x) { return x.view({x.size(0), 1}); });
  EXPECT_TRUE(torch::ones({2}).add(1).equal(torch::full({2}, 2.0)));
}

TEST(Capture, TheProgramsOwnErrorsPass) {
  const auto function = [](const Tensor&) -> Tensor { throw std::domain_error("mine"); };
  EXPECT_THROW(fxx::capture(function, torch::ones({1})), std::domain_error);
}

TEST(Capture, ExamplesAreChecked) {
  const auto rejects = [](std::string_view part, const Example& a, const Example& b) {
    const auto add = [](const Tensor& x, const Tensor& y) { return x + y; };
    expect_error(Kind::Input, part, [&] { fxx::capture(add, a, b); });
  };
  const Tensor x = torch::ones({3});
  rejects("undefined", {x}, {});
  rejects("cannot be named 'a'", {x, "a"}, {x, "a"});
  rejects("cannot be named 'in'", {x}, {x, "in"});
  rejects("has 1 dimensions", {x}, {x, "y", {{1, {"n"}}}});
  rejects("out of its range", {x}, {x, "y", {{0, {"n", 4}}}});
  rejects("2 here, and 3 elsewhere", batched(x), {x.slice(0, 1), "y", {{0, {"batch", 1}}}});
}

TEST(Model, IgnoresTheCallersModes) {
  nn::Linear linear(4, 4);
  const Tensor x = torch::randn({2, 4});
  const Tensor expected = linear(x);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const Tensor result = fxx::capture(linear, x).run({x})[0].toTensor();
  EXPECT_TRUE(at::autocast::is_autocast_enabled(at::kCPU));
  at::autocast::set_autocast_enabled(at::kCPU, false);
  EXPECT_TRUE(result.equal(expected));
  EXPECT_FALSE(result.requires_grad());

  const c10::InferenceMode inference;
  EXPECT_TRUE(reloaded(fxx::capture(linear, x))
                  .lower()
                  .run({x})[0]
                  .toTensor()
                  .allclose(expected, 1e-4, 1e-5));
}

TEST(Model, RunsOnSeveralThreads) {
  nn::Linear linear(4, 4);
  const fxx::Model model = fxx::capture(linear, batched(torch::randn({2, 4})));
  for (const fxx::Model& each : {model, model.lower()}) {
    std::vector<std::jthread> threads;
    for (const int64_t rows : {1, 2, 3, 4}) {
      threads.emplace_back([&, rows] {
        const Tensor x = torch::randn({rows, 4});
        for (int i = 0; i < 50; ++i)
          EXPECT_TRUE(each.run({x})[0].toTensor().allclose(linear(x), 1e-4, 1e-5));
      });
    }
  }
}

TEST(Model, LowersWithoutTouchingWeightsThatAreHeldElsewhere) {
  nn::Linear linear(64, 64);
  const Tensor x = torch::randn({2, 64});
  fxx::Model model = fxx::capture(linear, x);
  const Tensor weight = model.state()[0].second;
  const fxx::Model lowered = std::move(model).lower();
  EXPECT_TRUE(weight.equal(linear->weight));
  weight.detach().zero_();
  EXPECT_TRUE(lowered.run({x})[0].toTensor().allclose(linear(x), 1e-4, 1e-5));
}

TEST(Loop, FeedsOutputsToInputs) {
  const auto next = [](const Tensor& a, const Tensor& b) { return std::tuple(b * 1, a + b); };
  fxx::Loop loop(fxx::capture(next, torch::zeros(1), torch::zeros(1)), {{"x1", torch::ones(1)}},
                 {{"x0", "output.0"}, {"x1", "output.1"}});
  for (const float fibonacci : {1.F, 2.F, 3.F, 5.F, 8.F})
    EXPECT_EQ(loop.step()[1].toTensor().item<float>(), fibonacci);
}

TEST(Generate, TakesTheChoiceOfTheCaller) {
  // The score of each token falls with its distance from the sum of the text.
  const auto scores = [](const Tensor& ids) {
    return -(ids.sum(1, /*keepdim=*/true) - torch::arange(99.0)).abs();
  };
  const fxx::Model model =
      fxx::capture(scores, Example{torch::ones({1, 2}, at::kLong), "ids", {{1, {"length", 1}}}});
  EXPECT_TRUE(fxx::generate(model, torch::tensor({1, 2}), {.stop_tokens = {12}})
                  .equal(torch::tensor({3, 6, 12})));
  const auto one_more = [](const Tensor& rows) { return rows.argmax(1) + 1; };
  EXPECT_TRUE(fxx::generate(model, torch::tensor({{1}}), {.max_new_tokens = 2, .choose = one_more})
                  .equal(torch::tensor({{2, 4}})));
  expect_error(Kind::Input, "token id", [&] { fxx::generate(model, torch::ones(2)); });
}

TEST(Model, ReportsFilesAndOperators) {
  const auto pick = [](const Tensor& i) { return torch::arange(3).index_select(0, i); };
  const fxx::Model model = fxx::capture(pick, torch::tensor({0}));
  expect_error(Kind::Run, "index_select", [&] { model.run({torch::tensor({3})}); });
  expect_error(Kind::File, "No such file", [&] { model.save("no folder/model.pt2"); });
  expect_error(Kind::File, "No such file", [] { fxx::Model::load("no model.pt2"); });
}

}  // namespace
