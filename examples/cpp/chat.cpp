// Continues token ids with the file that `../chat.py` saves: chat FILE STOP_ID ID...
#include <ATen/ops/tensor.h>
#include <fxx/fxx.h>

#include <iostream>

int main(int count, char** words) try {
  if (count < 4) throw std::invalid_argument("usage: chat FILE STOP_ID ID...");
  std::vector<int64_t> prompt;
  for (int i = 3; i < count; ++i) prompt.push_back(std::stoll(words[i]));

  const fxx::Model model = fxx::Model::load(words[1]).lower();
  const auto print = [](const at::Tensor& token) {
    std::cout << token.item<int64_t>() << '\n' << std::flush;
  };
  fxx::generate(model, at::tensor(prompt),
                {.max_new_tokens = 64,
                 .stop_tokens = {std::stoll(words[2])},
                 .positions = "cache_position",
                 .on_tokens = print});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
