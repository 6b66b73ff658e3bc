#include "formats/json.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace snell {
namespace {

TEST(JsonText, VerbatimTextKeepsItsDigits) {
  const char* numbers = "[1.10, 123456789012345678901234567890]";
  EXPECT_EQ(json_text({{"b", verbatim_json(numbers)}, {"a", {1, 2}}}),
            std::string(R"({"b":)") + numbers + R"(,"a":[1,2]})");
}

TEST(JsonText, AFloatHasItsShortestDigitsAndPythonsNames) {
  EXPECT_EQ(
      json_text({json_number(0.1f), json_number(-0.0f), json_number(NAN), json_number(-INFINITY)}),
      "[0.1,-0.0,NaN,-Infinity]");
}

TEST(JsonText, TheStyleIsThatOfPythonsDumps) {
  const OrderedJson value = {{"é", {1, OrderedJson::object()}}};
  EXPECT_EQ(json_text(value, {.item_separator = ", ", .key_separator = ": "}), R"({"é": [1, {}]})");
  EXPECT_EQ(json_text(value, {.indent = "\t", .ensure_ascii = true}),
            "{\n\t\"\\u00e9\":[\n\t\t1,\n\t\t{}\n\t]\n}");
}

TEST(JsonText, BytesThatAreNotUtf8AreReplaced) { EXPECT_EQ(json_text("a\xFF"), "\"a\uFFFD\""); }

}  // namespace
}  // namespace snell
