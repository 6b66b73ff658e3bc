#include "serve/http/metrics.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>

namespace snell::serve {
namespace {

constexpr std::array bucket_bounds = {0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, HUGE_VAL};

std::string label_list(const Metrics::Labels& labels) {
  std::string list;
  for (const auto& [name, value] : labels) {
    list += (list.empty() ? "" : ",") + name + "=\"";
    for (const char c : value) {
      if (c == '\\' || c == '"' || c == '\n') list += '\\';
      list += c == '\n' ? 'n' : c;
    }
    list += '"';
  }
  return list;
}

std::string sample_line(const std::string& name, const std::string& labels, double value) {
  return fmt::format("{}{} {}\n", name, labels.empty() ? "" : "{" + labels + "}", value);
}

}  // namespace

void Metrics::declare(const std::string& name, Kind kind, std::string help,
                      std::function<double()> read) {
  const std::scoped_lock lock(mutex_);
  metrics_[name] = {kind, std::move(help), std::move(read)};
}

void Metrics::add(const std::string& name, double value, const Labels& labels) {
  const std::scoped_lock lock(mutex_);
  Metric& metric = metrics_.at(name);
  Series& series = metric.series[label_list(labels)];
  series.sum += value;
  if (metric.kind != Kind::Histogram) return;
  series.buckets.resize(bucket_bounds.size());
  for (size_t i = 0; i < bucket_bounds.size(); i++) series.buckets[i] += value <= bucket_bounds[i];
}

std::string Metrics::text() const {
  // A copy, so that `read` may take locks under which `add` is called.
  std::unique_lock lock(mutex_);
  const std::map<std::string, Metric> metrics = metrics_;
  lock.unlock();

  std::string text;
  for (const auto& [name, metric] : metrics) {
    const char* kind = std::array{"counter", "gauge", "histogram"}[static_cast<int>(metric.kind)];
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, metric.help, kind);
    if (metric.read) text += sample_line(name, "", metric.read());
    for (const auto& [labels, series] : metric.series) {
      if (metric.kind != Kind::Histogram) {
        text += sample_line(name, labels, series.sum);
        continue;
      }
      for (size_t i = 0; i < bucket_bounds.size(); i++) {
        const double bound = bucket_bounds[i];
        const std::string all = fmt::format("{}{}le=\"{}\"", labels, labels.empty() ? "" : ",",
                                            std::isinf(bound) ? "+Inf" : fmt::format("{}", bound));
        text += sample_line(name + "_bucket", all, series.buckets[i]);
      }
      text += sample_line(name + "_sum", labels, series.sum);
      text += sample_line(name + "_count", labels, series.buckets.back());
    }
  }
  return text;
}

}  // namespace snell::serve
