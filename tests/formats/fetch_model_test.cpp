#include <algorithm>
#include <future>

#include "mock_hub.hpp"
#include "support.hpp"

namespace snell {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;
using enum ModelFiles;

void set(const char* name, const std::string& value) { ::setenv(name, value.c_str(), 1); }

std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

class FetchModel : public FolderTest {
 protected:
  FetchModel() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN", "HF_TOKEN_PATH",
          "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) {
      ::unsetenv(name);
    }
    set("no_proxy", "*");
    set("HF_HOME", folder_);
    set("HF_ENDPOINT", hub_.endpoint() + "/");
    for (int i = 0; weights_.size() < 300'000; ++i) weights_ += std::to_string(i);
    hub_.files = {{"config.json", "config"},
                  {"tokenizer.json", "tokenizer"},
                  {"chat_template.jinja", "template"},
                  {"model.safetensors", weights_}};
  }

  static fs::path fetch() { return fetch_model("acme/tiny", All); }
  static std::string fetch_weights() { return read_text_file(fetch() / "model.safetensors"); }

  fs::path partial_weights() const {
    return repository_ / "blobs" / (MockHub::etag(weights_) + ".incomplete");
  }

  /// The range that each request for weights asked for.
  std::vector<std::string> take_ranges() {
    std::vector<std::string> ranges;
    for (const auto& request : hub_.take_requests()) {
      if (request.to_content_server) ranges.push_back(request.range);
    }
    return ranges;
  }

  MockHub hub_;
  std::string weights_;
  const std::string page_ = hub_.endpoint() + "/acme/tiny";
  const fs::path repository_ = folder_ / "hub/models--acme--tiny";
};

TEST_F(FetchModel, FolderIsReturnedAsItIs) {
  EXPECT_EQ(fetch_model(folder_.string(), All), folder_);
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(FetchModel, MistypedPathIsNotTakenForAnId) {
  for (const char* path : {"/absent/model", "./absent", "../absent", "~/absent", "a/b/c", "absent/",
                           "my models/x", "acme/tiny@../x"}) {
    expect_error([&] { fetch_model(path, All); }, {path, "no such folder"});
  }
  expect_error([&] { fetch_model(write("a.bin", "").string(), All); }, {"a.bin", "is a file"});
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(FetchModel, DownloadsOnlyWhatIsAskedFor) {
  EXPECT_THAT(files_in(fetch_model("acme/tiny", Tokenizer)), ElementsAre("tokenizer.json"));
  EXPECT_THAT(files_in(fetch_model("acme/tiny", Config)),
              UnorderedElementsAre("tokenizer.json", "config.json", "chat_template.jinja"));
  EXPECT_EQ(fetch_weights(), weights_);
}

TEST_F(FetchModel, CacheHasTheStandardLayout) {
  const fs::path snapshot = fetch();
  EXPECT_EQ(snapshot, repository_ / "snapshots" / hub_.commit);
  EXPECT_EQ(read_text_file(repository_ / "refs/main"), hub_.commit);
  EXPECT_EQ(fs::read_symlink(snapshot / "config.json"), "../../blobs/" + MockHub::etag("config"));
  EXPECT_TRUE(fs::exists(repository_ / ".no_exist" / hub_.commit / "generation_config.json"));
}

TEST_F(FetchModel, CacheVariablesHaveTheStandardPrecedence) {
  const auto cache = [&] { return fetch().parent_path().parent_path().parent_path(); };
  ::unsetenv("HF_HOME");
  set("HOME", folder_);
  EXPECT_EQ(cache(), folder_ / ".cache/huggingface/hub");
  set("XDG_CACHE_HOME", folder_ / "xdg");
  EXPECT_EQ(cache(), folder_ / "xdg/huggingface/hub");
  set("HF_HOME", "~/home");
  EXPECT_EQ(cache(), folder_ / "home/hub");
  set("HF_HUB_CACHE", folder_ / "cache");
  EXPECT_EQ(cache(), folder_ / "cache");
}

TEST_F(FetchModel, CachedModelNeedsNoRequest) {
  const fs::path snapshot = fetch();
  hub_.take_requests();
  for (const ModelFiles files : {Tokenizer, Config, All}) {
    EXPECT_EQ(fetch_model("acme/tiny", files), snapshot);
    EXPECT_EQ(fetch_model("acme/tiny@" + hub_.commit, files), snapshot);
  }
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(FetchModel, ModelCachedByAnotherToolWorksWithoutTheNetwork) {
  const fs::path snapshot = fetch();
  fs::remove_all(repository_ / ".no_exist");
  hub_.stop();
  EXPECT_EQ(fetch(), snapshot);
}

TEST_F(FetchModel, OfflineModeMakesNoRequest) {
  const fs::path snapshot = fetch_model("acme/tiny", Config);
  fs::remove_all(repository_ / ".no_exist");
  hub_.take_requests();
  set("HF_HUB_OFFLINE", "True");
  EXPECT_EQ(fetch_model("acme/tiny", Config), snapshot);
  expect_error(fetch, {"HF_HUB_OFFLINE", page_});
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(FetchModel, DamagedCacheIsRepaired) {
  fetch();
  fs::remove(repository_ / "blobs" / MockHub::etag(weights_));
  write(repository_ / "refs/main", "junk");
  EXPECT_EQ(fetch_weights(), weights_);
}

TEST_F(FetchModel, FilesNeverComeFromTwoCommits) {
  fetch_model("acme/tiny", Tokenizer);
  hub_.commit = std::string(40, 'd');
  hub_.files["tokenizer.json"] = "newer";
  EXPECT_EQ(read_text_file(fetch() / "tokenizer.json"), "newer");
}

TEST_F(FetchModel, RevisionMayBeNamed) {
  hub_.branch = "refs/pr/1";
  fetch_model("acme/tiny@refs/pr/1", All);
  EXPECT_EQ(read_text_file(repository_ / "refs/refs/pr/1"), hub_.commit);
  expect_error([] { fetch_model("acme/tiny@v2", All); }, {"no revision 'v2'", page_});
}

TEST_F(FetchModel, ShardsAreThoseThatTheIndexNames) {
  hub_.files["model.safetensors.index.json"] =
      R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})";
  hub_.files["1.safetensors"] = "one";
  expect_error(fetch, {"has no 2.safetensors"});
  hub_.files["2.safetensors"] = "two";
  EXPECT_EQ(read_text_file(fetch() / "2.safetensors"), "two");
  EXPECT_FALSE(fs::exists(fetch() / "model.safetensors"));
}

TEST_F(FetchModel, FailuresSayWhatToDo) {
  expect_error([] { fetch_model("acme/tinny", All); },
               {"no such folder", "HF_TOKEN", hub_.endpoint() + "/acme/tinny"});
  hub_.files.erase("model.safetensors");
  expect_error(fetch, {"only safetensors", page_});
  hub_.gate_token = "secret";
  expect_error(fetch, {"is gated", "set HF_TOKEN", page_});
  set("HF_TOKEN", "wrong");
  expect_error(fetch, {"is gated", "has access", page_});
  hub_.stop();
  expect_error(fetch, {"cannot be reached", "HF_TOKEN", page_});
}

TEST_F(FetchModel, CacheThatCannotBeWrittenIsNamed) {
  const fs::path not_a_folder = write("hub", "");
  expect_error(fetch, {not_a_folder, "HF_HUB_CACHE"});
}

TEST_F(FetchModel, TokenGoesToTheHubAndNowhereElse) {
  hub_.gate_token = "secret";
  write("token", "secret\r\n");
  EXPECT_EQ(fetch_weights(), weights_);
  for (const auto& request : hub_.take_requests()) {
    EXPECT_EQ(request.authorization, request.to_content_server ? "" : "Bearer secret");
  }
}

TEST_F(FetchModel, BrokenConnectionIsResumed) {
  hub_.bytes_per_connection = 120'000;
  EXPECT_EQ(fetch_weights(), weights_);
  EXPECT_THAT(take_ranges(), ElementsAre("", "bytes=120000-", "bytes=240000-"));
}

TEST_F(FetchModel, CancelledDownloadIsResumedAndReportsItsProgress) {
  std::vector<uint64_t> done;
  const auto record = [&](const DownloadProgress& progress) {
    if (progress.total_bytes == weights_.size()) done.push_back(progress.done_bytes);
  };
  const auto cancel = [](const DownloadProgress& progress) {
    if (progress.done_bytes > 100'000) throw Error("cancelled");
  };
  expect_error([&] { fetch_model("acme/tiny", All, cancel); }, {"cancelled"});
  fetch_model("acme/tiny", All, record);
  ASSERT_FALSE(done.empty());
  EXPECT_GT(done.front(), 100'000);
  EXPECT_TRUE(std::ranges::is_sorted(done));
  EXPECT_EQ(done.back(), weights_.size());
  EXPECT_EQ(fetch_weights(), weights_);
}

TEST_F(FetchModel, ServerThatIgnoresRangesStillGivesTheRightBytes) {
  write(partial_weights(), weights_.substr(0, 1000));
  hub_.ignores_ranges = true;
  EXPECT_EQ(fetch_weights(), weights_);
}

TEST_F(FetchModel, PartialFileThatIsTooLongIsDropped) {
  write(partial_weights(), weights_ + "more");
  EXPECT_EQ(fetch_weights(), weights_);
}

TEST_F(FetchModel, FileOfTheWrongSizeNeverEntersTheCache) {
  hub_.ignores_ranges = true;
  for (const int error : {-1, 1}) {
    hub_.size_error = error;
    expect_error(fetch, {"model.safetensors", "broke off"});
    EXPECT_FALSE(fs::exists(repository_ / "blobs" / MockHub::etag(weights_)));
  }
}

// Each call opens the lock file for itself, so threads exclude each other just as processes do.
TEST_F(FetchModel, CallersThatShareACacheDownloadEachFileOnce) {
  std::vector<std::future<std::string>> callers(4);
  for (auto& caller : callers) caller = std::async(std::launch::async, fetch_weights);
  for (auto& caller : callers) EXPECT_EQ(caller.get(), weights_);
  EXPECT_THAT(take_ranges(), ElementsAre(""));
}

}  // namespace
}  // namespace snell
