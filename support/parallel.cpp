#include "support/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <future>
#include <new>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "lastbit/float_environment.hpp"

#ifdef __linux__
#include <sched.h>
#endif

namespace lastbit {
namespace {

constexpr double range_cost = 1e5;  // ns of work that is worth handing to a thread
constexpr auto report_interval = std::chrono::milliseconds(100);
constexpr double whole_job = 0x1p60;
constexpr int max_threads = 1024;

int available_cores() {
#ifdef __linux__
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

int thread_limit(const Context& context) {
  if (context.threads < 0 || context.threads > max_threads) {
    throw ValueError("threads: got " + std::to_string(context.threads) + ", wanted 0 to 1024");
  }
  if (context.threads > 0) return context.threads;
  const char* text = std::getenv("LASTBIT_NUM_THREADS");
  if (text == nullptr || *text == '\0') return available_cores();
  char* end = nullptr;
  const long count = std::strtol(text, &end, 10);
  if (*end != '\0' || count < 1 || count > max_threads) {
    throw ValueError("LASTBIT_NUM_THREADS: got '" + std::string(text) + "', wanted 1 to 1024");
  }
  return static_cast<int>(count);
}

/// Unwinds a task after another thread has failed.
struct Stopped : std::exception {};

struct Job {
  const Context& context;
  std::int64_t count;
  std::atomic<std::int64_t> next{0};
  std::atomic<std::int64_t> done{0};  ///< in parts of `whole_job`
  std::atomic<bool> stopped{false};
};

class Worker final : public Ticker {
 public:
  Worker(Job& job, bool reports) : job_(job), reports_(reports && job.context.progress) {}

  void advance(double tasks) override {
    counted_ += tasks;
    const auto parts =
        static_cast<std::int64_t>(tasks / static_cast<double>(job_.count) * whole_job);
    const std::int64_t done = job_.done.fetch_add(parts, std::memory_order_relaxed) + parts;
    if (job_.stopped.load(std::memory_order_relaxed)) throw Stopped();
    if (!reports_ || std::chrono::steady_clock::now() < next_report_) return;
    const DefaultFloatEnvironment environment;  // undoes whatever the callback sets
    job_.context.progress(std::min(1.0, static_cast<double>(done) / whole_job));
    next_report_ = std::chrono::steady_clock::now() + report_interval;
  }

  /// Takes ranges until none is left, then calls `finish`. Returns this thread's own failure.
  template <class Body, class Finish>
  std::exception_ptr run(std::int64_t grain, const Body& body, const Finish& finish) {
    const DefaultFloatEnvironment environment;
    try {
      for (std::int64_t begin = 0; (begin = job_.next.fetch_add(grain)) < job_.count;) {
        const std::int64_t end = std::min(begin + grain, job_.count);
        counted_ = 0;
        body(begin, end, *this);
        advance(static_cast<double>(end - begin) - counted_);
      }
      finish();
    } catch (const Stopped&) {
      return nullptr;
    } catch (...) {
      job_.stopped = true;
      return std::current_exception();
    }
    return nullptr;
  }

 private:
  Job& job_;
  bool reports_;
  double counted_ = 0;
  std::chrono::steady_clock::time_point next_report_ =
      std::chrono::steady_clock::now() + report_interval;
};

}  // namespace

void parallel_for(std::int64_t count, double cost, const Context& context,
                  const std::function<void(std::int64_t, std::int64_t, Ticker&)>& body) {
  if (count <= 0) return;
  const auto grain = static_cast<std::int64_t>(std::max(1.0, range_cost / std::max(cost, 1.0)));
  const std::int64_t threads =
      std::min<std::int64_t>(thread_limit(context), (count + grain - 1) / grain);

  Job job{context, count};
  std::vector<std::future<std::exception_ptr>> helpers;
  helpers.reserve(threads - 1);
  try {
    while (std::ssize(helpers) < threads - 1) {
      helpers.push_back(std::async(std::launch::async,
                                   [&] { return Worker(job, false).run(grain, body, [] {}); }));
    }
    // NOLINTBEGIN(bugprone-empty-catch): the threads that did start share the work
  } catch (const std::system_error&) {
  } catch (const std::bad_alloc&) {
  }
  // NOLINTEND(bugprone-empty-catch)
  Worker caller(job, true);
  std::exception_ptr failure = caller.run(grain, body, [&] {
    for (const auto& helper : helpers) {
      while (helper.wait_for(report_interval) != std::future_status::ready) caller.advance(0);
    }
  });
  for (auto& helper : helpers) {
    const std::exception_ptr other = helper.get();
    if (!failure) failure = other;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lastbit
