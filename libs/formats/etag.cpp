#include "etag.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "file.hpp"

namespace snell {
namespace {

std::string hex_digest(const EVP_MD* kind, std::string_view prefix, std::string_view content) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (!state || !EVP_DigestInit_ex(state.get(), kind, nullptr) ||
      !EVP_DigestUpdate(state.get(), prefix.data(), prefix.size()) ||
      !EVP_DigestUpdate(state.get(), content.data(), content.size()) ||
      !EVP_DigestFinal_ex(state.get(), digest.data(), &size)) {
    throw Error("OpenSSL cannot compute the checksum of a download");
  }
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + size, ""));
}

}  // namespace

bool matches_etag(const std::filesystem::path& file, std::string_view etag) {
  constexpr size_t sha1_digits = 40, sha256_digits = 64;
  if (etag.find_first_not_of("0123456789abcdef") != std::string_view::npos ||
      (etag.size() != sha1_digits && etag.size() != sha256_digits)) {
    return true;
  }
  const MappedFile mapped(file);
  const std::string_view content = mapped.text();
  if (etag.size() == sha256_digits) return hex_digest(EVP_sha256(), "", content) == etag;
  // Git hashes a header and then the content. A mirror may hash the content alone.
  const std::string git_header = fmt::format("blob {}{}", content.size(), '\0');
  return hex_digest(EVP_sha1(), git_header, content) == etag ||
         hex_digest(EVP_sha1(), "", content) == etag;
}

}  // namespace snell
