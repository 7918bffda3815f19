#include "oracle/scalar/evaluate.hpp"

#include <bit>
#include <functional>

namespace lastbit::oracle {
namespace {

constexpr std::uint8_t value_open = 1;
constexpr std::uint8_t error_open = 2;

/// How near a tie a result is in doubt, in steps of the output. A wider window would catch results
/// that have lost more bits, but would more often cost a run at the next precision.
double doubt_window(int precision, DType dtype, int cancelled) {
  const int spare_bits = precision - Encoding::of(dtype).digits;
  const int exponent = std::min(0, cancelled - std::max(24, spare_bits / 2));
  return std::bit_cast<double>(static_cast<std::uint64_t>(1023 + exponent) << 52);
}

/// A nonzero error is never stored as 0.
template <class S>
std::uint64_t error_bits(const S& error) {
  return std::max<std::uint64_t>(encode(error, DType::float64), error == 0 ? 0 : 1);
}

}  // namespace

void Sink::begin(int precision) {
  working_ = running_ = precision;
  if (!wanted()) return;
  copies_ = copies_ && precision == 53 && !target_.error.given();
  const auto count = static_cast<std::size_t>(target_.value.size());
  if (!copies_) open_.resize(count);
  if (precision > 53 && target_.error.given()) packed_.resize(count * packed_size(precision));
}

bool Sink::raise(int precision) {
  running_ = precision;
  return std::ranges::any_of(open_, std::identity());
}

bool Sink::needs_rows(Index first, Index count) const {
  if (first_run()) return wanted();
  return !open_.empty() && std::any_of(open_.begin() + first * width_,
                                       open_.begin() + (first + count) * width_, std::identity());
}

template <class S>
void Sink::take(const Place& place, const S& x, int cancelled) {
  const int open =
      first_run() ? value_open | (target_.error.given() ? error_open : 0) : open_[place.flat];
  std::uint8_t left = 0;
  if ((open & value_open) != 0 && write_value(place, x, cancelled)) left |= value_open;
  if ((open & error_open) != 0 && write_error(place, x)) left |= error_open;
  if (!open_.empty()) open_[place.flat] = left;
}

template <class S>
bool Sink::write_value(const Place& place, const S& x, int cancelled) {
  const View& value = target_.value;
  if constexpr (std::is_same_v<S, Ball>) {
    write_bits(value, place.value, encode(x, value.dtype));
    return false;
  } else {
    bool settled = false;
    if constexpr (std::is_same_v<S, double>) {
      settled = running_ > 53 || value.dtype == DType::float64;
    } else {
      settled = x.exact();
    }
    const double window = settled ? 0 : doubt_window(running_, value.dtype, cancelled);
    const Rounded rounded = round_once(x, value.dtype, window);
    write_bits(value, place.value, rounded.bits);
    return rounded.near_tie || window >= 0.5;
  }
}

template <class S>
bool Sink::write_error(const Place& place, const S& x) {
  const auto store = [&](std::uint64_t bits) { write_bits(target_.error, place.error, bits); };
  const auto packed = [&] { return &packed_[place.flat * packed_size(working_)]; };
  if constexpr (std::is_same_v<S, double>) {
    store(running_ == 53 ? std::bit_cast<std::uint64_t>(x) : 0);
    return running_ == 53;
  } else if constexpr (std::is_same_v<S, Ball>) {
    const Ball mine = working_ == 53 ? Ball(read(target_.error, place.error))
                                     : Ball(Ball::Part::unpack(packed(), working_));
    store(error_bits(mine == x ? x.radius() : abs(mine - x).head()));
    return false;
  } else {
    if (first_run()) {
      x.pack(packed());
      if (x.exact() && !isnan(x)) store(0);
      return !x.exact() || isnan(x);
    }
    const S mine =
        working_ == 53 ? S(read(target_.error, place.error)) : S::unpack(packed(), working_);
    if (mine == x && !x.exact()) return true;
    store(mine == x ? 0 : error_bits(abs(mine - x)));
    return false;
  }
}

template void Sink::take(const Place&, const double&, int);
template void Sink::take(const Place&, const Wide<113>&, int);
template void Sink::take(const Place&, const Wide<256>&, int);
template void Sink::take(const Place&, const Wide<512>&, int);
template void Sink::take(const Place&, const Ball&, int);

}  // namespace lastbit::oracle
