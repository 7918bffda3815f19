// Runs an oracle at its precision, and again at higher ones for the elements that need it:
//
//   1. The working precision gives every element. One stays open if it lies so near a tie that its
//      rounding is in doubt, or if its error is to be estimated.
//   2. The next precision settles nearly all of those.
//   3. Ball arithmetic settles the rest: what is still that near a tie, and what both precisions
//      agree on without its being exact, as they may have lost the same term.
//
// So an oracle's body runs up to three times, and must not read what it writes.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>
#include "oracle/scalar/scalar.hpp"
#include "oracle/scalar/target.hpp"

namespace lastbit::oracle {

/// Takes one output's values. Rows run along the last axis and are numbered in row-major order.
class Sink {
 public:
  class Row {
   public:
    Row(Sink& sink, Index number)
        : sink_(sink),
          first_(number * sink.width_),
          value_(start_of(sink.target_.value, number)),
          error_(start_of(sink.target_.error, number)) {}

    /// Whether this run needs element i. Putting one that it does not need is only a waste.
    [[nodiscard]] bool needs(Index i) const { return sink_.needs(first_ + i); }

    /// `cancelled` counts the leading bits that x is known to have lost, which widens the doubt. In
    /// a run at a higher precision, a double is taken to be an exact copy of an input.
    template <class S>
    void put(Index i, const S& x, int cancelled = 0) const {
      const auto& [value, error] = sink_.target_;
      if constexpr (std::is_same_v<S, double>) {
        if (sink_.copies_) {
          std::memcpy(elements<double>(value) + value_ + i * step(value), &x, sizeof x);
          return;
        }
      }
      if (!needs(i)) return;
      sink_.take({first_ + i, value_ + i * step(value), error_ + i * step(error)}, x, cancelled);
    }

    template <class Values>
    void put_all(const Values& values) const {
      const View& value = sink_.target_.value;
      if constexpr (std::is_same_v<std::decay_t<decltype(values(0))>, double>) {
        if (sink_.copies_) {
          char* to = elements<char>(value) + value_ * Index{sizeof(double)};
          const Index bytes = step(value) * Index{sizeof(double)};
          for (Index i = 0, count = sink_.width_; i < count; ++i) {  // nothing to round
            const double x = values(i);
            std::memcpy(to + i * bytes, &x, sizeof x);
          }
          return;
        }
      }
      for (Index i = 0; i < sink_.width_; ++i) {
        if (needs(i)) put(i, values(i));
      }
    }

   private:
    static Index start_of(const View& view, Index row) {
      return view.ndim < 2 ? 0 : view.flat_offset(row, view.ndim - 1);
    }
    static Index step(const View& view) { return view.ndim == 0 ? 0 : view.strides[view.ndim - 1]; }

    Sink& sink_;
    Index first_;
    Index value_;
    Index error_;
  };

  explicit Sink(const Target& target)
      : target_(target),
        width_(target.value.ndim == 0 ? 1 : target.value.shape[target.value.ndim - 1]) {}

  [[nodiscard]] bool wanted() const { return target_.value.given(); }

  /// Whether this run needs an element, by its place in row-major order.
  [[nodiscard]] bool needs(Index flat) const {
    return first_run() ? wanted() : !open_.empty() && open_[flat] != 0;
  }
  /// Whether it needs any element of `count` rows.
  [[nodiscard]] bool needs_rows(Index first, Index count = 1) const;

  Row row(Index number) { return {*this, number}; }

  /// One element, by its place in row-major order.
  template <class S>
  void put(Index flat, const S& x, int cancelled = 0) {
    if (needs(flat)) row(flat / width_).put(flat % width_, x, cancelled);
  }

  // For `evaluate`. Without it, a sink rounds what it is given and no more.

  void begin(int precision);
  /// Prepares a run at a higher precision, and returns whether any element is open.
  bool raise(int precision);

 private:
  /// An element's place in row-major order, and its offsets in the two arrays.
  struct Place {
    Index flat;
    Index value;
    Index error;
  };

  [[nodiscard]] bool first_run() const { return running_ == working_; }

  template <class S>
  void take(const Place& place, const S& x, int cancelled);
  // Each returns whether its part of the element stays open.
  template <class S>
  bool write_value(const Place& place, const S& x, int cancelled);
  template <class S>
  bool write_error(const Place& place, const S& x);

  Target target_;
  Index width_;
  bool copies_ = wanted() && target_.value.dtype == DType::float64;  ///< doubles go in as they are
  int working_ = 53;
  int running_ = 53;
  std::vector<std::uint8_t> open_;  ///< what is open of each element, as flags
  /// The working values, while their errors are open. Doubles wait in the error array itself.
  std::vector<std::byte> packed_;
};

/// Calls `body(zero)` with a zero of each scalar that is needed; `body` puts its results into the
/// sinks.
template <class Body>
void evaluate(int precision, std::initializer_list<Sink*> sinks, const Body& body) {
  const auto any_open = [&](int bits) {
    return std::ranges::count_if(sinks, [bits](Sink* sink) { return sink->raise(bits); }) > 0;
  };
  for (Sink* sink : sinks) sink->begin(precision);
  int bits = precision;
  do {
    with_precision(bits, body);
    if (bits == precision_of<Ball>) return;
    bits = bits == precision ? next_precision(bits) : precision_of<Ball>;
  } while (any_open(bits));
}

}  // namespace lastbit::oracle
