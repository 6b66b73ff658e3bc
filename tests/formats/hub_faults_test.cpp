// Damaged files and failing servers: nothing wrong enters the cache, or stays in it.
#include "fetching.hpp"

namespace snell {
namespace {

class HubFault : public FetchModel {
 protected:
  fs::path weights_blob() const { return repository_ / "blobs" / MockHub::etag(weights_); }
  fs::path mark_of(const std::string& file) const {
    return repository_ / ".no_exist" / hub_.commit / file;
  }
  int blobs_of_size(size_t bytes) const {
    int count = 0;
    for (const auto& entry : fs::directory_iterator(repository_ / "blobs"))
      count += entry.file_size() == bytes;
    return count;
  }
  std::string weights_with_a_hole() const {
    return std::string(weights_).replace(1000, 1000, 1000, '\0');
  }
};

TEST_F(HubFault, AnotherClientsPartialFileIsLeftAlone) {
  const std::string theirs = weights_with_a_hole().substr(0, 5000);
  const fs::path file = write(weights_blob().concat(".incomplete"), theirs);
  EXPECT_TRUE(fetch_weights() == weights_);
  EXPECT_THAT(take_ranges(), testing::ElementsAre(""));
  EXPECT_EQ(fs::file_size(file), theirs.size());
}

TEST_F(HubFault, OwnPartialFileWithAHoleIsDownloadedAgain) {
  write(partial_weights(), weights_with_a_hole().substr(0, 5000));
  EXPECT_TRUE(fetch_weights() == weights_);
  EXPECT_THAT(take_ranges(), testing::ElementsAre("bytes=5000-", ""));
}

TEST_F(HubFault, FileThatFailsItsChecksumNeverEntersTheCache) {
  for (const std::string file : {"tokenizer.json", "model.safetensors"}) {
    hub_.damaged_file = file;
    expect_error(fetch, {file, "checksum"});
    EXPECT_FALSE(fs::exists(repository_ / "snapshots" / hub_.commit / file));
  }
  hub_.damaged_file = "";
  EXPECT_TRUE(fetch_weights() == weights_);
}

TEST_F(HubFault, DamagedBlobThatWasNeverCheckedIsReplaced) {
  write(weights_blob(), weights_with_a_hole());
  EXPECT_TRUE(fetch_weights() == weights_);

  write(weights_blob(), weights_with_a_hole());
  fs::remove_all(repository_ / ".snell_checked");
  set("HF_HUB_OFFLINE", "1");
  expect_error(fetch, {"HF_HUB_OFFLINE"});
  set("HF_HUB_OFFLINE", "0");
  const fs::path pinned = fetch_model("acme/tiny@" + hub_.commit, ModelFiles::All);
  EXPECT_TRUE(read_text_file(pinned / "model.safetensors") == weights_);
}

TEST_F(HubFault, BlobIsReadAgainOnlyWhenItsSizeOrTimeChanges) {
  fetch();
  const auto checked_at = fs::last_write_time(weights_blob());
  write(weights_blob(), weights_with_a_hole());
  fs::last_write_time(weights_blob(), checked_at);
  take_ranges();
  fetch();
  EXPECT_THAT(take_ranges(), testing::IsEmpty());
  fs::last_write_time(weights_blob(), checked_at + std::chrono::seconds(1));
  EXPECT_TRUE(fetch_weights() == weights_);
}

TEST_F(HubFault, EditedFileIsKeptWhenItIsReplaced) {
  write(fetch() / "chat_template.jinja", "my own template");
  EXPECT_EQ(read_text_file(fetch() / "chat_template.jinja"), "template");
  EXPECT_EQ(blobs_of_size(std::string("my own template").size()), 1);

  constexpr size_t large = 60'000'000;
  fs::resize_file(weights_blob(), large);
  EXPECT_TRUE(fetch_weights() == weights_);
  EXPECT_EQ(blobs_of_size(large), 1);
}

TEST_F(HubFault, CacheWithoutLinksIsCheckedOnceTheHubCanBeAsked) {
  for (const std::string& revision : {hub_.branch, hub_.commit}) {
    fs::remove_all(repository_);
    const fs::path snapshot = fetch();
    for (const auto& [name, content] : hub_.files) {
      fs::remove(snapshot / name);
      write(snapshot / name, name == "model.safetensors" ? weights_ + "!" : content);
    }
    fs::remove_all(repository_ / "blobs");
    fetch_model("acme/tiny@" + revision, ModelFiles::All);
    EXPECT_TRUE(read_text_file(snapshot / "model.safetensors") == weights_);
    EXPECT_EQ(blobs_of_size(weights_.size() + 1), 1);
    EXPECT_FALSE(fs::is_symlink(snapshot / "config.json"));
  }
  write(fetch() / "config.json", "damaged later");
  set("HF_HUB_OFFLINE", "1");
  expect_error(fetch, {"HF_HUB_OFFLINE"});
}

TEST_F(HubFault, WithoutTheApiAPlainNotFoundForAUsualFileGivesAWarning) {
  hub_.has_api = false;
  hub_.files["generation_config.json"] = "{}";
  hub_.fail("HEAD", "generation_config.json", 404, 2);
  testing::internal::CaptureStderr();
  fetch();
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::HasSubstr("without generation_config.json"));
}

TEST_F(HubFault, ProxysNotFoundIsNeitherBelievedNorRecorded) {
  hub_.fail("HEAD", "chat_template.jinja", 404, 3);
  expect_error(fetch, {"chat_template.jinja", "404"});
  EXPECT_FALSE(fs::exists(mark_of("chat_template.jinja")));
  EXPECT_TRUE(fs::exists(fetch() / "chat_template.jinja"));
}

TEST_F(HubFault, WithoutTheApiOnlyTheHubsOwnNotFoundIsRemembered) {
  hub_.has_api = false;
  hub_.fail("HEAD", "chat_template.jinja", 404, 2);
  EXPECT_FALSE(fs::exists(fetch() / "chat_template.jinja"));
  hub_.take_requests();
  EXPECT_TRUE(fs::exists(fetch() / "chat_template.jinja"));
  for (const auto& request : hub_.take_requests())
    EXPECT_FALSE(request.path.ends_with("generation_config.json"));
}

TEST_F(HubFault, WrongMarkOfAbsenceIsRemoved) {
  for (const bool has_api : {true, false}) {
    hub_.has_api = has_api;
    fs::remove(fetch() / "chat_template.jinja");
    const fs::path mark = write(mark_of("chat_template.jinja"), "");
    EXPECT_TRUE(fs::exists(fetch() / "chat_template.jinja"));
    EXPECT_FALSE(fs::exists(mark));
  }
}

TEST_F(HubFault, BusyOrFailingServerIsAskedAgain) {
  for (const int status : {429, 408, 500, 502, 503, 504, 404}) {
    fs::remove_all(repository_);
    hub_.fail("GET", "/revision/main", status);
    hub_.fail("HEAD", "/config.json", status);
    hub_.fail("HEAD", "/model.safetensors", status);
    hub_.fail("GET", "/model.safetensors", status);
    EXPECT_TRUE(fetch_weights() == weights_) << status;
  }
}

TEST_F(HubFault, RetryWaitsAsLongAsTheServerAsksAndThenGivesUp) {
  hub_.retry_after = "1";
  hub_.fail("HEAD", "/config.json", 429);
  const auto start = std::chrono::steady_clock::now();
  fetch_model("acme/tiny", ModelFiles::Config);
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::seconds(1));

  hub_.retry_after = "86400";
  hub_.fail("HEAD", "/model.safetensors", 429);
  expect_error(fetch, {"HTTP 429", "try again later"});
  hub_.retry_after = "0";
  hub_.fail("HEAD", "/model.safetensors", 503, 100);
  expect_error(fetch, {"HTTP 503", "try again later"});
}

TEST_F(HubFault, CachedModelDoesNotWaitForABusyServer) {
  const fs::path snapshot = fetch();
  hub_.take_requests();
  hub_.fail("GET", "", 429, 100);
  hub_.fail("HEAD", "", 429, 100);
  EXPECT_EQ(fetch(), snapshot);
  EXPECT_EQ(hub_.take_requests().size(), 2);
}

}  // namespace
}  // namespace snell
