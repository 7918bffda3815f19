#include <algorithm>

#include "src/common/layouts.hpp"
#include "src/rope/arguments.hpp"

namespace lastbit {
namespace {

constexpr int leading_axes = 3;  // batch, tokens and heads, in the caller's order

/// [batch, tokens, heads, head size], from a view whose head axis, once padded, is `head_axis`.
View heads_last(const View& view, int head_axis) {
  if (!view.given()) return view;
  View moved = with_ndim(view, leading_axes + 1);
  for (auto* list : {&moved.shape, &moved.strides}) {
    std::rotate(list->begin() + head_axis, list->begin() + head_axis + 1,
                list->begin() + leading_axes);
  }
  return moved;
}

/// `source`, a table or the positions, with its token axes stretched to the problem's.
View broadcast_tokens(const Argument& source, int ndim, const RopeProblem& problem,
                      const RopeInputs& inputs) {
  View stretched = with_ndim(source.view, ndim);
  const std::array<Index, 2> wanted{problem.batch, problem.tokens};
  for (int axis = 0; axis < 2; ++axis) {
    if (stretched.shape[axis] == wanted[axis]) continue;
    if (stretched.shape[axis] != 1) {
      fail(source.name, ": got shape ", shape_of(source.view), ", wanted leading axes ",
           Shape{wanted}, " (either may be 1) for q of shape ", shape_of(inputs.q),
           " with unsqueeze_dim=", inputs.unsqueeze_dim);
    }
    stretched.shape[axis] = wanted[axis];
    stretched.strides[axis] = 0;
  }
  return stretched;
}

/// Where the axis that HF's `unsqueeze` adds to the tables falls among q's three padded axes.
int find_head_axis(const RopeInputs& in) {
  if (in.q.ndim < 2 || in.q.ndim > leading_axes + 1) {
    fail("q: got shape ", shape_of(in.q), ", wanted 2 to 4 axes, such as [B, H, T, D]");
  }
  const bool gathered = in.positions.given();
  if (gathered) require_ndim({"cos", in.cos}, 2, "[rows, entries] with positions");
  const int token_axes = gathered ? in.positions.ndim : in.cos.ndim - 1;
  if (token_axes < 0 || token_axes > in.q.ndim - 2) {
    fail(gathered ? "positions" : "cos", ": got shape ", shape_of(gathered ? in.positions : in.cos),
         ", wanted ", gathered ? "at most " : "1 to ", in.q.ndim - (gathered ? 2 : 1),
         " axes for q of shape ", shape_of(in.q));
  }
  const int axis = in.unsqueeze_dim < 0 ? in.unsqueeze_dim + token_axes + 2 : in.unsqueeze_dim;
  if (axis < 0 || axis > token_axes) {
    fail("unsqueeze_dim: got ", in.unsqueeze_dim, ", wanted 0 to ", token_axes,
         ", the head axis that the tables lack");
  }
  return axis + (leading_axes - 1 - token_axes);
}

Index count_pairs(const RopeInputs& in, const RopeRecipe& recipe) {
  const Index entries = in.cos.shape[in.cos.ndim - 1];
  const Index width = recipe.table == TableLayout::lane ? entries : 2 * entries;
  if (width % 2 != 0) fail("cos: got an odd rotary width of ", width, ", wanted an even one");
  for (const auto& [name, x] : Arguments{{"q", in.q}, {"k", in.k}}) {
    if (x.given() && x.shape[x.ndim - 1] < width) {
      fail("cos: got a rotary width of ", width, ", wanted at most ", name, "'s head size of ",
           x.shape[x.ndim - 1]);
    }
  }
  return width / 2;
}

void check_recipe(const RopeRecipe& recipe) {
  require_enum("pairing", recipe.pairing);
  require_enum("rounding", recipe.rounding);
  require_enum("table", recipe.table);
  require_enum("slice", recipe.slice);
  require_enum("backward", recipe.backward);
  require_enum("grad_zeros", recipe.grad_zeros);
}

void check_outputs(const RopeInputs& in, const RopeOutputs& out, const RopeRecipe& recipe) {
  if (in.k.given() != out.k.given()) {
    fail("k's output: got ", in.k.given() ? "nothing" : "an array", ", wanted one only with k");
  }
  require_shape({"q's output", out.q}, shape_of(in.q), "q's shape");
  require_shape({"k's output", out.k}, shape_of(in.k), "k's shape");
  require_disjoint({{"q's output", out.q}, {"k's output", out.k}},
                   {{"q", unless_in_place(in.q, out.q)},
                    {"k", unless_in_place(in.k, out.k)},
                    {"cos", in.cos},
                    {"sin", in.sin},
                    {"positions", in.positions}});
  const auto in_place = [](const View& x, const View& y) {
    return x.given() && x.size() > 0 && same_view(x, y);
  };
  if (recipe.pairing == Pairing::adjacent_to_half &&
      (in_place(in.q, out.q) || in_place(in.k, out.k))) {
    fail("pairing: got adjacent_to_half, which moves lanes, wanted half or adjacent in place");
  }
}

void check_positions(const RopeProblem& problem) {
  for (Index b = 0; b < problem.batch; ++b) {
    for (Index t = 0; t < problem.tokens; ++t) {
      if (!problem.has_table_row(b, t)) {
        fail("positions: got ", problem.position(b, t), " at token ", t, " of row ", b,
             ", wanted 0 to ", problem.cos.shape[0] - 1, " (the rows of cos)");
      }
    }
  }
}

}  // namespace

RopeProblem rope_problem(const RopeInputs& in, const RopeOutputs& out, const RopeRecipe& recipe,
                         bool backward, Floats floats) {
  check_recipe(recipe);
  require_given({{"q", in.q}, {"cos", in.cos}, {"sin", in.sin}, {"q's output", out.q}});
  require_well_formed({{"k", in.k}, {"positions", in.positions}, {"k's output", out.k}});
  require_floats({{"q", in.q},
                  {"k", in.k},
                  {"cos", in.cos},
                  {"sin", in.sin},
                  {"q's output", out.q},
                  {"k's output", out.k}},
                 floats);
  require_dtype({"sin", in.sin}, in.cos.dtype, "cos's dtype");
  require_integers({{"positions", in.positions}});
  const int device = require_one_device({{"q", in.q},
                                         {"k", in.k},
                                         {"cos", in.cos},
                                         {"sin", in.sin},
                                         {"positions", in.positions},
                                         {"q's output", out.q},
                                         {"k's output", out.k}});
  const int head_axis = find_head_axis(in);
  require_ndim({"k", in.k}, in.q.ndim, "as many axes as q");
  require_shape({"sin", in.sin}, shape_of(in.cos), "cos's shape");

  RopeProblem problem;
  problem.operands = {{{heads_last(in.q, head_axis), heads_last(out.q, head_axis)},
                       {heads_last(in.k, head_axis), heads_last(out.k, head_axis)}}};
  problem.batch = problem.operands[0].in.shape[0];
  problem.tokens = problem.operands[0].in.shape[1];
  problem.pairs = count_pairs(in, recipe);
  problem.recipe = recipe;
  problem.backward = backward;

  const View& k = problem.operands[1].in;
  if (k.given() && (k.shape[0] != problem.batch || k.shape[1] != problem.tokens)) {
    fail("k: got shape ", shape_of(in.k), ", wanted the batch and tokens of q, of shape ",
         shape_of(in.q), ", with unsqueeze_dim=", in.unsqueeze_dim);
  }
  if (in.positions.given()) {
    problem.positions = broadcast_tokens({"positions", in.positions}, 2, problem, in);
    problem.cos = in.cos;
    problem.sin = in.sin;
    if (device == cpu_device) check_positions(problem);
  } else {
    problem.cos = broadcast_tokens({"cos", in.cos}, 3, problem, in);
    problem.sin = broadcast_tokens({"sin", in.sin}, 3, problem, in);
  }
  check_outputs(in, out, recipe);
  return problem;
}

}  // namespace lastbit
