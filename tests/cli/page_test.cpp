// `snell explain --html`, and the figures that it draws.
#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "command.hpp"
#include "snell/snell.hpp"

namespace snell {
namespace {

/// A graph file of four like layers, with markup in its name and in its input's.
class CliPage : public testing::Test {
 protected:
  static constexpr int layers = 4, width = 32;

  CliPage() {
    Graph graph;
    Tensor x = graph.input("<script>alert(\"x\" & 'y')</script>", {width, width});
    const Tensor w = graph.input("w", {width, width});
    for (int layer = 0; layer < layers; layer++) {
      x = matmul(w, x);
      x = matmul(x, x);
    }
    graph.output("y", x);
    graph.save(graph_);
  }

  Outcome explain(const fs::path& page, const std::string& flag = "--source") const {
    return snell_command(tiny_, {"explain", graph_, "--device", "cpu", "--html", page, flag});
  }

  std::string page_text() const {
    std::ifstream file(page_);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  TinyModel tiny_;
  const fs::path graph_ = tiny_.folder / "<script>&.snell";
  const fs::path page_ = tiny_.folder / "page.html";
};

TEST_F(CliPage, NamesStayTextAndRepeatedLayersAreDrawnOnce) {
  using testing::HasSubstr;
  tiny_.write("page.html", "old");
  const fs::path old = tiny_.folder / "old.html";
  fs::create_hard_link(page_, old);
  const Outcome outcome = explain(page_, "--json");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(fs::file_size(old), 3u) << "the old file was written over, and not replaced";

  const std::string page = page_text();
  EXPECT_THAT(page, testing::Not(HasSubstr("<script")));
  EXPECT_THAT(page, HasSubstr("&#60;script&#62;alert(&#34;x&#34; &#38; &#39;y&#39;)"));
  EXPECT_THAT(page, HasSubstr("&#60;script&#62;&#38;.snell</h1>"));
  EXPECT_THAT(page, HasSubstr("1 · f32[32, 32]</text>"));
  EXPECT_THAT(page, HasSubstr("class='edge back'"));
  EXPECT_THAT(page, HasSubstr("class='point estimated' href='#p1-1'"));

  const nlohmann::json kernels = nlohmann::json::parse(outcome.out).at("graph").at("kernels");
  EXPECT_LT(kernels.size(), 2u * layers);
  double operations = 0;
  for (const nlohmann::json& kernel : kernels) {
    operations += kernel.at("count").get<double>() * kernel.at("operations").get<double>();
    EXPECT_GE(kernel.at("bytes"), 2 * width * width * sizeof(float));
  }
  EXPECT_EQ(operations, 2 * layers * 2.0 * width * width * width);
  EXPECT_EQ(kernels.at(0).at("feeds"), nlohmann::json({1}));
}

TEST_F(CliPage, TheNamesOfACompiledFilesProgramsStayText) {
  const fs::path file = tiny_.folder / "compiled";
  CompiledFile::save(file, {{"'><script>", compile(Graph::load(graph_), {.device = "cpu"})}});
  ASSERT_EQ(snell_command(tiny_, {"explain", file, "--html", page_}).status, 0);
  EXPECT_THAT(page_text(), testing::Not(testing::HasSubstr("<script")));
  EXPECT_THAT(page_text(), testing::HasSubstr("&#39;&#62;&#60;script&#62;</h2>"));
}

TEST_F(CliPage, ALoopOverTheCacheIsMarkedAsVarying) {
  const Outcome outcome = snell_command(tiny_, on_model("explain", tiny_, {"--json"}));
  EXPECT_THAT(outcome.out, testing::HasSubstr(R"("work_varies": true)"));
  EXPECT_THAT(outcome.out, testing::HasSubstr(R"("work_varies": false)"));
}

TEST_F(CliPage, APathThatCannotTakeThePageIsRefused) {
  fs::create_symlink("config.json", page_);
  for (const auto& [path, cause] : std::map<fs::path, std::string>{
           {tiny_.folder / "none" / "page.html", "its folder does not exist"},
           {tiny_.folder, "not a plain file"},
           {page_, "not a plain file"},
           {graph_, "the input itself"}}) {
    const Outcome outcome = explain(path);
    EXPECT_EQ(outcome.status, 1) << path;
    EXPECT_THAT(outcome.err, testing::HasSubstr(cause));
  }
}

}  // namespace
}  // namespace snell
