// Numbers for Prometheus, in its text format.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace snell::serve {

/// Safe to use from several threads. A metric is declared once, before it is used.
class Metrics {
 public:
  /// Each set of values is kept for ever, so they must not be a client's to choose.
  using Labels = std::vector<std::pair<std::string, std::string>>;
  enum class Kind { Counter, Gauge, Histogram };

  /// `read`, if given, supplies the value at each scrape.
  void declare(const std::string& name, Kind kind, std::string help,
               std::function<double()> read = {});
  /// Adds to a counter or a gauge, or puts a number of seconds into a histogram.
  void add(const std::string& name, double value, const Labels& labels = {});
  std::string text() const;

 private:
  struct Series {
    double sum = 0;
    std::vector<double> buckets;  ///< Cumulative; the last has no bound.
  };
  struct Metric {
    Kind kind;
    std::string help;
    std::function<double()> read;
    std::map<std::string, Series> series;  ///< By their labels, as printed.
  };

  mutable std::mutex mutex_;
  std::map<std::string, Metric> metrics_;
};

}  // namespace snell::serve
