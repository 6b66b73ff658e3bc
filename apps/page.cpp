// The page's parts: for each program a graph, a roofline, and an entry for each kernel.
#include "page.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/file.hpp"
#include "terminal.hpp"

namespace snell::cli {
namespace {

constexpr std::string_view page_head = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --accent: #2f7bd0; --back: #d9772b; --faint: #8882 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { margin-top: 2em; border-bottom: 2px solid var(--accent) }
a { color: var(--accent) } summary { cursor: pointer } h4 { margin: 0 }
section { border-top: 1px solid #8886; padding: .8em .5em } :target { outline: 2px solid var(--faint) }
dl { display: grid; grid-template-columns: 6em 1fr; margin: .5em 0 } dt { opacity: .7 } dd { margin: 0 }
pre { font-size: 12px; background: var(--faint); padding: .7em; overflow: auto; max-height: 36em }
figure { margin: 0; overflow-x: auto } svg { width: 100%; min-width: 720px; font-size: 12px }
text { fill: CanvasText }
.middle { text-anchor: middle } .end { text-anchor: end }
.box { fill: var(--faint); stroke: #888 } .bar { fill: var(--accent) } .grid { stroke: var(--faint) }
.edge { fill: none; stroke: #888 } .back { stroke: var(--back); stroke-dasharray: 4 3 }
.node:hover .edge { stroke: var(--accent); stroke-width: 2 } .node:hover .box { stroke: var(--accent) }
.roof { fill: none; stroke: CanvasText; stroke-width: 1.5 }
circle { stroke: var(--accent); stroke-width: 1.5; fill: Canvas }
.measured circle { fill: var(--accent) }
.point text { font-size: 11px; stroke: Canvas; stroke-width: 6; paint-order: stroke }
</style>
)";

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const bool special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    result += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return result;
}

/// "1.5 G" and then the unit.
std::string with_prefix(double value, std::string_view unit) {
  constexpr std::array prefixes = {"", "k", "M", "G", "T", "P"};
  size_t power = 0;
  for (; value >= 999.5 && power + 1 < prefixes.size(); power++) value /= 1000;
  return fmt::format("{:.3g} {}{}", value, prefixes[power], unit);
}

double launch_seconds(const KernelReport& kernel) {
  return kernel.measured_seconds.value_or(kernel.estimated_seconds);
}

/// The type of its first result, with which its terms start, if that is short enough for a box.
std::string caption(const KernelReport& kernel) {
  constexpr std::string_view start = "with p = ";
  constexpr size_t longest = 25;
  const size_t end = kernel.terms.find(']');
  if (!kernel.terms.starts_with(start) || end >= start.size() + longest) return kernel.name;
  return kernel.terms.substr(start.size(), end + 1 - start.size());
}

const char* time_basis(const KernelReport& kernel) {
  return kernel.measured_seconds ? "measured" : "estimated";
}

/// If the work varies, a measured time is not of the work that was counted.
bool plots_measured(const KernelReport& kernel) {
  return kernel.measured_seconds && !kernel.work_varies;
}

double plotted_rate(const KernelReport& kernel) {
  return kernel.operations /
         (plots_measured(kernel) ? launch_seconds(kernel) : kernel.estimated_seconds);
}

/// Maps whole decades onto a range of pixels.
class LogAxis {
 public:
  /// With room around the values.
  LogAxis(const std::vector<double>& values, double from, double to)
      : first(static_cast<int>(std::floor(std::log10(std::ranges::min(values) / 1.3)))),
        last(static_cast<int>(std::ceil(std::log10(std::ranges::max(values) * 1.3)))),
        from_(from),
        to_(to) {}

  double operator()(double value) const {
    return from_ + (to_ - from_) * (std::log10(value) - first) / (last - first);
  }

  const int first, last;  ///< Powers of ten.

 private:
  double from_, to_;
};

struct Spot {
  double x, y;
};

/// A place for a label: the first on a spiral around `point` that is clear of all that are taken.
Spot free_spot(const Spot& point, const std::vector<Spot>& taken) {
  constexpr double clearance = 17;
  constexpr int most_steps = 200;
  Spot spot = point;
  for (int step = 0; step < most_steps; step++) {
    const double radius = clearance + 1 + 0.5 * step;
    spot = {point.x + radius * std::cos(step + 1), point.y + radius * std::sin(step + 1)};
    const auto is_near = [&](const Spot& other) {
      return std::hypot(other.x - spot.x, other.y - spot.y) < clearance;
    };
    if (std::ranges::none_of(taken, is_near)) break;
  }
  return spot;
}

/// A compiled file's programs may have any names, so the anchors are made of their places.
std::string id_of_program(size_t place) { return fmt::format("p{}", place + 1); }

/// One program's part of the page. Kernels are numbered from 1, in the order of the report.
class ProgramView {
 public:
  ProgramView(size_t place, const std::string& name, const Report& report)
      : id_(id_of_program(place)), name_(name), report_(report), kernels_(report.kernels) {
    for (const KernelReport& kernel : kernels_) {
      launches_ += kernel.count;
      seconds_ += kernel.count * launch_seconds(kernel);
    }
  }

  std::string html() const {
    std::string text = fmt::format("<h2 id='{}'>{}</h2>\n", id_, escaped(name_));
    if (kernels_.empty()) return text + "<p>It launches nothing.</p>\n";
    const auto measured = std::ranges::count_if(
        kernels_, [](const KernelReport& kernel) { return kernel.measured_seconds.has_value(); });
    text += fmt::format(
        "<p>{} launches of {} kernels take {}, with {} of intermediates. Times measured: {}. "
        "Estimated by the cost model: {}.</p>\n",
        launches_, kernels_.size(), format_seconds(seconds_),
        with_prefix(static_cast<double>(report_.scratch_bytes), "B"), measured,
        std::ssize(kernels_) - measured);
    text += graph() + roofline() + "<h3>Kernels</h3>\n";
    for (size_t k = 0; k < kernels_.size(); k++) text += entry(k);
    return text;
  }

 private:
  static constexpr double row_height = 40, box_height = 24, box_left = 160, box_right = 390;

  std::string anchor(size_t k) const { return fmt::format("{}-{}", id_, k + 1); }
  double share(size_t k) const {
    return seconds_ > 0 ? kernels_[k].count * launch_seconds(kernels_[k]) / seconds_ : 0;
  }
  static double row_middle(size_t k) { return (static_cast<double>(k) + 0.5) * row_height; }

  /// Straight down to the next row, on the left to later ones, and on the right to earlier ones.
  std::string edge(size_t from, size_t to) const {
    const double start = row_middle(from);
    const double end = row_middle(to);
    const bool back = to <= from;
    const double side = back ? box_right : box_left;
    // The longer an arc, the wider, up to the margin.
    const double length = std::abs(end - start);
    const double bend = side + (back ? 1 : -1) * (24 + 180 * length / (length + 400));
    const std::string path = to == from + 1
                                 ? fmt::format("M{} {}V{}", (box_left + box_right) / 2,
                                               start + box_height / 2, end - box_height / 2)
                                 : fmt::format("M{0} {1}C{2:.0f} {1} {2:.0f} {3} {0} {3}", side,
                                               start + 5, bend, end - 5);
    return fmt::format("<path class='edge{}' d='{}' marker-end='url(#{}-arrow)'/>",
                       back ? " back" : "", path, id_);
  }

  /// A row for each kernel, however often it is launched, so that repeated layers become a loop.
  std::string graph() const {
    constexpr double bars_left = 540, longest_bar = 220;
    std::string text = fmt::format(
        "<h3>Graph</h3><p>Each kernel is drawn once, with the type of its first result. An arrow "
        "leads to a kernel that reads its "
        "result, and a dashed one leads back, as into the next layer. Bars are shares of the "
        "time.</p>\n<figure><svg viewBox='0 0 900 {}'><marker id='{}-arrow' viewBox='0 0 8 8' "
        "refX='8' "
        "refY='4' markerWidth='7' markerHeight='7' markerUnits='userSpaceOnUse' orient='auto'>"
        "<path d='M0 0L8 4L0 8z' fill='#888'/></marker>\n",
        static_cast<double>(kernels_.size()) * row_height, id_);
    double largest = 1e-9;
    for (size_t k = 0; k < kernels_.size(); k++) largest = std::max(largest, share(k));
    for (size_t k = 0; k < kernels_.size(); k++) {
      const KernelReport& kernel = kernels_[k];
      const double y = row_middle(k);
      const double bar = longest_bar * share(k) / largest;
      text += fmt::format("<a class='node' href='#{}'><title>{}</title>", anchor(k),
                          escaped(fmt::format("{}", fmt::join(kernel.rules, ", "))));
      for (const size_t reader : kernel.feeds) text += edge(k, reader);
      text += fmt::format("<rect class='box' x='{}' y='{}' width='{}' height='{}' rx='4'/>",
                          box_left, y - box_height / 2, box_right - box_left, box_height);
      text += fmt::format(
          "<text x='{0}' y='{2}'>{3} · {4}</text><text class='end' x='{1}' y='{2}'>× {5}</text>",
          box_left + 8, box_right - 8, y + 4, k + 1, escaped(caption(kernel)), kernel.count);
      text += fmt::format("<rect class='bar' x='{}' y='{}' width='{:.1f}' height='12'/>", bars_left,
                          y - 6, bar);
      text += fmt::format("<text x='{:.1f}' y='{}'>{:.1f}% {}</text></a>\n", bars_left + bar + 6,
                          y + 4, 100 * share(k), time_basis(kernel));
    }
    return text + "</svg></figure>\n";
  }

  std::string roofline() const {
    constexpr double left = 80, right = 880, top = 10, bottom = 400;
    std::vector<std::pair<const char*, double>> roofs = {{"plain", report_.plain_rate}};
    if (report_.product_rate > 0) roofs.emplace_back("matrix or dot", report_.product_rate);
    std::vector<size_t> shown;
    std::vector<double> intensities;
    std::vector<double> rates;
    for (size_t k = 0; k < kernels_.size(); k++) {
      const KernelReport& kernel = kernels_[k];
      const double rate = plotted_rate(kernel);
      if (!std::isnormal(rate) || kernel.bytes <= 0) continue;
      shown.push_back(k);
      intensities.push_back(kernel.operations / kernel.bytes);
      rates.push_back(rate);
    }
    // The axes hold each roof's corner, a stretch of it for its label, and the foot of the slope.
    for (const auto& [name, rate] : roofs) {
      const double corner = rate / report_.bandwidth;
      intensities.insert(intensities.end(), {corner / 3, corner * 3});
      rates.push_back(rate * 1.3);
    }
    const LogAxis x(intensities, left, right);
    const double least = std::pow(10, x.first);
    rates.push_back(least * report_.bandwidth);
    const LogAxis y(rates, bottom, top);

    std::string text = fmt::format(
        "<h3>Roofline</h3><p>Filled points are measured, and hollow ones estimated. The roofs are "
        "the cost model's figures for this device; the slope is memory, at {}. A kernel can pass "
        "it if the memory is faster, or its data is in a cache. Those with no arithmetic are left "
        "out.</p>\n<figure><svg viewBox='0 0 900 445'><text class='middle' x='{}' "
        "y='438'>operations for "
        "each byte</text>\n",
        with_prefix(report_.bandwidth, "B/s"), (left + right) / 2);
    for (int power = x.first; power <= x.last; power++) {
      text += fmt::format(
          "<path class='grid' d='M{0:.1f} {1}V{2}'/><text class='middle' x='{0:.1f}' y='{3}'>{4:g}"
          "</text>\n",
          x(std::pow(10, power)), top, bottom, bottom + 18, std::pow(10, power));
    }
    for (int power = y.first; power <= y.last; power++) {
      text += fmt::format(
          "<path class='grid' d='M{1} {0:.1f}H{2}'/><text class='end' x='{1}' y='{0:.1f}' dx='-6' "
          "dy='4'>{3}</text>\n",
          y(std::pow(10, power)), left, right, with_prefix(std::pow(10, power), "OP/s"));
    }
    for (const auto& [name, rate] : roofs) {
      text += fmt::format(
          "<path class='roof' d='M{0} {1:.1f}L{2:.1f} {3:.1f}H{4}'/><text class='end' x='{4}' "
          "y='{3:.1f}' dx='-4' dy='-5'>{5} instructions, {6}</text>\n",
          left, y(least * report_.bandwidth), x(rate / report_.bandwidth), y(rate), right, name,
          with_prefix(rate, "OP/s"));
    }
    std::vector<Spot> spots;
    spots.reserve(2 * shown.size());
    for (const size_t k : shown)
      spots.push_back(
          {x(kernels_[k].operations / kernels_[k].bytes), y(plotted_rate(kernels_[k]))});
    for (size_t i = 0; i < shown.size(); i++) {
      const KernelReport& kernel = kernels_[shown[i]];
      spots.push_back(free_spot(spots[i], spots));
      text += fmt::format(
          "<a class='point {0}' href='#{1}'><title>{2}: {3}, {0}</title><path class='edge' "
          "d='M{4:.1f} {5:.1f}L{6:.1f} {7:.1f}'/><circle cx='{4:.1f}' cy='{5:.1f}' r='4'/><text "
          "class='middle' x='{6:.1f}' y='{7:.1f}' dy='4'>{2}</text></a>\n",
          plots_measured(kernel) ? "measured" : "estimated", anchor(shown[i]), shown[i] + 1,
          with_prefix(plotted_rate(kernel), "OP/s"), spots[i].x, spots[i].y, spots.back().x,
          spots.back().y);
    }
    return text + "</svg></figure>\n";
  }

  std::string entry(size_t k) const {
    constexpr size_t most_names = 8;
    const KernelReport& kernel = kernels_[k];
    std::string facts;
    const auto fact = [&](std::string_view name, const std::string& html) {
      if (!html.empty()) facts += fmt::format("<dt>{}</dt><dd>{}</dd>\n", name, html);
    };
    fact("ops", escaped(kernel.origin()));
    fact("search", kernel.missed_by_search ? "it had no time for this kernel" : "");
    fact("time", fmt::format("{} {}, against {} for its bytes alone",
                             format_seconds(launch_seconds(kernel)), time_basis(kernel),
                             format_seconds(kernel.limit_seconds)));
    fact("work", with_prefix(kernel.operations, "OP") + " on " + with_prefix(kernel.bytes, "B") +
                     (kernel.work_varies ? ", if the loop that its data ends runs halfway; the "
                                           "roofline has the estimate for that"
                                         : ""));
    if (kernel.deviation) fact("error", fmt::format("{:.1e} against f64", *kernel.deviation));
    std::vector<std::string> names = kernel.tensors;
    if (names.size() > most_names) {
      names.resize(most_names);
      names.back() = fmt::format("and {} more", kernel.tensors.size() - most_names + 1);
    }
    fact("uses", escaped(fmt::format("{}", fmt::join(names, ", "))));
    std::string links;
    for (const size_t reader : kernel.feeds)
      links += fmt::format("<a href='#{}'>{}</a> ", anchor(reader), reader + 1);
    fact("feeds", links);
    fact("rules",
         kernel.rules.empty() ? "none" : escaped(fmt::format("{}", fmt::join(kernel.rules, ", "))));
    fact("schedule", "<code>" + escaped(kernel.schedule) + "</code>");
    return fmt::format(
        "<section id='{}'><h4>{} · {} × {}</h4><dl>{}</dl><details><summary>terms</summary><pre>{}"
        "</pre></details><details><summary>source</summary><pre>{}</pre></details></section>\n",
        anchor(k), k + 1, escaped(kernel.name), kernel.count, facts, escaped(kernel.terms),
        escaped(kernel.source));
  }

  std::string id_;
  const std::string& name_;
  const Report& report_;
  const std::vector<KernelReport>& kernels_;
  int launches_ = 0;
  double seconds_ = 0;
};

}  // namespace

void check_output_path(const std::filesystem::path& path, const std::filesystem::path& subject) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (path.empty()) throw Error("the output needs the name of a file");
  // Renaming over a link or a device would replace it.
  const fs::file_status status = fs::symlink_status(path, ignored);
  if (fs::exists(status) && !fs::is_regular_file(status))
    throw file_error(path, "is not a plain file");
  if (fs::equivalent(path, subject, ignored)) throw file_error(path, "is the input itself");
  if (!fs::is_directory(fs::absolute(path).parent_path(), ignored))
    throw file_error(path, "its folder does not exist");
}

void write_page(const std::filesystem::path& path, const Explanation& explanation) {
  std::string text = fmt::format(
      "{0}<title>{1}: Snell's kernels</title>\n<h1>{1}</h1>\n<p>On {2} ({3})", page_head,
      escaped(explanation.subject), escaped(explanation.device), escaped(explanation.hardware));
  std::string parts;
  for (size_t place = 0; const auto& [name, report] : explanation.programs) {
    text += fmt::format(" · <a href='#{}'>{}</a>", id_of_program(place), escaped(name));
    parts += ProgramView(place++, name, report).html();
  }
  text += "</p>\n" + parts + "</html>\n";
  write_atomically(path, {std::as_bytes(std::span(text))});
}

}  // namespace snell::cli
