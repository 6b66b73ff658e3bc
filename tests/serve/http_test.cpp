// The HTTP layer, spoken to over a bare socket on loopback.
#include "serve/http/http.hpp"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <netinet/tcp.h>
#include <zlib.h>

#include <latch>
#include <semaphore>
#include <thread>

#include "../core/expect_error.hpp"

namespace snell::serve {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

class Client {
 public:
  Client(const HttpServer& server, const std::string& bytes) {
    const int port = std::stoi(server.url().substr(server.url().rfind(':') + 1));
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  ~Client() { close(socket_); }

  void send_byte_by_byte(const std::string& bytes) const {
    const int on = 1;
    setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    for (const char byte : bytes) {
      send(socket_, &byte, 1, MSG_NOSIGNAL);
      std::this_thread::sleep_for(1ms);
    }
  }

  /// Until the server closes the connection.
  std::string rest() const {
    std::string all;
    char block[4096];
    for (ssize_t count; (count = recv(socket_, block, sizeof block, 0)) > 0;) {
      all.append(block, count);
    }
    return all;
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

std::string get(const std::string& path, const std::string& headers = "") {
  return "GET " + path + " HTTP/1.1\r\nConnection: close\r\n" + headers + "\r\n";
}

std::string post(const std::string& path, const std::string& body) {
  return "POST " + path + " HTTP/1.1\r\nContent-Length: " + std::to_string(body.size()) +
         "\r\n\r\n" + body;
}

class Http : public testing::Test {
 protected:
  void start(HttpOptions options = {}) {
    options.port = 0;
    server_.emplace(options);
    server_->add(
        {"POST", "/echo/*", [](Request& in) { return text(in.captures[0] + in.body()); }, 8});
    server_->add({"GET", "/key/**", [](Request& in) { return text(in.captures[0] + in.key); }});
    server_->add({"GET", "/query", [](Request& in) { return text(in.query("b")); }});
    server_->add({"POST", "/header",
                  [](Request& in) {
                    const std::string body = in.body();
                    return text(body + in.header("a") + in.header("b"));
                  },
                  8});
    server_->add({"POST", "/size",
                  [](Request& in) { return text(std::to_string(in.body().size())); }, 1 << 16});
    server_->add({"GET", "/wait", [this](Request& in) {
                    return Response{.stream = [this, &in](const Response::Write& write) {
                      entered_.release();
                      while (!in.is_abandoned() && !proceed_.try_acquire_for(1ms)) continue;
                      write("finished");
                      left_.release();
                    }};
                  }});
    server_->add_health_check([this] { return is_healthy_.load(); });
    std::latch ready(1);
    thread_ = std::thread([&] { server_->run([&] { ready.count_down(); }); });
    ready.wait();
  }
  ~Http() override {
    if (!server_) return;
    server_->stop();
    thread_.join();
  }

  static Response text(const std::string& body) { return {.body = "<" + body + ">"}; }
  std::string ask(const std::string& bytes) { return Client(*server_, bytes).rest(); }

  std::optional<HttpServer> server_;
  std::thread thread_;
  std::atomic<bool> is_healthy_ = true;
  std::counting_semaphore<> entered_{0}, proceed_{0}, left_{0};
};

TEST_F(Http, RequestsShareAConnectionAndAreCounted) {
  start();
  EXPECT_THAT(ask(post("/echo/a%20", "b") + post("/echo/c", "") + post("/health", "") + get("/no")),
              AllOf(HasSubstr("<a b>"), HasSubstr("<c>"), HasSubstr(" 405 "), HasSubstr(" 404 ")));
  EXPECT_THAT(ask(get("/metrics")),
              HasSubstr("snell_http_responses_total{route=\"/echo/*\",status=\"200\"} 2\n"));
  EXPECT_THAT(ask(get("/%ff%22")), HasSubstr("nothing at /\uFFFD\\\"\""));
}

TEST_F(Http, AKeyIsNeededForAllButHealth) {
  start({.api_keys = {"one", "two"}});
  EXPECT_THAT(ask(get("/key/a/", "Authorization: bearer two\r\n")), HasSubstr("<a/two>"));
  for (const std::string wrong : {"Bearer on", "Bearer oneone", "Bearer ", "one"}) {
    EXPECT_THAT(ask(get("/metrics", "Authorization: " + wrong + "\r\n")), HasSubstr(" 401 "));
  }
  EXPECT_THAT(ask(get("/health")), HasSubstr(" 200 "));
  EXPECT_THAT(ask(get("/key/a/", "X-Api-Key: one\r\n")), HasSubstr("<a/one>"));
  EXPECT_THAT(ask(get("/key/a/", "X-Api-Key: on\r\n")), HasSubstr(" 401 "));
  is_healthy_ = false;
  EXPECT_THAT(ask(get("/health")), HasSubstr(" 503 "));
}

TEST_F(Http, AStreamInHttp10HasNoChunksAndEndsWithItsConnection) {
  start();
  proceed_.release();
  EXPECT_THAT(ask("GET /wait HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"),
              AllOf(HasSubstr("Connection: close"), testing::EndsWith("\r\n\r\nfinished")));
}

TEST_F(Http, WithoutAKeyOnlyThisMachinesProgramsAreServed) {
  expect_error([] { HttpServer({.host = "0.0.0.0", .port = 0}); }, {"0.0.0.0", "API key"});
  start();
  EXPECT_THAT(ask(get("/key/a", "Origin: http://localhost\r\n")), HasSubstr(" 403 "));
  const auto from_page_of = [&](const std::string& host) {
    return ask(get("/key/a", "Host: " + host + "\r\nOrigin: http://" + host + "\r\n"));
  };
  for (const char* host : {"localhost:80", "127.0.0.1", "[::1]:80"})
    EXPECT_THAT(from_page_of(host), HasSubstr(" 200 "));
  for (const char* host : {"example.com", "127.0.0.1.example.com", "localhost.example.com:80"})
    EXPECT_THAT(from_page_of(host), HasSubstr(" 403 "));
}

TEST_F(Http, OnlyAnAllowedOriginMayCallAndRead) {
  start({.allowed_origins = {"https://a.example"}});
  const std::string allowed = "Origin: https://a.example\r\n",
                    other = "Origin: https://b.example\r\n";
  const auto permits = HasSubstr("Access-Control-Allow-Origin: https://a.example\r\n");
  const auto refuses = AllOf(HasSubstr(" 403 "), Not(HasSubstr("Access-Control")));
  const std::string preflight =
      "OPTIONS /echo/a HTTP/1.1\r\nConnection: close\r\nAccess-Control-Request-Headers: x-b\r\n";
  EXPECT_THAT(ask(preflight + allowed + "\r\n"), AllOf(permits, HasSubstr("Allow-Headers: x-b")));
  EXPECT_THAT(ask(get("/key/a", allowed)), AllOf(permits, HasSubstr(" 200 ")));
  EXPECT_THAT(ask(preflight + other + "\r\n"), refuses);
  EXPECT_THAT(ask(get("/key/a", other)), refuses);
}

TEST_F(Http, WhatIsTooLargeOrTooSlowIsRefusedAndNothingInItRuns) {
  start({.timeout = 200ms});
  EXPECT_THAT(ask(post("/echo/a", get("/key/inner"))),
              AllOf(StartsWith("HTTP/1.1 413 "), HasSubstr("8 bytes"), Not(HasSubstr("inner"))));
  const std::string chunked = "POST /echo/a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  EXPECT_THAT(ask(chunked + "4\r\n1234\r\n4\r\n5678\r\n0\r\n\r\n"), HasSubstr("<a12345678>"));
  EXPECT_THAT(ask(chunked + "4\r\n1234\r\n5\r\n56789\r\n0\r\n\r\n"), HasSubstr(" 413 "));
  EXPECT_THAT(ask("POST /echo/a HTTP/1.1\r\nContent-Length: 5\r\n\r\n12"), HasSubstr(" 400 "));
  EXPECT_THAT(ask("POST /echo/a HTTP/1.1\r\nContent-Length: 2x\r\n\r\n12"),
              StartsWith("HTTP/1.1 4"));
  std::string many;
  while (many.size() < 70000) many += "A: " + std::string(4000, 'a') + "\r\n";
  EXPECT_THAT(ask(get("/health", many)), StartsWith("HTTP/1.1 4"));
  EXPECT_THAT(ask("nonsense\r\n\r\n"), StartsWith("HTTP/1.1 400 "));
}

TEST_F(Http, ARequestThatCouldBeReadInTwoWaysIsRefusedAndEndsItsConnection) {
  start();
  const std::string chunks = "\r\n\r\n1\r\nb\r\n0\r\n\r\n";
  const std::string chunked = "Transfer-Encoding: chunked";
  for (const std::string& rest : std::vector<std::string>{
           "Content-Length: 1\r\nContent-Length: 0\r\n\r\nb", "Content-Length: +1\r\n\r\nb",
           "Content-Length : 1\r\n\r\nb", "A: a\nContent-Length: 1\r\n\r\nb",
           "A: a\rContent-Length: 1\r\n\r\nb", "A: a\r\n Content-Length: 1\r\n\r\nb",
           "Content-Length: 18446744073709551617\r\n\r\nb",
           "Content-Length: 1\r\n" + chunked + chunks, chunked + ", gzip" + chunks,
           chunked + "\r\n\r\n0x1\r\nb\r\n0\r\n\r\n", chunked + "\r\n\r\n1\r\nbb\r\n0\r\n\r\n",
           chunked + "\r\n\r\n1;\nb\r\n0\r\n\r\n", chunked + "\r\n\r\n1;a=\"\n\"\r\nb\r\n0\r\n\r\n",
           chunked + "\r\nContent-Length: 1" + chunks, "Transfer-Encoding: gzip, chunked" + chunks,
           "Transfer-Encoding: gzip\r\n" + chunked + chunks,
           "Transfer-Encoding:\r\n\tchunked" + chunks}) {
    EXPECT_THAT(ask("POST /echo/a HTTP/1.1\r\n" + rest + get("/key/inner")),
                AllOf(StartsWith("HTTP/1.1 400 "), Not(HasSubstr("inner"))))
        << rest;
  }
}

TEST_F(Http, WhatClientsMayLegallySendIsUnderstood) {
  start();
  const std::string next = get("/query?a=1&b=x+y%26%&b=2");
  EXPECT_THAT(ask("POST /echo/a+ HTTP/1.1\r\ntransfer-encoding:Chunked \r\nExpect: 100-continue\r\n"
                  "\r\n2;note\r\nbc\r\n0\r\nTrailer: d\r\n\r\n\r\n" +
                  next),
              AllOf(StartsWith("HTTP/1.1 100 "), HasSubstr("<a+bc>"), HasSubstr("<x y&%>")));
  EXPECT_THAT(ask("HEAD /key/a HTTP/1.1\r\n\r\n" + next),
              HasSubstr("Content-Length: 3\r\n\r\nHTTP/1.1 200 "));
}

TEST_F(Http, ARequestMayArriveOneByteAtATime) {
  start();
  const std::string chunked = "POST /echo/a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  const Client client(*server_, "");
  client.send_byte_by_byte(chunked + "0\r\n\r\n" + chunked + "1;x\r\nb\r\n0\r\nT: t\r\n\r\n\r\n" +
                           post("/echo/c", "d") + get("/key/e", "A: a\r\n b\r\n"));
  EXPECT_THAT(client.rest(),
              AllOf(HasSubstr("<a>"), HasSubstr("<ab>"), HasSubstr("<cd>"), HasSubstr("folded")));
}

TEST_F(Http, TheFirstOfTwoHeadersCountsAndATrailerIsNoHeader) {
  start();
  EXPECT_THAT(ask("POST /header#x HTTP/1.1\r\nConnection: close\r\nA: 1\r\nA: 2\r\n"
                  "Transfer-Encoding: chunked\r\n\r\n1\r\n0\r\n0\r\nB: 3\r\n\r\n"),
              HasSubstr("<01>"));
}

TEST_F(Http, AHeadMayFillItsLimitAndABodyMayOutgrowTheSocketsBuffer) {
  start();
  const auto head_of = [](size_t size) {
    return get("/key/a", "A: " + std::string(size - get("/key/a", "A: \r\n").size(), 'a') + "\r\n");
  };
  EXPECT_THAT(ask(post("/size", std::string(1 << 16, 'a')) + head_of(64 << 10)),
              AllOf(HasSubstr("<65536>"), HasSubstr("<a>")));
  EXPECT_THAT(ask(head_of((64 << 10) + 1)), StartsWith("HTTP/1.1 400 "));
}

TEST_F(Http, ACompressedBodyIsLimitedByItsSizeAfterDecompression) {
  start();
  const auto send = [&](const std::string& encoding, const std::string& body) {
    return ask("POST /size HTTP/1.1\r\nConnection: close\r\nContent-Encoding: " + encoding +
               "\r\nContent-Length: " + std::to_string(body.size()) + "\r\n\r\n" + body);
  };
  const auto deflated = [](size_t count) {
    const std::vector<Bytef> plain(count, 'a');
    std::vector<Bytef> packed(compressBound(count));
    uLongf size = packed.size();
    compress(packed.data(), &size, plain.data(), count);
    return std::string(reinterpret_cast<const char*>(packed.data()), size);
  };
  const std::string most = deflated(1 << 16);
  EXPECT_THAT(send("deflate", most), HasSubstr("<65536>"));
  EXPECT_THAT(send("deflate", deflated((1 << 16) + 1)), HasSubstr(" 413 "));
  for (const std::string& damaged : {most.substr(0, most.size() - 1), most + "a", "a" + most})
    EXPECT_THAT(send("deflate", damaged), HasSubstr(" 400 "));
  EXPECT_THAT(send("br", most), HasSubstr(" 415 "));
}

TEST_F(Http, AFullQueueAnswers429UntilAClientLeaves) {
  start({.max_requests = 1});
  std::optional<Client> first(std::in_place, *server_, get("/wait"));
  entered_.acquire();
  EXPECT_THAT(ask(get("/key/a")), AllOf(HasSubstr(" 429 "), HasSubstr("Retry-After")));
  EXPECT_THAT(ask(get("/metrics")), HasSubstr("snell_http_requests 1\n"));
  first.reset();
  ASSERT_TRUE(left_.try_acquire_for(5s));
  for (int i = 0; i < 1000 && ask(get("/key/a")).find("<a>") == std::string::npos; i++) continue;
  EXPECT_THAT(ask(get("/key/a")), HasSubstr("<a>"));
}

TEST_F(Http, StoppingLetsARequestFinishAndStoppingAgainDoesNot) {
  start();
  const Client idle(*server_, "");
  const Client first(*server_, get("/wait"));
  const Client second(*server_, get("/wait"));
  entered_.acquire();
  entered_.acquire();
  server_->stop();
  EXPECT_EQ(idle.rest(), "");
  proceed_.release();
  left_.acquire();
  server_->stop();
  const auto has_finished = [](const Client& client) {
    return client.rest().find("finished") != std::string::npos;
  };
  EXPECT_NE(has_finished(first), has_finished(second));
}

}  // namespace
}  // namespace snell::serve
