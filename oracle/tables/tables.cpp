#include "oracle/tables/tables.hpp"

#include "oracle/scalar/evaluate.hpp"
#include "oracle/tables/frequencies.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

/// What frequencies are computed in when the working scalar is `S`.
template <class S>
using Fine = std::conditional_t<std::is_same_v<S, double>, Wide<113>, S>;

/// A guess at the nanoseconds for one frequency.
template <class S>
constexpr double function_cost = 50 * step_cost<Fine<S>>;

template <class S>
S working(const Fine<S>& x) {
  if constexpr (std::is_same_v<S, double>) {
    return decode(encode(x, DType::float64), DType::float64);
  } else {
    return x;
  }
}

template <class S>
struct Phasor {
  S cos;
  S sin;
};

/// A cos and A sin of each pair's angle.
template <class S>
class Turner {
 public:
  /// A guess at the nanoseconds for one pair.
  static constexpr double cost = 150 * step_cost<S>;

  Turner(const RopeConfig& config, const AngleProblem& angles, const Context& context)
      : angles_(angles), frequencies_(angles.pairs), remainders_(angles.pairs) {
    const Spectrum<Fine<S>> spectrum(config);
    const View& given = angles.inv_freq;
    amplitude_ = working<S>(spectrum.attention_factor());
    parallel_for(angles.pairs, function_cost<S>, context, [&](Index begin, Index end, Ticker&) {
      for (Index i = begin; i < end; ++i) {
        const Fine<S> exact = given.given() ? read(given, given.offset(i)) : spectrum.frequency(i);
        frequencies_[i] = working<S>(exact);
        remainders_[i] = working<S>(exact - frequencies_[i]);
      }
    });
  }

  [[nodiscard]] Phasor<S> at(Index b, Index t, Index pair) const {
    using std::cos, std::sin;
    const View& positions = angles_.positions;
    const Index offset = angles_.position_offset(b, t, pair);
    const double position = holds_integers(positions)
                                ? static_cast<double>(load_index(positions, offset))
                                : read(positions, offset);
    const S angle = frequencies_[pair] * position;
    const S c = amplitude_ * cos(angle);
    const S s = amplitude_ * sin(angle);
    if constexpr (std::is_same_v<S, double>) {
      // In one double an angle of a million radians has lost 20 bits. Turn on by what it lacks.
      const double rest =
          std::fma(frequencies_[pair], position, -angle) + remainders_[pair] * position;
      return {c * cos(rest) - s * sin(rest), s * cos(rest) + c * sin(rest)};
    }
    return {c, s};
  }

 private:
  const AngleProblem& angles_;
  S amplitude_{};
  std::vector<S> frequencies_;
  std::vector<S> remainders_;
};

/// `phasors` holds the token's, one for each pair.
template <class S>
void turn_heads(const RopeProblem& problem, const View& in, Index token,
                const std::vector<Phasor<S>>& phasors, Sink& sink) {
  const Index heads = in.shape[2];
  const Index size = in.shape[3];
  const Index start = problem.rotated_start(size);
  const double direction = problem.recipe.negate_sin ? -1 : 1;
  for (Index head = token * heads; head < (token + 1) * heads; ++head) {
    const Index origin = in.flat_offset(head, 3);
    const auto x = [&](Index lane) { return read(in, origin + lane * in.strides[3]); };
    const Sink::Row out = sink.row(head);
    for (Index i = 0; i < problem.pairs; ++i) {
      const PairIndex from = pair_lanes(problem.reads_adjacent(), i, problem.pairs);
      const PairIndex to = pair_lanes(problem.writes_adjacent(), i, problem.pairs);
      const Phasor<S>& upper = phasors[problem.table_entries(i).first];
      const Phasor<S>& lower = phasors[problem.table_entries(i).second];
      const double first = x(start + from.first);
      const double second = x(start + from.second);
      const auto put_sum = [&](Index lane, const S& a, const S& b) {
        using std::abs;
        out.put(lane, S(a + b), cancelled_bits<S>(a + b, std::max(abs(a), abs(b))));
      };
      put_sum(start + to.first, upper.cos * first, -upper.sin * (direction * second));
      put_sum(start + to.second, lower.cos * second, lower.sin * (direction * first));
    }
    const Index passed = problem.passed_start();
    for (Index i = passed; i < passed + size - 2 * problem.pairs; ++i) out.put(i, x(i));
  }
}

}  // namespace

double evaluate_frequencies(const RopeConfig& config, const Target& out, int precision,
                            const Context& context) {
  Sink sink(out);
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    const Spectrum<Fine<S>> spectrum(config);
    parallel_for(pair_count(config), function_cost<S>, context,
                 [&](Index begin, Index end, Ticker&) {
                   for (Index i = begin; i < end; ++i) {
                     if (sink.needs(i)) sink.put(i, working<S>(spectrum.frequency(i)));
                   }
                 });
  });
  return working<double>(Spectrum<Fine<double>>(config).attention_factor());
}

void evaluate_tables(const RopeConfig& config, const TablesProblem& problem,
                     const Request<RopeTables>& request, const Context& context) {
  Sink cos({problem.cos, request.errors.cos});
  Sink sin({problem.sin, request.errors.sin});
  const Index pairs = problem.angles.pairs;
  evaluate(request.precision, {&cos, &sin}, [&]<class S>(const S&) {
    const Turner<S> turner(config, problem.angles, context);
    const auto fill = [&](Index row) {
      const Sink::Row cos_row = cos.row(row);
      const Sink::Row sin_row = sin.row(row);
      for (Index i = 0; i < pairs; ++i) {
        const Index first = problem.entries(i).first;
        if (!cos_row.needs(first) && !sin_row.needs(first)) continue;
        const Phasor<S> phasor = turner.at(row / problem.tokens(), row % problem.tokens(), i);
        for (const Index entry : {problem.entries(i).first, problem.entries(i).second}) {
          cos_row.put(entry, phasor.cos);
          sin_row.put(entry, phasor.sin);
        }
      }
    };
    parallel_for(problem.rows(), Turner<S>::cost * static_cast<double>(pairs), context,
                 [&](Index begin, Index end, Ticker&) {
                   for (Index row = begin; row < end; ++row) fill(row);
                 });
  });
}

void evaluate_rotation(const RopeConfig& config, const AngleProblem& angles,
                       const RopeProblem& problem, const std::array<View, 2>& errors, int precision,
                       const Context& context) {
  const RopeOperand& q = problem.operands[0];
  const RopeOperand& k = problem.operands[1];
  Sink q_sink({q.out, errors[0]});
  Sink k_sink({k.out, errors[1]});
  evaluate(precision, {&q_sink, &k_sink}, [&]<class S>(const S&) {
    const Turner<S> turner(config, angles, context);
    const double cost = Turner<S>::cost * static_cast<double>(angles.pairs) +
                        (20 + 2 * step_cost<S>)*static_cast<double>(q.in.shape[2] * q.in.shape[3]);
    parallel_for(problem.batch * problem.tokens, cost, context,
                 [&](Index begin, Index end, Ticker&) {
                   std::vector<Phasor<S>> phasors(angles.pairs);
                   for (Index token = begin; token < end; ++token) {
                     const auto needs = [token](const Sink& sink, const View& x) {
                       return sink.needs_rows(token * x.shape[2], x.shape[2]);
                     };
                     if (!needs(q_sink, q.in) && !needs(k_sink, k.in)) continue;
                     for (Index i = 0; i < angles.pairs; ++i) {
                       phasors[i] = turner.at(token / problem.tokens, token % problem.tokens, i);
                     }
                     turn_heads(problem, q.in, token, phasors, q_sink);
                     if (k.in.given()) turn_heads(problem, k.in, token, phasors, k_sink);
                   }
                 });
  });
}

}  // namespace lastbit::oracle
