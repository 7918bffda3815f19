// The oracles' last resort: a scalar that keeps a term however small it is beside the others.
#pragma once

#include <utility>

#include "oracle/scalar/wide.hpp"

namespace lastbit::oracle {

/// A number within `radius` of head + tail. Each has 512 bits, and any number of zeros may lie
/// between them. So silu(10000) is 10000 less 10^-4339, which no fixed precision could tell from
/// 10000. The radius is a first-order bound, and 0 if the number is exact.
class Ball {
 public:
  using Part = Wide<512>;

  // NOLINTNEXTLINE(misc-explicit-constructor): like the conversions between built-in floats
  Ball(double x = 0) : head_(x) {}
  explicit Ball(Part x) : head_(std::move(x)) {}

  /// The number, rounded to 512 bits.
  [[nodiscard]] const Part& head() const { return head_; }
  [[nodiscard]] const Part& radius() const { return radius_; }
  /// The sign of what the head lacks, or 0 if that cannot be told from nothing.
  [[nodiscard]] int lost() const;

  Ball& operator+=(const Ball& x);
  Ball& operator-=(const Ball& x) { return *this += -x; }
  Ball& operator*=(const Ball& x);
  Ball& operator/=(const Ball& x);
  Ball operator-() const { return {-head_, -tail_, radius_}; }
  bool operator==(const Ball& x) const { return (*this <=> x) == 0; }
  std::partial_ordering operator<=>(const Ball& x) const;

  friend Ball operator+(Ball a, const Ball& b) { return a += b; }
  friend Ball operator-(Ball a, const Ball& b) { return a -= b; }
  friend Ball operator*(Ball a, const Ball& b) { return a *= b; }
  friend Ball operator/(Ball a, const Ball& b) { return a /= b; }

  friend Ball abs(const Ball& x) { return signbit(x.head_) ? -x : x; }
  friend Ball floor(const Ball& x) { return x.rounded_down(); }
  friend Ball sqrt(const Ball& x) { return x.root(); }
  friend Ball exp(const Ball& x) { return x.exponential(); }
  friend Ball log(const Ball& x) { return x.logarithm(); }
  friend Ball sin(const Ball& x) { return x.sine(); }
  friend Ball cos(const Ball& x) { return x.cosine(); }
  friend bool signbit(const Ball& x) { return signbit(x.head_); }
  friend bool isnan(const Ball& x) { return isnan(x.head_); }
  friend bool isinf(const Ball& x) { return isinf(x.head_); }

 private:
  Ball(Part head, Part tail, Part radius)
      : head_(std::move(head)), tail_(std::move(tail)), radius_(std::move(radius)) {}

  /// Both are exact.
  static Ball sum(const Part& a, const Part& b);
  static Ball product(const Part& a, const Part& b);

  static Ball split(const Wide<1024>& x);
  [[nodiscard]] Wide<1024> joined() const;
  [[nodiscard]] Ball widened(const Part& more) const { return {head_, tail_, radius_ + abs(more)}; }
  /// `y` is a function's value at `joined()`, where it has the given slope.
  [[nodiscard]] Ball image(const Wide<1024>& y, const Part& slope) const;

  [[nodiscard]] Ball rounded_down() const;
  [[nodiscard]] Ball root() const;
  [[nodiscard]] Ball exponential() const;
  [[nodiscard]] Ball logarithm() const;
  [[nodiscard]] Ball sine() const;
  [[nodiscard]] Ball cosine() const;

  Part head_;
  Part tail_;
  Part radius_;
};

}  // namespace lastbit::oracle
