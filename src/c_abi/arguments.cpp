#include "src/c_abi/arguments.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "src/common/checks.hpp"

namespace lastbit::c_abi {
namespace {

/// Any more is taken for a `size` that was never set.
constexpr std::size_t max_struct_size = 4096;

template <class Enum>
constexpr bool ends_at(Enum last, int number) {
  return static_cast<int>(last) == number;
}

// Enumerators cross by their numbers, which the C++ API checks.
static_assert(ends_at(DType::int64, LASTBIT_INT64 - LASTBIT_BFLOAT16) &&
              ends_at(Pairing::adjacent_to_half, LASTBIT_PAIR_ADJACENT_TO_HALF) &&
              ends_at(Rounding::once, LASTBIT_ROUND_ONCE) &&
              ends_at(TableLayout::doubled, LASTBIT_TABLE_DOUBLED) &&
              ends_at(Slice::back, LASTBIT_SLICE_BACK) &&
              ends_at(GradZeros::keep, LASTBIT_ZEROS_KEEP) &&
              ends_at(RopeType::proportional, LASTBIT_ROPE_PROPORTIONAL) &&
              ends_at(MRope::interleaved, LASTBIT_MROPE_INTERLEAVED) &&
              ends_at(TableForm::pair, LASTBIT_FORM_PAIR) &&
              ends_at(Profile::invariant_1, LASTBIT_PROFILE_INVARIANT_1) &&
              ends_at(InverseMethod::torch, LASTBIT_INVERSE_TORCH) && max_dims == LASTBIT_MAX_DIMS);

template <class Number>
void set_unless_zero(Number value, auto& field) {
  if (value != 0) field = value;
}

}  // namespace

std::size_t checked_size(std::string_view name, const void* given, std::size_t known) {
  if (given == nullptr) fail(name, ": got a null pointer, wanted a struct");
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size < known || size > max_struct_size) {
    fail(name, "->size: got ", size, ", wanted the struct's sizeof, which is ", known, " here");
  }
  return size;
}

void require_nothing_newer(std::string_view name, const void* given, std::size_t known) {
  const std::span bytes(static_cast<const unsigned char*>(given), checked_size(name, given, known));
  if (std::ranges::any_of(bytes.subspan(known), [](unsigned char byte) { return byte != 0; })) {
    fail(name, ": got a field that is newer than lastbit ", version(), ", wanted zeros after byte ",
         known);
  }
}

View view_of(std::string_view name, const lastbit_array* array) {
  if (array == nullptr) return {};
  if (array->dtype < LASTBIT_BFLOAT16 || array->dtype > LASTBIT_INT64) {
    fail<TypeError>(name, ": got dtype number ", array->dtype,
                    ", wanted LASTBIT_BFLOAT16 (1) to LASTBIT_INT64 (6)");
  }
  if (array->ndim < 0 || array->ndim > max_dims) {
    fail(name, ": got ", array->ndim, " axes, wanted 0 to ", max_dims);
  }
  if (array->device < LASTBIT_CPU || array->device > INT32_MAX) {
    fail(name, ": got device ", array->device, ", wanted LASTBIT_CPU or LASTBIT_CUDA_0 + n");
  }
  View view{array->data, static_cast<DType>(array->dtype - LASTBIT_BFLOAT16),
            static_cast<int>(array->device - LASTBIT_CUDA_0), array->ndim};
  if (!view.given()) fail(name, ": got a null pointer, wanted one element");
  std::uint64_t row_major = 1;  // unsigned: an absurd shape is refused when it is used
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    view.shape[axis] = array->shape[axis];
    view.strides[axis] =
        array->strides != nullptr ? array->strides[axis] : static_cast<std::int64_t>(row_major);
    row_major *= static_cast<std::uint64_t>(array->shape[axis]);
  }
  return view;
}

Settings::Settings(const lastbit_options* options) {
  if (options == nullptr) return;
  precision = checked("options", options).oracle_bits;
  if (options->threads < 0) fail("threads: got ", options->threads, ", wanted 0 or more");
  context.threads = options->threads;
  context.stream = options->stream;
}

RopeRecipe recipe_of(const lastbit_rope_args& args) {
  return {.pairing = static_cast<Pairing>(args.pairing),
          .rounding = static_cast<Rounding>(args.rounding),
          .table = static_cast<TableLayout>(args.table),
          .slice = static_cast<Slice>(args.slice),
          .round_tables = args.round_tables != 0,
          .negate_sin = args.negate_sin != 0,
          .backward = static_cast<Rounding>(args.backward_rounding),
          .grad_zeros = static_cast<GradZeros>(args.grad_zeros)};
}

RopeConfig config_of(const lastbit_rope_tables_args& args) {
  // The width says how much of the two lists there is to read, so it is checked first.
  RopeConfig config{.width = args.width};
  const std::int64_t pairs = rope_table_entries(config, TableForm::pair);
  const auto list = [pairs](const double* first) {
    return first == nullptr ? std::vector<double>{} : std::vector<double>(first, first + pairs);
  };
  config.type = static_cast<RopeType>(args.rope_type);
  config.max_position_embeddings = args.max_position_embeddings;
  config.original_max_position_embeddings = args.original_max_position_embeddings;
  config.mscale = args.mscale;
  config.mscale_all_dim = args.mscale_all_dim;
  config.truncate = args.no_truncate == 0;
  config.short_factor = list(args.short_factor);
  config.long_factor = list(args.long_factor);
  config.turning_pairs = args.turning_pairs;
  config.mrope = static_cast<MRope>(args.mrope);
  config.mrope_section = std::to_array(args.mrope_section);
  set_unless_zero(args.sequence_length, config.sequence_length);
  set_unless_zero(args.theta, config.theta);
  set_unless_zero(args.factor, config.factor);
  set_unless_zero(args.attention_factor, config.attention_factor);
  set_unless_zero(args.alpha, config.alpha);
  set_unless_zero(args.beta_fast, config.beta_fast);
  set_unless_zero(args.beta_slow, config.beta_slow);
  set_unless_zero(args.low_freq_factor, config.low_freq_factor);
  set_unless_zero(args.high_freq_factor, config.high_freq_factor);
  return config;
}

GdnInputs inputs_of(const lastbit_gdn_args& args) {
  return {view_of("q", args.q),
          view_of("k", args.k),
          view_of("v", args.v),
          view_of("g", args.g),
          view_of("beta", args.beta),
          view_of("initial_state", args.initial_state),
          view_of("cu_seqlens", args.cu_seqlens),
          view_of("state_indices", args.state_indices)};
}

GdnOptions options_of(const lastbit_gdn_args& args) {
  GdnOptions options{.l2norm = args.l2norm != 0, .profile = static_cast<Profile>(args.profile)};
  set_unless_zero(args.scale, options.scale);
  set_unless_zero(args.chunk_size, options.chunk_size);
  return options;
}

}  // namespace lastbit::c_abi
