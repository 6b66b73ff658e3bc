#include "serve/http/body.hpp"

#include <fmt/core.h>
#define ZLIB_CONST
#include <zlib.h>

#include "serve/http/http.hpp"

namespace snell::serve {
namespace {

using Take = std::function<void(std::string_view)>;

void require_sound(bool holds) {
  if (!holds) throw HttpError(400, "the body is cut off or damaged");
}

/// Decompresses gzip or deflate, which zlib tells apart by their first bytes.
class Inflater {
 public:
  Inflater() {
    constexpr int detect_format = 32;
    if (inflateInit2(&stream_, MAX_WBITS + detect_format) != Z_OK)
      throw OutOfMemory("out of memory: there is none to decompress the body");
  }
  Inflater(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  void add(std::string_view piece, const Take& take) {
    stream_.next_in = reinterpret_cast<const Bytef*>(piece.data());
    stream_.avail_in = static_cast<uInt>(piece.size());
    char block[16 << 10];
    do {
      stream_.next_out = reinterpret_cast<Bytef*>(block);
      stream_.avail_out = sizeof block;
      const int status = inflate(&stream_, Z_NO_FLUSH);
      require_sound(status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR);
      has_ended_ = status == Z_STREAM_END;
      take({block, sizeof block - stream_.avail_out});
    } while (stream_.avail_out == 0 && !has_ended_);
    require_sound(stream_.avail_in == 0);
  }
  bool has_ended() const { return has_ended_; }

 private:
  z_stream stream_{};
  bool has_ended_ = false;
};

}  // namespace

void receive_body(Socket& socket, RequestParser& parser, size_t limit, const Take& take) {
  const std::string encoding = parser.header("Content-Encoding");
  const bool is_compressed = encoding == "gzip" || encoding == "deflate";
  if (!is_compressed && !encoding.empty() && encoding != "identity")
    throw HttpError(415, fmt::format("a body may be gzip or deflate, but not {}", encoding));
  const auto require_within_limit = [&](size_t bytes) {
    if (bytes > limit)
      throw HttpError(413, fmt::format("the body is over the limit of {} bytes", limit));
  };
  const Head& head = parser.head();
  require_within_limit(head.length);
  if (head.expects_continue && !head.is_http_1_0) socket.write("HTTP/1.1 100 Continue\r\n\r\n");
  socket.allow(2 * limit + max_head_bytes);  // Room for the chunks' own headers.
  size_t total = 0;
  const Take counted = [&](std::string_view piece) {
    require_within_limit(total += piece.size());
    take(piece);
  };
  if (!is_compressed) return parser.read_body(counted);
  Inflater inflater;
  parser.read_body([&](std::string_view piece) { inflater.add(piece, counted); });
  require_sound(inflater.has_ended());
}

}  // namespace snell::serve
