#include "snell/chat_template.hpp"

#include <ctime>

#include "formats/json.hpp"
#include "formats/support.hpp"
#include "snell/tokenizer.hpp"

namespace snell {
namespace {

using Json = nlohmann::ordered_json;

const fs::path data = SNELL_TEST_DATA;
const std::map<std::string, std::string> tokens = {{"bos_token", "<s>"}, {"eos_token", "</s>"}};
const std::vector<Message> greeting = {{"user", "Hi"}};

/// Null for an Error, as in the case file.
Json outcome(const std::string& source, const Json& variables) {
  try {
    return ChatTemplate(source, tokens).render_json(variables.dump());
  } catch (const Error&) {
    return nullptr;
  }
}

std::string render(std::string_view source) { return ChatTemplate(source).render(greeting); }

TEST(Template, LanguageIsThatOfTheReference) {
  const Json cases = read_json_file<Json>(data / "template_cases.json");
  for (const Json& snippet : cases["snippets"]) {
    EXPECT_EQ(outcome(snippet["source"], cases["variables"][0]).dump(), snippet["text"].dump())
        << snippet["source"];
  }
}

TEST(Template, PromptsAreThoseOfTheReference) {
  const Json cases = read_json_file<Json>(data / "template_cases.json");
  const std::string source = read_text_file(data / "headers.jinja");
  for (const Json& chat : cases["chats"]) {
    EXPECT_EQ(outcome(source, chat["variables"]).dump(), chat["text"].dump());
  }
}

TEST(Template, MessagesAndTheGenerationFlagAreItsVariables) {
  const ChatTemplate chat("{{ messages }} {{ add_generation_prompt }}");
  EXPECT_EQ(chat.render(greeting), "[{'role': 'user', 'content': 'Hi'}] True");
  EXPECT_EQ(chat.render({}, false), "[] False");
}

TEST(Template, ReasoningIsUnderEachNameThatTransformersGivesIt) {
  const ChatTemplate chat(
      "{% for m in messages %}{{ m.reasoning_content }}{{ m.thinking }}{{ m.reasoning }};{% endfor "
      "%}");
  EXPECT_EQ(chat.render_json(R"({"messages": [{"reasoning": "a"}, {"thinking": "b"},
    {"reasoning_content": "c"}, {"thinking": "d", "reasoning_content": "e"}, {}]})"),
            "aaa;bb;cc;ed;;");
}

TEST(Template, AnIntegerPast64BitsPrintsExactly) {
  const std::string list = "[123456789012345678901, -9223372036854775809, 9223372036854775808]";
  const std::string variables = R"({"x": )" + list + "}";
  for (const char* source :
       {"{{ x }}", "{{ x | tojson }}", "{{ x | select('number') | map('int') | list }}"}) {
    EXPECT_EQ(ChatTemplate(source).render_json(variables), list) << source;
  }
  EXPECT_THROW(ChatTemplate("{{ x[0] + 1 }}").render_json(variables), Error);
}

TEST(Template, StrftimeNowGivesTheLocalTime) {
  const auto today = [] {
    const std::time_t now = std::time(nullptr);
    char text[32];
    return std::string(text, std::strftime(text, sizeof text, "%d %b %Y", std::localtime(&now)));
  };
  const std::string before = today();
  const std::string rendered = render("{{ strftime_now('%d %b %Y') }}");
  EXPECT_THAT(rendered, testing::AnyOf(before, today()));
}

TEST(Template, ErrorsGiveTheLineAndTheCause) {
  const auto fails = [](const std::string& source, const std::string& cause) {
    expect_error([&] { render("first\n" + source); }, {"line 2", cause});
  };
  fails("{{ raise_exception('Roles must alternate') }}", "Roles must alternate");
  fails("{{ absent.role }}", "'absent' is undefined");
  fails("{{ 'a' + 1 }}", "'+' to str and int");
  fails("{{ 'a' | urlize }}", "'urlize' is not supported");
  fails("{% include 'other' %}", "'include'");
  fails("{% for m in messages %}x\n\n", "'endfor' is missing");
  fails("{{ 'a }}\n\n", "never closed");
}

TEST(Template, BadVariablesAreRefused) {
  const ChatTemplate chat("x");
  const std::vector<Message> latin1 = {{"user", "caf\xE9"}};
  expect_error([&] { chat.render(latin1); }, {"message 1", "UTF-8"});
  expect_error([&] { chat.render_json("{"); }, {"variables", "not valid JSON"});
  expect_error([&] { chat.render_json("[]"); }, {"variables", "expected a dict"});
}

class TemplateFolder : public FolderTest {
 protected:
  void configure(const std::string& members) {
    write("tokenizer_config.json", '{' + members + '}');
  }
  std::string prompt() const { return ChatTemplate::load(folder_).value().render(greeting); }
};

TEST_F(TemplateFolder, MayHaveNoTemplate) {
  EXPECT_FALSE(ChatTemplate::load(folder_));
  configure(R"("chat_template": null)");
  EXPECT_FALSE(ChatTemplate::load(folder_));
}

TEST_F(TemplateFolder, OwnFileComesBeforeTheConfigAndThatBeforeTheProcessors) {
  write("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(prompt(), "processor");
  configure(R"("chat_template": "config")");
  EXPECT_EQ(prompt(), "config");
  write("chat_template.jinja", "own\n");
  EXPECT_EQ(prompt(), "own");
}

TEST_F(TemplateFolder, ToolsChooseTheTemplateNamedForThem) {
  configure(R"("chat_template": [{"name": "tool_use", "template": "tools"},
                                 {"name": "default", "template": "plain"}])");
  EXPECT_EQ(prompt(), "plain");
  EXPECT_EQ(ChatTemplate::load(folder_)->render_json(R"({"tools": [{}]})"), "tools");
}

TEST_F(TemplateFolder, SpecialTokensComeFromEitherFileInEitherForm) {
  configure(R"("chat_template": "{{ bos_token }}{{ eos_token }}{{ pad_token }}",
               "bos_token": {"content": "<s>"}, "pad_token": null)");
  write("special_tokens_map.json", R"({"eos_token": "</s>"})");
  EXPECT_EQ(prompt(), "<s></s>");
}

TEST_F(TemplateFolder, PromptHasOneBosThoughTheTokenizerAddsOneToo) {
  configure(R"("bos_token": "<s>", "eos_token": "</s>")");
  write("chat_template.jinja", read_text_file(data / "headers.jinja"));
  const Tokenizer tokenizer(data / "tokenizer.json");
  EXPECT_EQ(std::ranges::count(tokenizer.encode(prompt(), false), tokenizer.id_of("<s>")), 1);
}

TEST_F(TemplateFolder, FilesWithAByteOrderMarkAndCrlfReadAsClean) {
  write("tokenizer_config.json", "\xEF\xBB\xBF{\r\n\"bos_token\": \"<s>\"\r\n}\r\n");
  write("chat_template.jinja", "\xEF\xBB\xBF{% if 1 %}\r\n{{ bos_token }}\r\n{% endif %}\r\n");
  EXPECT_EQ(prompt(), "<s>\n");
}

TEST_F(TemplateFolder, FaultsNameTheirFile) {
  const auto load = [&] { prompt(); };
  configure(R"("chat_template": 1)");
  expect_error(load, {"tokenizer_config.json", "must be a string"});
  configure(R"("chat_template": [{"name": "rag", "template": ""}])");
  expect_error(load, {"tokenizer_config.json", "'default'"});
  write("chat_template.jinja", "{{ 1 +");
  expect_error(load, {"chat_template.jinja", "line 1"});
}

}  // namespace
}  // namespace snell
