#include "lastbit/rope.hpp"

#include "kernels/cpu/rope/rope.hpp"
#include "kernels/cuda/rope/rope.hpp"
#include "src/common/call.hpp"
#include "src/common/on_gpu.hpp"
#include "src/rope/arguments.hpp"

namespace lastbit {
namespace {

void run(const RopeProblem& problem, const Context& context) {
  Call call(context);
  for (const RopeOperand& operand : problem.operands) call.protect_update(operand.in, operand.out);
  if (problem.operands[0].in.device == cpu_device) return cpu::rope(problem, context);
  on_gpu([&](auto) { cuda::rope(problem, context); });
}

}  // namespace

DType rope_result_dtype(DType x, DType table, const RopeRecipe& recipe) {
  const bool promotes = recipe.rounding == Rounding::step && !recipe.round_tables;
  return promotes && x != table ? DType::float32 : x;
}

void rope(const RopeInputs& inputs, const RopeOutputs& outputs, const RopeRecipe& recipe,
          const Context& context) {
  const RopeProblem problem = rope_problem(inputs, outputs, recipe, false, Floats::up_to_32);
  constexpr std::string_view why = "what this recipe makes of the input's and the tables' dtypes";
  require_dtype({"q's output", outputs.q},
                rope_result_dtype(inputs.q.dtype, inputs.cos.dtype, recipe), why);
  require_dtype({"k's output", outputs.k},
                rope_result_dtype(inputs.k.dtype, inputs.cos.dtype, recipe), why);
  run(problem, context);
}

void rope_backward(const RopeInputs& grads, const RopeOutputs& outputs, const RopeRecipe& recipe,
                   const Context& context) {
  const RopeProblem problem = rope_problem(grads, outputs, recipe, true, Floats::up_to_32);
  constexpr std::string_view why = "the dtype of the forward result";
  require_dtype({"q's gradient", grads.q},
                rope_result_dtype(outputs.q.dtype, grads.cos.dtype, recipe), why);
  require_dtype({"k's gradient", grads.k},
                rope_result_dtype(outputs.k.dtype, grads.cos.dtype, recipe), why);
  run(problem, context);
}

}  // namespace lastbit
