#include "runtime/serve/api.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/base/nearest_name.h"
#include "runtime/base/strings.h"
#include "runtime/base/version.h"
#include "runtime/serve/access.h"
#include "runtime/serve/generation.h"
#include "runtime/serve/reply_size.h"
#include "runtime/serve/tokenizer_routes.h"

namespace yoke {
namespace {

constexpr std::string_view kJson = "application/json";
constexpr std::int64_t kMaxRepliesBytes = 256 << 20;  // Beyond max_reply_bytes.

struct Route {
  std::string_view path;
  std::string_view method;
};

constexpr std::string_view kModelPath = "/v1/models/";
constexpr std::array kRoutes{
    Route{"/v1/chat/completions", "POST"},
    Route{"/v1/completions", "POST"},
    Route{"/v1/responses", "POST"},
    Route{"/v1/messages", "POST"},
    Route{"/v1/messages/count_tokens", "POST"},
    Route{"/v1/models", "GET"},
    Route{"/tokenize", "POST"},
    Route{"/detokenize", "POST"},
    Route{"/tokenizer_info", "GET"},
    Route{"/health", "GET"},
    Route{"/ping", "GET"},
    Route{"/version", "GET"},
    Route{"/metrics", "GET"},
};

[[noreturn]] void refuse_path(std::string_view path) {
  std::vector<std::string> paths;
  for (const Route& route : kRoutes) paths.emplace_back(route.path);
  throw ApiError(404, "unknown_url", "",
                 fmt::format("there is no {}; the routes are {}", excerpt(path), join(paths, ", ")));
}

std::string percent_decoded(std::string_view text) {
  int size = 0;
  const std::unique_ptr<char, decltype(&curl_free)> decoded(
      curl_easy_unescape(nullptr, std::string(text).c_str(), 0, &size), curl_free);
  return {decoded.get(), static_cast<std::size_t>(size)};
}

void require_method(const HttpRequest& request, std::string_view method) {
  if (request.method == method || (request.method == "HEAD" && method == "GET")) return;
  throw ApiError(405, "method_not_allowed", "", fmt::format("{} takes {}", excerpt(request.path), method));
}

// True if that answers the request, which was a browser's preflight.
bool allow_origin(const HttpRequest& request, HttpResponder& responder) {
  responder.set_header("Access-Control-Allow-Origin", request.header("origin"));
  responder.set_header("Vary", "Origin");
  if (request.method != "OPTIONS") return false;
  responder.set_header("Access-Control-Allow-Methods", "GET, POST");
  responder.set_header("Access-Control-Allow-Headers", request.header("access-control-request-headers"));
  responder.reply(200, "text/plain", "");
  return true;
}

}  // namespace

Api::Api(const Job& job, ServerOptions options, SamplingOptions defaults, const EngineOptions& engine)
    : job_(job),
      options_(std::move(options)),
      defaults_(std::move(defaults)),
      capacity_(job.replicas() * engine.max_num_seqs + options_.max_queued_requests),
      mode_(engine.deterministic),
      router_(job.replicas(), engine.max_num_seqs, engine.enable_prefix_caching),
      metrics_(job.replicas()) {}

void Api::handle(const HttpRequest& request, const std::shared_ptr<HttpResponder>& responder) {
  std::string_view path = request.path;
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  const auto* route = std::ranges::find(kRoutes, path.starts_with(kModelPath) ? "/v1/models" : path, &Route::path);
  Exchange exchange{responder, &metrics_, options_.log_requests};
  if (route != kRoutes.end()) exchange.route = route->path;
  exchange.endpoint =
      find_endpoint(path).value_or(path.starts_with("/v1/messages") ? Endpoint::messages : Endpoint::chat);
  try {
    if (has_allowed_origin(request, options_) && allow_origin(request, *responder)) return;
    if (request.fault_status != 0) throw ApiError(request.fault_status, "", "", request.fault);
    refuse_web_pages(request, options_);
    if (answer_probe(request, path, *responder)) return;
    require_key(request, options_);
    if (route == kRoutes.end()) refuse_path(path);
    require_method(request, route->method);
    if (route->method == "GET") return answer_get(path, exchange);
    if (!request.body) return responder->read_body();
    answer_post(request.body, exchange);
  } catch (const std::exception&) {
    exchange.fail(failure_of(std::current_exception()));
  }
}

bool Api::answer_probe(const HttpRequest& request, std::string_view path, HttpResponder& responder) const {
  if (path != "/health" && path != "/ping" && path != "/version" && path != "/metrics") return false;
  if (path != "/ping" || request.method != "POST") require_method(request, "GET");
  const Fleet* fleet = fleet_;
  if (path == "/version") {
    responder.reply(200, kJson, dump_json({{"version", kVersion}}));
  } else if (path == "/metrics") {
    responder.reply(
        200, "text/plain; version=0.0.4; charset=utf-8",
        metrics_.text(fleet != nullptr ? fleet->stats() : std::vector<EngineStats>(job_.replicas()),
                      fleet != nullptr ? engine().info().kv_pages : 0, options_.served_model_names.front()));
  } else {
    const std::string_view state = fleet == nullptr ? "loading"
                                   : draining_      ? "draining"
                                   : job_.healthy() ? "ok"
                                                    : "stalled";
    responder.reply(state == "ok" ? 200 : 503, kJson, dump_json({{"status", state}}));
  }
  return true;
}

void Api::answer_get(std::string_view path, const Exchange& exchange) const {
  require_open();
  if (path == "/tokenizer_info") return exchange.reply(200, answer_tokenizer_info(engine()));
  const auto describe = [&](const std::string& name) {
    return Json{{"id", name},
                {"object", "model"},
                {"created", created_},
                {"owned_by", "yoke"},
                {"max_model_len", engine().info().max_model_len},
                {"deterministic", name_of(mode_)}};
  };
  if (path.starts_with(kModelPath)) {
    const std::string name = percent_decoded(path.substr(kModelPath.size()));
    require_model(name, options_.served_model_names);
    return exchange.reply(200, dump_json(describe(name)));
  }
  Json list{{"object", "list"}};
  for (const std::string& name : options_.served_model_names) list["data"].push_back(describe(name));
  exchange.reply(200, dump_json(list));
}

void Api::answer_post(std::shared_ptr<const std::string> body, const Exchange& exchange) {
  require_open();
  require_room(1);
  if (find_endpoint(exchange.route)) return complete(std::move(body), exchange);
  require_memory(*exchange.responder, 0);
  const auto answer = std::make_shared<std::string>();
  const auto work = [this, answer, text = std::move(body), route = exchange.route] {
    const Json json = parse_body(*text);
    *answer = route == "/tokenize"     ? answer_tokenize(json, engine())
              : route == "/detokenize" ? answer_detokenize(json, engine(), options_.max_reply_bytes)
                                       : answer_count_tokens(json, engine());
  };
  offload(exchange, Workers::quick, work, [this, answer, exchange] {
    require_memory(*exchange.responder, 0);
    exchange.reply(200, *answer);
  });
}

void Api::require_open() const {
  if (fleet_ == nullptr) throw ApiError(503, "", "", "the model is still loading");
  if (draining_) throw ApiError(503, "", "", "the server is shutting down");
}

void Api::require_room(int sequences) const {
  if (sequences > capacity_) {
    throw FieldError("n", fmt::format("'n' times the number of prompts must be at most {} on this server", capacity_));
  }
  if (router_.sequences() + offloaded_ + sequences > capacity_)
    throw ApiError(429, "queue_full", "", "the queue is full; try again later");
}

// Each reply is bounded, and this bounds how many large ones are under way.
void Api::require_memory(HttpResponder& responder, std::int64_t bytes) const {
  if (responder.hold(bytes) <= kMaxRepliesBytes + options_.max_reply_bytes) return;
  throw ApiError(429, "queue_full", "", "the server holds too many large replies; try again later");
}

Json Api::parse_body(const std::string& text) const {
  Json body = parse_json(text, "the request body");
  if (!body.is_object()) throw InputError("the request body must be a JSON object");
  if (const Json* model = find_member(body, "model"))
    require_model(Field{"model", *model}.text(), options_.served_model_names);
  return body;
}

void Api::offload(const Exchange& exchange, Workers workers, std::function<void()> work, std::function<void()> next) {
  ++offloaded_;
  exchange.responder->offload(workers, [this, exchange, work = std::move(work), next = std::move(next)] {
    std::optional<Failure> failure;
    try {
      work();
    } catch (const std::exception&) {
      failure = failure_of(std::current_exception());
    }
    exchange.responder->post([this, exchange, next, failure] {
      --offloaded_;
      if (exchange.responder->client_gone()) return exchange.abandon();
      if (failure) return exchange.fail(*failure);
      try {
        next();
      } catch (const std::exception&) {
        exchange.fail(failure_of(std::current_exception()));
      }
    });
  });
}

void Api::complete(std::shared_ptr<const std::string> body, const Exchange& exchange) {
  const auto request = std::make_shared<CompletionRequest>();
  const auto format = std::make_shared<std::string>();
  const std::int64_t body_bytes = std::ssize(*body);
  const auto read = [this, request, format, text = std::move(body), endpoint = exchange.endpoint] {
    *request = read_fields(parse_body(*text), endpoint, defaults_);
    tokenize(*request, engine());
    check_reply_size(*request, options_.max_reply_bytes);
    if (request->format) *format = dump_json(*request->format);
  };
  const auto start = [this, request, format, exchange] {
    require_room(request->choices());
    require_memory(*exchange.responder, bytes_before_generating(*request));
    auto reply = CompletionReply::make(std::move(*request), options_.served_model_names.front(), engine().tokenizer());
    std::make_shared<Generation>(exchange, std::move(reply), *fleet_, router_, options_.max_reply_bytes)
        ->start(*format);
  };
  // A format can take seconds to compile, and requests that have none must not wait behind it. It is compiled here
  // whichever replica gets it, so that a refusal comes before a stream has begun.
  offload(exchange, Workers::quick, read, [this, request, exchange, start, body_bytes] {
    if (!request->format) return start();
    require_memory(*exchange.responder, body_bytes);
    offload(
        exchange, Workers::slow, [this, request] { compile_format(*request, engine()); }, start);
  });
}

}  // namespace yoke
