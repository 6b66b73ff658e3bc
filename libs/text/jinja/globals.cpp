// The functions that every template can call: Jinja's, and the two that transformers adds.
#include <ctime>
#include <utility>

#include "jinja/builtins.hpp"
#include "jinja/operators.hpp"
#include "jinja/printing.hpp"
#include "unicode.hpp"

namespace snell::jinja {
namespace {

Value range(const Arguments& arguments) {
  constexpr size_t max_length = 100'000;  // as in Jinja's sandbox
  auto [start, stop, step] = arguments.bind("start", "stop", "step");
  if (arguments.positional.size() == 1) stop = std::exchange(start, 0);
  const int64_t end = stop.integer();
  const int64_t stride = step.or_else(1).integer();
  if (stride == 0) fail("the step of a range cannot be zero");

  List numbers;
  for (__int128 i = start.integer(); stride > 0 ? i < end : i > end; i += stride) {
    if (numbers.size() == max_length) fail("a range is longer than {}", max_length);
    numbers.push_back(static_cast<int64_t>(i));
  }
  return numbers;
}

/// From a dict or a list of pairs, and named arguments.
Dict make_dict(const Arguments& arguments) {
  Dict dict;
  for (const Value& source : arguments.positional) {
    for (const Value& pair :
         source.is<Dict>() ? pairs_of(source.dict()) : items_of(source.defined())) {
      if (length_of(pair) != 2) fail("a dict is made from pairs");
      dict.set(get_item(pair, 0), get_item(pair, 1));
    }
  }
  for (const auto& [name, value] : arguments.named) dict.set(name, value);
  return dict;
}

Value raise_exception(const Arguments& arguments) { fail("{}", str(arguments.bind("message")[0])); }

Value strftime_now(const Arguments& arguments) {
  const auto [format] = arguments.bind("format");
  check_size(format.string().size(), 16);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string date(1024 + 16 * format.string().size(), '\0');
  date.resize(std::strftime(date.data(), date.size(), format.string().c_str(), &local));
  return text::take_text(date, /*at_end=*/true);  // the locale's names may not be UTF-8
}

}  // namespace

Dict global_functions(std::deque<Dict>& namespaces) {
  Dict globals;
  const auto define = [&](const char* name, Function body) { globals.set(name, {body, {}}); };
  define("range", range);
  define("dict", make_dict);
  define("raise_exception", raise_exception);
  define("strftime_now", strftime_now);
  define("namespace", [&namespaces, bytes = size_t(0)](const Arguments& arguments) mutable {
    Dict& attributes = namespaces.emplace_back(make_dict(arguments));
    check_size(bytes += sizeof(Dict) + attributes.own_bytes());  // none is freed before the end
    return Namespace{&attributes};
  });
  return globals;
}

}  // namespace snell::jinja
