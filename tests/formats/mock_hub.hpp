// A stand-in for the Hugging Face Hub on loopback. As on the real one, a small file is reached
// through a redirect on the same server, and weights through a redirect to a second server.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace snell {

class MockHub {
 public:
  struct Request {
    bool to_content_server = false;
    std::string method;
    std::string path;
    std::string authorization;
    std::string range;
  };

  MockHub();
  ~MockHub();

  std::string endpoint() const;
  /// The requests since the last call.
  std::vector<Request> take_requests();
  /// From now on, connections are refused.
  void stop();

  /// The next `times` requests whose path ends in `path`, with this method, get this status and no
  /// error code, as from a proxy.
  void fail(const std::string& method, const std::string& path, int status, int times = 1);

  /// Of weights, and of any other file.
  static std::string etag(const std::string& content);
  static std::string git_etag(const std::string& content);

  // The one model, acme/tiny. Change these only between requests.
  std::map<std::string, std::string> files;
  std::string branch = "main";
  std::string commit = std::string(40, 'c');
  std::string gate_token;
  bool has_api = true;
  bool has_error_codes = true;
  std::string retry_after = "0";  ///< For the answers of `fail`; none if it is empty.
  std::string damaged_file;       ///< It is served with its first byte changed.

  // Faults of the content server.
  size_t bytes_per_connection = std::string::npos;
  bool ignores_ranges = false;
  int size_error = 0;

 private:
  struct Servers;
  std::unique_ptr<Servers> servers_;
};

}  // namespace snell
