#include "oracle/scalar/ball.hpp"

namespace lastbit::oracle {
namespace {

using Part = Ball::Part;

bool is_finite(const Part& x) { return !isnan(x) && !isinf(x); }

/// Below this, a function is the first terms of its series, which keep what 1024 bits would lose.
bool is_tiny(const Part& x) { return abs(x) < 0x1p-320; }

}  // namespace

int Ball::lost() const {
  if (!(abs(tail_) > radius_)) return 0;
  return signbit(tail_) ? -1 : 1;
}

std::partial_ordering Ball::operator<=>(const Ball& x) const {
  const std::partial_ordering order = head_ <=> x.head_;
  return order == 0 ? tail_ <=> x.tail_ : order;
}

Ball Ball::sum(const Part& a, const Part& b) {
  if (b == 0) return Ball(a + b);
  const Part head = a + b;
  return {head, abs(a) >= abs(b) ? b - (head - a) : a - (head - b), 0};
}

Ball Ball::product(const Part& a, const Part& b) { return split(a.to<1024>() * b.to<1024>()); }

Ball Ball::split(const Wide<1024>& x) {
  const Part head = x.to<512>();
  if (!is_finite(head)) return Ball(head);
  return {head, (x - head.to<1024>()).to<512>(), 0};
}

Wide<1024> Ball::joined() const {
  return tail_ == 0 ? head_.to<1024>() : head_.to<1024>() + tail_.to<1024>();
}

/// The accurate sum of double-word arithmetic. The two roundings that it drops widen the ball.
Ball& Ball::operator+=(const Ball& x) {
  if (!is_finite(head_ + x.head_)) return *this = Ball(head_ + x.head_);
  const Part radius = radius_ + x.radius_;
  const Ball heads = sum(head_, x.head_);
  if (tail_ == 0 && x.tail_ == 0) return *this = heads.widened(radius);
  const Ball tails = sum(tail_, x.tail_);
  const Ball middle = sum(heads.tail_, tails.head_);
  const Ball upper = sum(heads.head_, middle.head_);
  const Ball lower = sum(middle.tail_, tails.tail_);
  const Ball rest = sum(upper.tail_, lower.head_);
  return *this = sum(upper.head_, rest.head_).widened(radius + abs(lower.tail_) + abs(rest.tail_));
}

Ball& Ball::operator*=(const Ball& x) {
  Ball result = product(head_, x.head_);
  if (!is_finite(result.head_)) return *this = result;
  if (result.head_ != 0) {
    if (tail_ != 0) result += product(tail_, x.head_);
    if (x.tail_ != 0) result += product(head_, x.tail_);
    if (tail_ != 0 && x.tail_ != 0) result += product(tail_, x.tail_);
  }
  return *this = result.widened(radius_ * (abs(x.head_) + x.radius_) + x.radius_ * abs(head_));
}

Ball& Ball::operator/=(const Ball& x) {
  Ball quotient(head_ / x.head_);
  if (!is_finite(quotient.head_) || isinf(x)) return *this = quotient;
  if (quotient.head_ != 0) quotient = sum(quotient.head_, (*this - quotient * x).head_ / x.head_);
  const Ball rest = *this - quotient * x;
  return *this = quotient.widened((2 * abs(rest.head_) + rest.radius_) / x.head_);
}

Ball Ball::rounded_down() const {
  const Part whole = floor(head_);
  return whole == head_ && tail_ != 0 ? sum(whole, floor(tail_)) : Ball(whole);
}

Ball Ball::root() const {
  Ball first(sqrt(head_));
  if (head_ == 0) return first.widened(sqrt(radius_));
  if (!is_finite(first.head_)) return first;
  const Ball result = sum(first.head_, (*this - first * first).head_ / (2 * first.head_));
  const Ball rest = *this - result * result;
  return result.widened((abs(rest.head_) + rest.radius_) / first.head_);
}

Ball Ball::image(const Wide<1024>& y, const Part& slope) const {
  Ball result = split(y);
  if (!is_finite(result.head_) || !is_finite(head_)) return result;
  // Boost's functions lose a few bits, and exp as many more as its argument has before the point.
  return result.widened(ldexp(abs(result.head_), -960) +
                        (radius_ + ldexp(abs(head_), -1023)) * abs(slope));
}

Ball Ball::exponential() const {
  if (is_tiny(head_)) return (1 + *this + *this * *this * 0.5).widened(head_ * head_ * head_);
  const Wide<1024> y = exp(joined());
  // What underflows can still break a tie, so a positive number far below any other stands in.
  if (y == 0 && is_finite(head_)) return Ball(ldexp(Part(1), -(1 << 26)));
  return image(y, y.to<512>());
}

Ball Ball::logarithm() const {
  const Ball d = *this - 1;
  if (is_tiny(d.head_)) return (d - d * d * 0.5).widened(d.head_ * d.head_ * d.head_);
  return image(log(joined()), 1 / head_);
}

Ball Ball::sine() const {
  if (head_ == 0) return *this;
  if (!is_tiny(head_)) return image(sin(joined()), 1);
  const Ball cube = *this * *this * *this;
  return (*this - cube / 6).widened(cube.head_ * head_ * head_);
}

Ball Ball::cosine() const {
  if (!is_tiny(head_)) return image(cos(joined()), 1);
  const Ball square = *this * *this;
  return (1 - square * 0.5).widened(square.head_ * square.head_);
}

}  // namespace lastbit::oracle
