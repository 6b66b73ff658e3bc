#include "mock_hub.hpp"

#include <httplib.h>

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

  void serve_hub(In request, Out response) {
    log(request, false);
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
    if (take("/small/")) return response.set_content(hub.files.at(std::string(path)), "text/plain");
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
    if (!hub.files.contains(file)) return refuse(response, 404, "EntryNotFound");
    const std::string& bytes = hub.files.at(file);
    response.set_header("X-Linked-ETag", '"' + etag(bytes) + '"');
    if (!file.ends_with(".safetensors") && !file.ends_with(".gguf")) {
      response.set_content("A length that is not the file's.", "text/plain");
      return response.set_redirect("/small/" + file, 307);
    }
    response.set_header("X-Linked-Size", std::to_string(bytes.size() + hub.size_error));
    response.set_redirect(content.url() + "/" + file);
  }

  void serve_content(In request, Out response) {
    log(request, true);
    if (hub.ignores_ranges) const_cast<httplib::Request&>(request).ranges.clear();
    const std::string& bytes = hub.files.at(request.path.substr(1));
    const auto provide = [&](size_t offset, size_t length, httplib::DataSink& sink) {
      const size_t count = std::min(length, hub.bytes_per_connection);
      return sink.write(bytes.data() + offset, count) && count == length;
    };
    response.set_content_provider(bytes.size(), "application/octet-stream", provide);
  }

  const MockHub& hub;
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

std::string MockHub::etag(const std::string& content) {
  return std::to_string(std::hash<std::string>()(content));
}

}  // namespace snell
