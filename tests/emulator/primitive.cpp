// An MLX primitive that calls Python when it is evaluated. An emulated kernel is thus a node of the
// graph like a real one: lazy, traced by mx.compile, refused by mx.vmap, and failing at evaluation.

#include <cstdint>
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

class EmulatedKernel : public mx::Primitive {
 public:
  EmulatedKernel(int64_t launch, Execute execute)
      : Primitive(mx::default_stream(mx::Device::cpu)), launch_(launch), execute_(execute) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());  // the inputs have only been queued so far
    std::vector<const void*> buffers;
    for (const mx::array& input : inputs) {
      if (!input.flags().row_contiguous) throw std::runtime_error("an input is not contiguous");
      buffers.push_back(input.size() ? input.data<char>() : nullptr);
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
