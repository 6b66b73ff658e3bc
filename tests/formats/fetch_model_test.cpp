#include <algorithm>
#include <future>

#include "fetching.hpp"

namespace snell {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;
using enum ModelFiles;

TEST_F(FetchModel, FolderIsReturnedAsItIs) {
  EXPECT_EQ(fetch_model(folder_.string(), All), folder_);
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(FetchModel, OneFileIsFetchedOnce) {
  hub_.files["pooling/config.json"] = "mean";
  const fs::path file = fetch_file("acme/tiny", "pooling/config.json");
  EXPECT_EQ(read_text_file(file), "mean");
  EXPECT_EQ(file, fetch() / "pooling/config.json");
  expect_error([] { fetch_file("acme/tiny", "absent.json"); }, {"acme/tiny", "no absent.json"});
  expect_error([] { fetch_file("acme/tiny", "../x"); }, {"../x", "inside a model"});
  hub_.stop();
  EXPECT_EQ(fetch_file("acme/tiny", "pooling/config.json"), file);
  EXPECT_EQ(fetch_file(file.parent_path().string(), "config.json"), file);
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
  EXPECT_THAT(files_in(fetch_model("acme/tiny", Tokenizer)),
              UnorderedElementsAre("tokenizer.json", "config.json"));
  EXPECT_THAT(files_in(fetch_model("acme/tiny", Config)),
              UnorderedElementsAre("tokenizer.json", "config.json", "chat_template.jinja"));
  EXPECT_EQ(fetch_weights(), weights_);
}

TEST_F(FetchModel, CacheHasTheStandardLayout) {
  const fs::path snapshot = fetch();
  EXPECT_EQ(snapshot, repository_ / "snapshots" / hub_.commit);
  EXPECT_EQ(read_text_file(repository_ / "refs/main"), hub_.commit);
  EXPECT_EQ(fs::read_symlink(snapshot / "config.json"),
            "../../blobs/30fa1ceaf36334498cbd5a1e976cd4e7a7b63cc2");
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

TEST_F(FetchModel, CachedCommitNeedsNoRequest) {
  const fs::path snapshot = fetch();
  hub_.take_requests();
  for (const ModelFiles files : {Tokenizer, Config, All}) {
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
  hub_.files.erase("model.safetensors");
  hub_.files["1.safetensors"] = "one";
  expect_error(fetch, {"has no 2.safetensors"});
  hub_.files["2.safetensors"] = "two";
  EXPECT_EQ(read_text_file(fetch() / "2.safetensors"), "two");
}

TEST_F(FetchModel, WholeWeightsComeBeforeAnIndexAndItsShards) {
  hub_.files["model.safetensors.index.json"] = R"({"weight_map": {"a": "1.safetensors"}})";
  hub_.files["1.safetensors"] = "older";
  EXPECT_EQ(fetch_weights(), weights_);
  EXPECT_FALSE(fs::exists(fetch() / "1.safetensors"));
}

TEST_F(FetchModel, AdapterComesInPlaceOfTheWeights) {
  hub_.files["adapter_config.json"] = "{}";
  expect_error(fetch, {"has no adapter_model.safetensors", "only safetensors"});
  hub_.files["adapter_model.safetensors"] = "adapter";
  EXPECT_FALSE(fs::exists(fetch_model("acme/tiny", Config) / "adapter_model.safetensors"));
  EXPECT_EQ(read_text_file(fetch() / "adapter_model.safetensors"), "adapter");
  EXPECT_EQ(read_text_file(fetch() / "adapter_config.json"), "{}");
  EXPECT_FALSE(fs::exists(fetch() / "model.safetensors"));
}

TEST_F(FetchModel, AdapterMayComeAlone) {
  hub_.files = {{"adapter_config.json", "{}"}, {"adapter_model.safetensors", "adapter"}};
  EXPECT_THAT(files_in(fetch()),
              UnorderedElementsAre("adapter_config.json", "adapter_model.safetensors"));
  hub_.stop();
  EXPECT_EQ(read_text_file(fetch() / "adapter_model.safetensors"), "adapter");
}

TEST_F(FetchModel, SettingsMayNameTheWeights) {
  hub_.files["config.json"] = R"({"transformers_weights": "best.safetensors"})";
  hub_.files["best.safetensors"] = "best";
  EXPECT_EQ(read_text_file(fetch() / "best.safetensors"), "best");
  EXPECT_FALSE(fs::exists(fetch() / "model.safetensors"));
}

TEST_F(FetchModel, AdditionalChatTemplatesAreDownloaded) {
  for (const std::string name : {"tool_use.jinja", "rag.jinja", "notes.md", "../../../x.jinja"})
    hub_.files["additional_chat_templates/" + name] = name;
  hub_.has_api = false;
  EXPECT_THAT(files_in(fetch() / "additional_chat_templates"), ElementsAre("tool_use.jinja"));
  hub_.has_api = true;
  EXPECT_THAT(files_in(fetch() / "additional_chat_templates"),
              UnorderedElementsAre("tool_use.jinja", "rag.jinja"));
}

TEST_F(FetchModel, NewCommitOnTheBranchIsSeen) {
  const std::string first = hub_.commit;
  fetch();
  hub_.commit = std::string(40, 'd');
  hub_.files["model.safetensors"] = "retrained";
  hub_.files["config.json"] = "newer";
  EXPECT_EQ(read_text_file(fetch_file("acme/tiny", "config.json")), "newer");
  EXPECT_EQ(fetch_weights(), "retrained");
  EXPECT_EQ(read_text_file(repository_ / "refs/main"), hub_.commit);
  EXPECT_EQ(read_text_file(fetch_model("acme/tiny@" + first, All) / "model.safetensors"), weights_);
}

TEST_F(FetchModel, CachedModelTakesTwoRequestsEvenOnAMirrorWithoutErrorCodes) {
  hub_.has_error_codes = false;
  const fs::path snapshot = fetch();
  hub_.take_requests();
  EXPECT_EQ(fetch(), snapshot);
  // The mock answers the second with a redirect.
  EXPECT_EQ(hub_.take_requests().size(), 3);
}

TEST_F(FetchModel, UpdateThatBreaksOffLeavesTheOlderCommitUsable) {
  fetch();
  hub_.commit = std::string(40, 'd');
  hub_.files["model.safetensors"] = "retrained";
  fetch_model("acme/tiny", Config);
  const auto cancel = [](const DownloadProgress&) { throw Error("cancelled"); };
  expect_error([&] { fetch_model("acme/tiny", All, cancel); }, {"cancelled"});
  hub_.fail("GET", "model.safetensors", 403);
  testing::internal::CaptureStderr();
  EXPECT_EQ(fetch_weights(), weights_);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("up to date"));
  hub_.stop();
  EXPECT_EQ(fetch_weights(), weights_);
}

TEST_F(FetchModel, TokenIsNotSentIfTheUserForbidsIt) {
  write("token", "saved");
  set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  fetch_model("acme/tiny", Config);
  set("HF_TOKEN", "secret");
  EXPECT_EQ(fetch_weights(), weights_);
  for (const auto& request : hub_.take_requests()) EXPECT_EQ(request.authorization, "");
  fs::remove_all(repository_);
  hub_.gate_token = "secret";
  expect_error(fetch, {"is gated", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"});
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

TEST_F(FetchModel, MirrorWithoutTheApiStillServesSafetensors) {
  hub_.has_api = false;
  EXPECT_EQ(fetch_weights(), weights_);
  expect_error([] { fetch_model("acme/tiny:Q8_0", All); }, {"list of files", page_});
}

class FetchGguf : public FetchModel {
 protected:
  FetchGguf() {
    hub_.files = {{"config.json", "{}"}};
    for (const char* name :
         {"tiny-BF16.gguf", "tiny.f16.gguf", "mmproj-F16.gguf", "tiny-Q4_K_M.gguf",
          "tiny-Q4_K.gguf", "tiny-Q8_0.gguf", "Q6_K/tiny-Q6_K-00001-of-00002.gguf",
          "Q6_K/tiny-Q6_K-00002-of-00002.gguf"}) {
      hub_.files[name] = name;
    }
  }

  /// A file's content is its name.
  static std::string chosen(const std::string& model) {
    return read_text_file(fetch_model(model, Config));
  }
};

TEST_F(FetchGguf, TagChoosesTheOnlyFileThatIsDownloaded) {
  EXPECT_THAT(files_in(fetch_model("acme/tiny:q4_k", All).parent_path()),
              ElementsAre("tiny-Q4_K.gguf"));
  EXPECT_EQ(chosen("acme/tiny:F16"), "tiny.f16.gguf");
  EXPECT_EQ(chosen("acme/tiny:tiny-BF16.gguf"), "tiny-BF16.gguf");
  EXPECT_EQ(chosen("acme/tiny:Q8_0@main"), "tiny-Q8_0.gguf");
  EXPECT_EQ(chosen("acme/tiny@" + hub_.commit + ":Q4_K_M"), "tiny-Q4_K_M.gguf");
}

TEST_F(FetchGguf, SplitModelIsDownloadedWhole) {
  const std::string last = "Q6_K/tiny-Q6_K-00002-of-00002.gguf";
  const fs::path snapshot = repository_ / "snapshots" / hub_.commit;
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(chosen("acme/tiny:Q6_K"), "Q6_K/tiny-Q6_K-00001-of-00002.gguf");
    EXPECT_TRUE(fs::remove(snapshot / last));
  }
  hub_.files.erase(last);
  expect_error([] { chosen("acme/tiny:Q6_K"); }, {"has no " + last});
}

TEST_F(FetchGguf, NoTagMeansQ4KMWhateverIsCached) {
  chosen("acme/tiny:Q8_0");
  EXPECT_EQ(chosen("acme/tiny"), "tiny-Q4_K_M.gguf");
}

TEST_F(FetchGguf, WithoutQ4KMItIsQ80OrTheChoicesAreListed) {
  hub_.files.erase("tiny-Q4_K_M.gguf");
  expect_error([] { chosen("acme/tiny:Q4_K_M"); }, {"'Q4_K_M'", "tiny-Q4_K.gguf", page_});
  auto q8_0 = hub_.files.extract("tiny-Q8_0.gguf");
  expect_error(fetch, {"several", "tiny-BF16.gguf", "tiny-Q6_K.gguf"});
  hub_.files.insert(std::move(q8_0));
  EXPECT_EQ(chosen("acme/tiny"), "tiny-Q8_0.gguf");
}

TEST_F(FetchGguf, SafetensorsComeFirstUnlessThereIsATag) {
  hub_.files["model.safetensors"] = weights_;
  EXPECT_EQ(chosen("acme/tiny:Q4_K_M"), "tiny-Q4_K_M.gguf");
  EXPECT_TRUE(fs::is_directory(fetch_model("acme/tiny", Config)));
  EXPECT_EQ(fetch_weights(), weights_);
  EXPECT_EQ(chosen("acme/tiny:Q4_K_M"), "tiny-Q4_K_M.gguf");
}

TEST_F(FetchGguf, NewCommitOnTheBranchIsSeen) {
  chosen("acme/tiny:Q8_0");
  hub_.commit = std::string(40, 'd');
  hub_.files["tiny-Q8_0.gguf"] = "newer";
  EXPECT_EQ(chosen("acme/tiny:Q8_0"), "newer");
}

TEST_F(FetchGguf, CachedFileNeedsNeitherTheApiNorTheNetwork) {
  const std::vector<std::string> names = {"acme/tiny", "acme/tiny:Q6_K", "acme/tiny:bf16"};
  std::map<std::string, std::string> first;
  for (const std::string& name : names) first[name] = chosen(name);
  hub_.has_api = false;
  for (const std::string& name : names) EXPECT_EQ(chosen(name), first[name]);
  hub_.take_requests();
  set("HF_HUB_OFFLINE", "1");
  for (const std::string& name : names) EXPECT_EQ(chosen(name), first[name]);
  expect_error([] { chosen("acme/tiny:F16"); }, {"HF_HUB_OFFLINE"});
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(FetchGguf, NameThatLeavesTheCacheIsNotOffered) {
  hub_.files["../../tiny-Q2_K.gguf"] = "outside";
  expect_error([] { chosen("acme/tiny:Q2_K"); }, {"no GGUF file for 'Q2_K'"});
}

TEST_F(FetchGguf, FileOrFolderNeedsNoRequest) {
  const fs::path only = write("local/only.gguf", "");
  const std::string folder = only.parent_path();
  write("local/mmproj-F16.gguf", "");
  write("local/config.json", "{}");
  for (const std::string& name : {only.string(), folder, folder + "/"}) {
    EXPECT_EQ(fetch_model(name, All), only);
  }
  const fs::path blob = write("sha256:00", "GGUF");
  EXPECT_EQ(fetch_model(blob.string(), All), blob);
  const fs::path other = write("local/other-Q5_0.gguf", "");
  expect_error([&] { fetch_model(folder, All); }, {folder, "only.gguf, other-Q5_0.gguf"});
  EXPECT_EQ(fetch_model(folder + ":q5_0", All), other);
  write("local/model.safetensors", "");
  EXPECT_EQ(fetch_model(folder, All), folder);
  expect_error([] { fetch_model("models/absent.gguf", All); }, {"absent.gguf", "no such file"});
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

}  // namespace
}  // namespace snell
