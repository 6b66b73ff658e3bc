// A template comes from a stranger: whatever it holds, rendering gives text or an Error.
#include <iterator>
#include <random>
#include <sstream>

#include "formats/json.hpp"
#include "formats/support.hpp"
#include "snell/chat_template.hpp"

namespace snell {
namespace {

using namespace std::string_view_literals;

std::string repeat(std::string_view text, int times) {
  std::string result;
  while (times-- > 0) result += text;
  return result;
}

void expect_refusal(const std::string& source, const std::string& cause) {
  SCOPED_TRACE(source.substr(0, 100));
  expect_error([&] { ChatTemplate(source).render({}); }, {"line 1", cause});
}

/// A loop that sets `ns.x` to `step` again and again.
std::string iterate(const std::string& start, const std::string& step) {
  return "{% set ns = namespace(x=" + start +
         ") %}{% for i in range(1000) %}{% set ns.x = " + step + " %}{% endfor %}";
}

TEST(TemplateLimits, DeepSourceDoesNotOverflowTheStack) {
  for (const char* opening : {"(", "[", "-", "not ", "f(", "x[", "1 if 1 else "}) {
    expect_refusal("{{ " + repeat(opening, 20'000) + "1 }}", "nested too deeply");
  }
  expect_refusal("{{ " + repeat("{1:", 20'000) + repeat("}", 20'002), "nested too deeply");
  expect_refusal(repeat("{% if 1 %}", 20'000), "nested too deeply");
  for (const char* link : {"+1", "|abs", ".a", " if 1", "<2"}) {
    expect_refusal("{{ 1" + repeat(link, 20'000) + " }}", "too deeply");
  }
}

TEST(TemplateLimits, EndlessRecursionIsStopped) {
  expect_refusal("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses too deeply");
}

TEST(TemplateLimits, ValuesCannotGrowDeepOrLarge) {
  expect_refusal(iterate("1", "[ns.x]"), "nested more than");
  expect_refusal(iterate("[1]", "[ns.x, ns.x]"), "larger than 64 MiB");
  expect_refusal(iterate("'a'", "ns.x ~ ns.x"), "larger than 64 MiB");
  expect_refusal(iterate("2", "ns.x * ns.x"), "64 bits");
  expect_refusal("{{ 'a' * 10 ** 15 }}", "larger than 64 MiB");
  expect_refusal("{{ 'a'.center(10 ** 15) }}", "larger than 64 MiB");
  expect_refusal("{{ [1] | tojson(indent=10 ** 15) }}", "larger than 64 MiB");
  expect_refusal("{{ range(10 ** 9) }}", "longer than 100000");
  expect_refusal("{% set d = {'k' * 10 ** 6: 1} %}" + iterate("1", "namespace(d)"), "larger than");
  expect_error([] { ChatTemplate("").render_json(repeat("[", 20'000) + repeat("]", 20'000)); },
               {"nested more than"});
}

TEST(TemplateLimits, NamespaceSharedByManyItemsCannotMultiplyItsContent) {
  const std::string items = "{% set items = [namespace(x='a' * 10 ** 7)] * 10 ** 5 %}";
  expect_refusal(items + "{{ items | join(attribute='x') }}", "larger than 64 MiB");
  expect_refusal(items + "{{ items | sort(attribute='x') }}", "larger than 64 MiB");
}

TEST(TemplateLimits, GeneratorsCannotNestWithoutEnd) {
  expect_refusal(iterate("[1]", "ns.x | select"), "nested more than");
  const std::string read = "| map(attribute='x') | map('first')";
  expect_refusal(iterate("[1]", "[namespace(x=ns.x)]" + read) + "{{ ns.x | list }}",
                 "nested more than");
  expect_refusal(iterate("[1]", "[ns]" + read) + "{{ ns.x | list }}", "reads itself");
  expect_refusal("{{ [1] | select }}", "cannot be printed");
}

TEST(TemplateLimits, SourceIsBounded) {
  expect_error([] { ChatTemplate(std::string(2 << 20, 'a')); }, {"larger than 1 MiB"});
}

TEST(TemplateLimits, OneFilterCannotRunForEver) {
  if (const char* models = std::getenv("SNELL_TEST_MODELS"); !models || models != "whole"sv) {
    GTEST_SKIP() << "waits out the limit of 10 seconds; set SNELL_TEST_MODELS=whole";
  }
  expect_refusal("{{ ([1] * 10 ** 6) | select('in', [0] * 10 ** 6) | list }}", "too long");
  expect_refusal("{{ ([[1]] * 500000) | sum(start=[]) }}", "too long");
}

TEST(TemplateLimits, OutputIsBounded) {
  expect_refusal("{% for i in range(999) %}{{ 'a' * 100000 }}{% endfor %}", "larger than 64 MiB");
}

TEST(TemplateLimits, WorkIsBounded) {
  expect_refusal(repeat("{% for i in range(100000) %}", 3) + repeat("{% endfor %}", 3), "too long");
}

TEST(TemplateLimits, LongChatIsWellWithinThem) {
  const std::vector<Message> messages(1000, {"user", std::string(4000, 'a')});
  const ChatTemplate chat(
      "{% for m in messages %}{{ m.get('content') if messages[loop.index:] }}{% endfor %}");
  EXPECT_EQ(chat.render(messages).size(), 999 * 4000);
}

TEST(TemplateLimits, NothingOutsideTheVariablesIsReachable) {
  EXPECT_EQ(ChatTemplate("{{ ''.__class__ }}{{ range.__globals__ }}").render({}), "");
  expect_refusal("{% import 'other' as other %}", "'import'");
}

class TemplateFuzz : public testing::Test {
 protected:
  /// Renders, and checks that the text or the message is UTF-8. Any other exception fails the test.
  void try_source(const std::string& source) {
    SCOPED_TRACE(source);
    std::string result;
    try {
      result = ChatTemplate(source).render_json(variables_);
      ++rendered_;
    } catch (const Error& error) {
      result = error.what();
    }
    EXPECT_NO_THROW(nlohmann::json(result).dump());
  }

  std::string any_of(const std::vector<std::string>& choices) {
    return choices[random_() % choices.size()];
  }

  const nlohmann::json cases_ = read_json_file(fs::path(SNELL_TEST_DATA) / "template_cases.json");
  const std::string variables_ = cases_["variables"][0].dump();
  std::mt19937 random_{1};
  int rendered_ = 0;
};

TEST_F(TemplateFuzz, BuiltinsWithAnyArgumentsGiveTextOrAnError) {
  const auto words = [](const std::string& text) {
    std::istringstream stream(text);
    return std::vector<std::string>(std::istream_iterator<std::string>(stream), {});
  };
  const auto values = words(
      "0 1 -2 2.5 1e308 9223372036854775807 (-9223372036854775807-1) none true absent '' s 'é' "
      "'%é{é}' '%s{}' d [] [2,'a'] (1,) messages range 'upper' 'role'");
  const auto builtins = words(
      "|abs |batch |center |default |dictsort |first |float |format |indent |int |join |map |max "
      "|replace |reverse |round |select |selectattr |sort |sum |title |tojson |trim |truncate "
      "|unique .count .endswith .find .format .get .index .join .ljust .partition .removesuffix "
      ".replace .rfind .rsplit .split .splitlines .strip + - * / // % ** < ~");
  for (int round = 0; round < 20'000; ++round) {
    std::string arguments;
    for (int count = random_() % 4; count > 0; --count) {
      arguments += any_of(values) + (count > 1 ? "," : "");
    }
    const std::string subject = any_of(values);
    try_source("{{ (" + subject + ")" + any_of(builtins) + "(" + arguments + ") }}");
  }
  EXPECT_GT(rendered_, 1000);
}

}  // namespace
}  // namespace snell
