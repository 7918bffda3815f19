// Runs an oracle at its precision and, when an error estimate is wanted, at the next one first.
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

    /// `lost` is `encode`'s.
    template <class S>
    void put(Index i, const S& x, int lost = 0) const {
      const auto& [value, error] = sink_.target_;
      if (sink_.finding_reference_) {
        if (error.given()) sink_.reference_[first_ + i] = widest(x);
        return;
      }
      if (value.given()) write_bits(value, value_ + i * step(value), encode(x, value.dtype, lost));
      if (error.given()) {
        const Widest mine = widest(x);
        const Widest& better = sink_.reference_[first_ + i];
        const Widest gap = mine == better ? Widest(0) : abs(mine - better);
        write_bits(error, error_ + i * step(error), encode(gap, error.dtype));
      }
    }

    template <class Values>
    void put_all(const Values& values) const {
      const auto& [value, error] = sink_.target_;
      if constexpr (std::is_same_v<std::decay_t<decltype(values(0))>, double>) {
        if (value.given() && value.dtype == DType::float64 && !error.given() &&
            !sink_.finding_reference_) {
          char* to = elements<char>(value) + value_ * Index{sizeof(double)};
          const Index bytes = step(value) * Index{sizeof(double)};
          for (Index i = 0, count = sink_.width_; i < count; ++i) {  // nothing to round
            const double x = values(i);
            std::memcpy(to + i * bytes, &x, sizeof x);
          }
          return;
        }
      }
      for (Index i = 0; i < sink_.width_; ++i) put(i, values(i));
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
        width_(target.value.ndim == 0 ? 1 : target.value.shape[target.value.ndim - 1]),
        reference_(target.error.given() ? target.error.size() : 0) {}

  [[nodiscard]] bool wanted() const { return target_.value.given(); }
  [[nodiscard]] bool estimates() const { return !reference_.empty(); }
  void set_finding_reference(bool finding) { finding_reference_ = finding; }

  Row row(Index number) { return {*this, number}; }

  /// One element, by its place in row-major order.
  template <class S>
  void put(Index flat, const S& x) {
    if (wanted()) row(flat / width_).put(flat % width_, x);
  }

 private:
  Target target_;
  Index width_;
  bool finding_reference_ = false;
  std::vector<Widest> reference_;
};

/// Calls `body(zero)` with a zero of the working scalar; `body` puts its results into the sinks.
template <class Body>
void evaluate(int precision, std::initializer_list<Sink*> sinks, const Body& body) {
  if (std::ranges::any_of(sinks, &Sink::estimates)) {
    for (Sink* sink : sinks) sink->set_finding_reference(true);
    with_precision(next_precision(precision), body);
    for (Sink* sink : sinks) sink->set_finding_reference(false);
  }
  with_precision(precision, body);
}

}  // namespace lastbit::oracle
