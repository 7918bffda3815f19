// The checker's measure of error. Its bounds and a kernel's errors are both made of these norms.
#include "tiles.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "arrays.hpp"

namespace lastbit::python {
namespace {

using Index = std::int64_t;

/// Sums run in so many independent chains, which the processor overlaps.
constexpr std::size_t chains = 4;

/// The last axis of `view` at [row, head, token].
void load_lanes(const View& view, Index row, Index head, Index token, std::vector<double>& lanes) {
  const Index start = view.offset(row, head, token);
  const auto read = [&](const auto* data) {
    for (Index i = 0; i < view.shape[3]; ++i) lanes[i] = data[start + i * view.strides[3]];
  };
  if (view.dtype == DType::float64) {
    read(static_cast<const double*>(view.data));
  } else {
    read(static_cast<const float*>(view.data));
  }
}

/// The greatest power of two that is at most |x|.
double binade(double x) {
  constexpr std::uint64_t exponent_bits = 0x7FF0'0000'0000'0000;
  return std::bit_cast<double>(std::bit_cast<std::uint64_t>(x) & exponent_bits);
}

struct Tile {
  double squares = 0;
  double largest = 0;
  Index count = 0;

  /// Overwrites `got`, whose length is a multiple of `chains`, of which `lanes` elements count.
  void add(std::vector<double>& got, const std::vector<double>& wanted, double roundoff,
           Index lanes) {
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double beyond = std::fabs(got[i] - wanted[i]) - roundoff * binade(got[i]);
      got[i] = 0.5 * (beyond + std::fabs(beyond));  // 0 if negative; a NaN stays, with no branch
    }
    std::array<double, chains> sums{};
    std::array<double, chains> maxima{};
    for (std::size_t i = 0; i < got.size(); i += chains) {
      for (std::size_t j = 0; j < chains; ++j) {
        sums[j] += got[i + j] * got[i + j];
        maxima[j] = std::max(maxima[j], got[i + j]);
      }
    }
    for (std::size_t j = 0; j < chains; ++j) {
      squares += sums[j];
      largest = std::max(largest, maxima[j]);
    }
    count += lanes;
  }
};

/// Cuts [row, head, token, lane] into tiles of `stretch` tokens, and returns [2, row, head, tile]:
/// the RMS and the largest of |got - wanted|, or infinity where that is not finite. `wanted` may be
/// None, for zeros. Each difference is first reduced by half a unit in the last place of `got`, in
/// a format whose unit roundoff is `roundoff`. What is left cannot come from the last rounding.
py::object tile_norms(py::handle got_array, py::handle wanted_array, double roundoff,
                      Index stretch) {
  const View got = view_of(got_array, "got");
  const View wanted = optional_view_of(wanted_array, "wanted");
  const auto fits = [&](const View& view) {
    return view.ndim == 4 && view.shape == got.shape && view.device == cpu_device &&
           (view.dtype == DType::float32 || view.dtype == DType::float64);
  };
  if (!fits(got) || (wanted.given() && !fits(wanted)) || stretch < 1) {
    throw ValueError(
        "tile_norms: wanted FP32 or FP64 arrays of one shape, with 4 axes, on the CPU");
  }
  const Index tokens = got.shape[2];
  // A short last stretch joins the one before it: a lone token's error is too erratic.
  const Index tiles = std::max<Index>(1, (tokens - stretch / 2 + stretch - 1) / stretch);
  const Array norms =
      empty(got_array, std::array{Index{2}, got.shape[0], got.shape[1], tiles}, DType::float64);
  auto* out = static_cast<double*>(norms.view.data);
  std::vector<double> got_lanes((got.shape[3] + chains - 1) / chains * chains);
  std::vector<double> wanted_lanes(got_lanes.size());
  for (Index row = 0; row < got.shape[0]; ++row) {
    for (Index head = 0; head < got.shape[1]; ++head) {
      for (Index n = 0; n < tiles; ++n) {
        Tile tile;
        for (Index t = n * stretch; t < (n + 1 < tiles ? (n + 1) * stretch : tokens); ++t) {
          load_lanes(got, row, head, t, got_lanes);
          if (wanted.given()) load_lanes(wanted, row, head, t, wanted_lanes);
          tile.add(got_lanes, wanted_lanes, roundoff, got.shape[3]);
        }
        const bool finite = std::isfinite(tile.squares);
        constexpr double infinity = std::numeric_limits<double>::infinity();
        const double mean = tile.squares / static_cast<double>(std::max<Index>(tile.count, 1));
        out[norms.view.offset(0, row, head, n)] = finite ? std::sqrt(mean) : infinity;
        out[norms.view.offset(1, row, head, n)] = finite ? tile.largest : infinity;
      }
    }
  }
  return norms.object;
}

}  // namespace

void bind_tiles(py::module_& module) { module.def("tile_norms", &tile_norms); }

}  // namespace lastbit::python
