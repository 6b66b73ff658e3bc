#include "mock_hub.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <httplib.h>
#include <openssl/evp.h>

#include <mutex>
#include <thread>
#include <utility>

namespace snell {
namespace {

class Server {
 public:
  explicit Server(const httplib::Server::Handler& handler) {
    server_.Get(".*", handler);
    server_.set_tcp_nodelay(true);
    url_ = "http://127.0.0.1:" + std::to_string(server_.bind_to_any_port("127.0.0.1"));
    thread_ = std::thread([this] { server_.listen_after_bind(); });
    while (!server_.is_running()) std::this_thread::yield();
  }
  ~Server() { stop(); }

  const std::string& url() const { return url_; }

  void stop() {
    server_.stop();
    if (thread_.joinable()) thread_.join();
  }

 private:
  httplib::Server server_;
  std::string url_;
  std::thread thread_;
};

void refuse(httplib::Response& response, int status, const char* code) {
  response.status = status;
  response.set_header("X-Error-Code", code);
}

std::string digest_of(const EVP_MD* kind, const std::string& bytes) {
  std::vector<unsigned char> digest(EVP_MD_size(kind));
  EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, kind, nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

struct MockHub::Servers {
  using In = const httplib::Request&;
  using Out = httplib::Response&;

  explicit Servers(const MockHub& hub) : hub(hub) {}

  void log(In request, bool to_content_server) {
    const std::lock_guard lock(mutex);
    requests.push_back({to_content_server, request.method, request.path,
                        request.get_header_value("Authorization"),
                        request.get_header_value("Range")});
  }

  bool fails(In request, Out response) {
    const std::lock_guard lock(mutex);
    for (Fault& fault : faults) {
      if (fault.times == 0 || fault.method != request.method || !request.path.ends_with(fault.path))
        continue;
      fault.times--;
      response.status = fault.status;
      if (!hub.retry_after.empty()) response.set_header("Retry-After", hub.retry_after);
      return true;
    }
    return false;
  }

  std::string served(const std::string& file) const {
    std::string bytes = hub.files.at(file);
    if (file == hub.damaged_file) bytes[0] ^= 1;
    return bytes;
  }

  void serve_hub(In request, Out response) {
    log(request, false);
    if (fails(request, response)) return;
    std::string_view path = request.path;
    const auto take = [&](const std::string& prefix) {
      if (!path.starts_with(prefix)) return false;
      path.remove_prefix(prefix.size());
      return true;
    };
    const std::string authorization = request.get_header_value("Authorization");
    if (!hub.gate_token.empty() && authorization != "Bearer " + hub.gate_token) {
      return refuse(response, authorization.empty() ? 401 : 403, "GatedRepo");
    }
    if (take("/small/")) return response.set_content(served(std::string(path)), "text/plain");
    if (!hub.has_api && take("/api/")) return refuse(response, 404, "");
    if (take("/api/models/acme/tiny/revision/")) {
      if (path == hub.branch || path == hub.commit) return list(response);
      return refuse(response, 404, "RevisionNotFound");
    }
    if (!take("/acme/tiny/resolve/")) return refuse(response, 401, "RepoNotFound");
    if (!take(hub.branch + "/") && !take(hub.commit + "/")) {
      return refuse(response, 404, "RevisionNotFound");
    }
    describe(std::string(path), response);
  }

  void list(Out response) const {
    std::string files;
    for (const auto& [file, bytes] : hub.files) {
      files += std::string(files.empty() ? "" : ",") + R"({"rfilename":")" + file + R"("})";
    }
    response.set_content(R"({"sha":")" + hub.commit + R"(","siblings":[)" + files + "]}",
                         "application/json");
  }

  void describe(const std::string& file, Out response) {
    response.set_header("X-Repo-Commit", hub.commit);
    if (!hub.files.contains(file))
      return refuse(response, 404, hub.has_error_codes ? "EntryNotFound" : "");
    const std::string& bytes = hub.files.at(file);
    const bool is_large = file.ends_with(".safetensors") || file.ends_with(".gguf");
    response.set_header("X-Linked-ETag", '"' + (is_large ? etag(bytes) : git_etag(bytes)) + '"');
    if (!is_large) {
      response.set_content("A length that is not the file's.", "text/plain");
      return response.set_redirect("/small/" + file, 307);
    }
    response.set_header("X-Linked-Size", std::to_string(bytes.size() + hub.size_error));
    response.set_redirect(content.url() + "/" + file);
  }

  void serve_content(In request, Out response) {
    log(request, true);
    if (hub.ignores_ranges) const_cast<httplib::Request&>(request).ranges.clear();
    const std::string bytes = served(request.path.substr(1));
    const auto provide = [this, bytes](size_t offset, size_t length, httplib::DataSink& sink) {
      const size_t count = std::min(length, hub.bytes_per_connection);
      return sink.write(bytes.data() + offset, count) && count == length;
    };
    response.set_content_provider(bytes.size(), "application/octet-stream", provide);
  }

  struct Fault {
    std::string method, path;
    int status, times;
  };

  const MockHub& hub;
  std::vector<Fault> faults;
  std::mutex mutex;
  std::vector<Request> requests;
  Server content{[this](In request, Out response) { serve_content(request, response); }};
  Server front{[this](In request, Out response) { serve_hub(request, response); }};
};

MockHub::MockHub() : servers_(std::make_unique<Servers>(*this)) {}
MockHub::~MockHub() = default;

std::string MockHub::endpoint() const { return servers_->front.url(); }

std::vector<MockHub::Request> MockHub::take_requests() {
  const std::lock_guard lock(servers_->mutex);
  return std::exchange(servers_->requests, {});
}

void MockHub::stop() { servers_->front.stop(); }

void MockHub::fail(const std::string& method, const std::string& path, int status, int times) {
  const std::lock_guard lock(servers_->mutex);
  servers_->faults.push_back({method, path, status, times});
}

std::string MockHub::etag(const std::string& content) { return digest_of(EVP_sha256(), content); }

std::string MockHub::git_etag(const std::string& content) {
  return digest_of(EVP_sha1(), "blob " + std::to_string(content.size()) + '\0' + content);
}

}  // namespace snell
