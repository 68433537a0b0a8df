#pragma once
// HTTP/1.1 transport. One I/O thread serves every connection, and a few workers take what is too slow for it.
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/serve/server_options.h"

namespace yoke {

struct HttpRequest {
  std::string method;
  std::string path;  // Without the query.
  std::string authorization;
  std::string body;
  // Set where the bytes were no acceptable request: the status that says so, and why.
  int fault_status = 0;
  std::string fault;
};

// The answer to one request: reply(), or start_stream(), send()... and end_stream(). Nothing here blocks, and once
// the client has gone it all does nothing. For the I/O thread only, but for post().
class HttpResponder {
 public:
  virtual ~HttpResponder() = default;
  virtual void reply(int status, std::string_view content_type, std::string_view body) = 0;
  virtual void start_stream(std::string_view content_type) = 0;
  virtual void send(std::string_view bytes) = 0;
  virtual void end_stream() = 0;

  [[nodiscard]] virtual bool client_gone() const = 0;
  // Runs if the client leaves, or is dropped for not reading, before the answer is complete.
  virtual void on_client_gone(std::function<void()> callback) = 0;

  // These run `task` later: on the I/O thread, in order, and on a worker.
  virtual void post(std::function<void()> task) = 0;
  virtual void offload(std::function<void()> task) = 0;
};

// Runs on the I/O thread.
using HttpHandler = std::function<void(HttpRequest, const std::shared_ptr<HttpResponder>&)>;

class HttpServer {
 public:
  // Listens and serves from now on. Throws InputError if the address cannot be had.
  HttpServer(const ServerOptions& options, HttpHandler handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  [[nodiscard]] std::string url() const;
  [[nodiscard]] bool on_loopback() const;
  // Whether every request that has reached the handler has had its whole answer written, or lost its client.
  [[nodiscard]] bool idle() const;
  // Rethrows what escaped from a handler or task.
  void throw_if_failed() const;
  // No handler or task runs after this. Posting stays harmless.
  void stop();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace yoke
