#pragma once
// The server's routes, and the admission of requests.
#include <atomic>
#include <ctime>
#include <functional>
#include <memory>

#include "runtime/request/completion.h"
#include "runtime/serve/exchange.h"
#include "runtime/serve/fleet.h"
#include "runtime/serve/router.h"

namespace yoke {

// Its state belongs to the server's I/O thread. open() and drain() are safe from any thread.
class Api {
 public:
  // `defaults` fill in what a request leaves out.
  Api(const Job& job, ServerOptions options, SamplingOptions defaults, const EngineOptions& engine);

  // Until this call, requests get 503. The server must be stopped before `fleet` goes.
  void open(Fleet& fleet) { fleet_ = &fleet; }
  // From this call on, new requests get 503.
  void drain() { draining_ = true; }

  void handle(const HttpRequest& request, const std::shared_ptr<HttpResponder>& responder);

 private:
  // False unless `path` is one of those that need no key.
  bool answer_probe(const HttpRequest& request, std::string_view path, HttpResponder& responder) const;
  void answer_get(std::string_view path, const Exchange& exchange) const;
  void answer_post(std::shared_ptr<const std::string> body, const Exchange& exchange);

  // Once open.
  [[nodiscard]] const Engine& engine() const { return fleet_.load()->engine(); }
  void require_open() const;
  void require_room(int sequences) const;
  void require_memory(HttpResponder& responder, std::int64_t bytes) const;
  // For a worker.
  [[nodiscard]] Json parse_body(const std::string& text) const;

  // Runs `work` off the I/O thread, where it holds up no stream, and then `next` on it. A failure is the answer.
  void offload(const Exchange& exchange, Workers workers, std::function<void()> work, std::function<void()> next);
  void complete(std::shared_ptr<const std::string> body, const Exchange& exchange);

  const Job& job_;
  const ServerOptions options_;
  const SamplingOptions defaults_;
  const int capacity_;
  const Determinism mode_;
  const std::time_t created_ = std::time(nullptr);
  std::atomic<Fleet*> fleet_ = nullptr;
  std::atomic<bool> draining_ = false;
  int offloaded_ = 0;  // Requests that a worker has. Each takes the room of one sequence.
  Router router_;
  Metrics metrics_;
};

}  // namespace yoke
