// Captures a module and a lambda into the given folder, and then runs the two files.
#include <fxx/fxx.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace {

namespace nn = torch::nn;

struct Classifier : nn::Module {
  at::Tensor forward(const at::Tensor& images) {
    return head(norm(conv(images)).relu().mean({2, 3}));
  }

  nn::Conv2d conv = register_module("conv", nn::Conv2d(3, 8, 3));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(8));
  nn::Linear head = register_module("head", nn::Linear(8, 4));
};

void save_programs(Classifier& classifier, const std::filesystem::path& folder) {
  const fxx::Dim batch{.name = "batch", .min = 1, .max = 64};
  const fxx::Example images{torch::randn({2, 3, 16, 16}), "images", {{0, batch}}};
  fxx::capture(classifier, images).save(folder / "classifier.pt2");

  const at::Tensor prior = torch::tensor({0.1, 0.2, 0.3, 0.4});
  const auto choose = [&](const at::Tensor& scores) {
    return (scores + prior.log()).softmax(1).max(1);
  };
  const fxx::Example scores{torch::randn({2, 4}), "scores", {{0, batch}}};
  fxx::capture(choose, scores).save(folder / "choose.pt2");
}

bool run_programs(Classifier& classifier, const std::filesystem::path& folder) {
  const fxx::Model model = fxx::Model::load(folder / "classifier.pt2").lower();
  std::cout << model.inputs()[0].str() << " -> " << model.outputs()[0].str() << '\n';

  const at::Tensor images = torch::randn({5, 3, 16, 16});
  const fxx::Values scores = model.run({images});
  const fxx::Values choice = fxx::Model::load(folder / "choose.pt2").run(scores);
  std::cout << "classes:\n" << choice[1].toTensor() << '\n';
  return scores[0].toTensor().allclose(classifier.forward(images), 1e-4, 1e-5);
}

}  // namespace

int main(int count, char** words) try {
  const std::filesystem::path folder = count > 1 ? words[1] : ".";
  Classifier classifier;
  classifier.forward(torch::randn({16, 3, 16, 16}));  // It gathers statistics, as training would.
  classifier.eval();
  save_programs(classifier, folder);
  return run_programs(classifier, folder) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
