// An MLX primitive that calls Python when it is evaluated. An emulated kernel is thus a node of the
// graph like a real one: lazy, traced by mx.compile, refused by mx.vmap, and failing at evaluation.

#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <vector>

#include "mlx/allocator.h"
#include "mlx/primitives.h"
#include "mlx/stream.h"

namespace mx = mlx::core;

namespace {

// Gets the inputs' buffers and then the outputs'. Returns an error message, or null.
using Execute = const char* (*)(int64_t launch, const void** buffers);

// The copy that a real kernel makes of a strided input when it is evaluated.
std::vector<char> in_rows(const mx::array& input) {
  std::vector<char> copy(input.nbytes());
  const int64_t size = input.itemsize();
  for (int64_t i = 0; i < int64_t(input.size()); ++i) {
    int64_t offset = 0, rest = i;
    for (int axis = input.ndim() - 1; axis >= 0; rest /= input.shape(axis--)) {
      offset += rest % input.shape(axis) * input.strides()[axis];
    }
    std::memcpy(&copy[i * size], input.data<char>() + offset * size, size);
  }
  return copy;
}

class EmulatedKernel : public mx::Primitive {
 public:
  EmulatedKernel(int64_t launch, Execute execute)
      : Primitive(mx::default_stream(mx::Device::cpu)), launch_(launch), execute_(execute) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());  // the inputs have only been queued so far
    std::vector<const void*> buffers;
    std::deque<std::vector<char>> copies;
    for (const mx::array& input : inputs) {
      const char* data = input.size() ? input.data<char>() : nullptr;
      if (data && !input.flags().row_contiguous) data = copies.emplace_back(in_rows(input)).data();
      buffers.push_back(data);
    }
    for (mx::array& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      buffers.push_back(output.size() ? output.data<char>() : nullptr);
    }
    if (const char* error = execute_(launch_, buffers.data())) throw std::runtime_error(error);
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("the emulator runs on the CPU");
  }

  const char* name() const override { return "EmulatedKernel"; }

 private:
  int64_t launch_;
  Execute execute_;
};

}  // namespace

// Replaces each of `outputs` by a result of the launch, of the same shape and dtype.
extern "C" void defer(int64_t launch, Execute execute, mx::array** inputs, int input_count,
                      mx::array** outputs, int output_count) {
  std::vector<mx::array> arguments;
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (int i = 0; i < input_count; ++i) arguments.push_back(*inputs[i]);
  for (int i = 0; i < output_count; ++i) {
    shapes.push_back(outputs[i]->shape());
    dtypes.push_back(outputs[i]->dtype());
  }
  auto primitive = std::make_shared<EmulatedKernel>(launch, execute);
  auto results = mx::array::make_arrays(shapes, dtypes, primitive, arguments);
  for (int i = 0; i < output_count; ++i) *outputs[i] = results[i];
}
