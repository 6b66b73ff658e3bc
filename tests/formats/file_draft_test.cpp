// A file is replaced all at once, and a writer that is killed leaves nothing behind.
#include "snell/file_draft.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <csignal>

#include "support.hpp"

namespace snell {
namespace {

/// From now on, this process sees file systems as NFS is: a file cannot be opened with no name.
void forbid_unnamed_files() {
  sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
                         BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
                         BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_TMPFILE & ~O_DIRECTORY, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog filter{std::size(steps), steps};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0)
    std::_Exit(1);
}

class Saving : public FolderTest {
 protected:
  void save(size_t bytes) const {
    const std::vector<std::byte> zeros(bytes);
    write_safetensors(file_, {{"w", {DType::U8, {std::ssize(zeros)}, zeros}}});
  }
  void die_while_saving() const {
    const rlimit few_bytes{4096, 4096};
    setrlimit(RLIMIT_FSIZE, &few_bytes);
    std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
    save(100'000);
  }
  size_t saved_bytes() const { return Checkpoint(file_).get("w").bytes.size(); }

  const fs::path file_ = folder_ / "state.safetensors";
};

TEST_F(Saving, KilledWriterLeavesTheOldFileAndNothingElse) {
  const int unnamed = open(folder_.c_str(), O_TMPFILE | O_WRONLY, 0600);
  if (unnamed < 0) GTEST_SKIP() << "this file system has no O_TMPFILE";
  close(unnamed);
  save(1);
  EXPECT_EXIT(die_while_saving(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_THAT(files_in(folder_), testing::ElementsAre("state.safetensors"));
  EXPECT_EQ(saved_bytes(), 1);
}

TEST_F(Saving, WhereDraftsNeedNamesTheNextSaveRemovesAnAbandonedOne) {
  write("state.safetensors.20240101.tmp", "the user's");
  EXPECT_EXIT((forbid_unnamed_files(), die_while_saving()), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(files_in(folder_).size(), 2);
  save(2);
  EXPECT_THAT(files_in(folder_),
              testing::UnorderedElementsAre("state.safetensors", "state.safetensors.20240101.tmp"));
}

TEST_F(Saving, NamedDraftThatIsStillBeingWrittenIsLeftAlone) {
  const auto overlap = [&] {
    forbid_unnamed_files();
    FileDraft slow(file_);
    slow.write("the later one");
    save(3);
    slow.publish_durably();
    std::_Exit(0);
  };
  EXPECT_EXIT(overlap(), testing::ExitedWithCode(0), "");
  EXPECT_EQ(read_text_file(file_), "the later one");
}

TEST_F(Saving, PrivateFileStaysPrivate) {
  save(1);
  fs::permissions(file_, fs::perms::owner_read | fs::perms::owner_write);
  save(2);
  EXPECT_EQ(fs::status(file_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(saved_bytes(), 2);
}

}  // namespace
}  // namespace snell
