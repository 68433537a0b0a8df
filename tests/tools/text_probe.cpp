// Lets the Python tests reach the tokenizer, chat templates and downloads without running a model.
// Usage: text_probe FOLDER. Each line of stdin is a JSON request, and gets a line with its answer or its "error".
#include <iostream>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/hub/hub.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/stream_decoder.h"

namespace yoke {
namespace {

class CountedProgress final : public Progress {
 public:
  void advance() override { ++advances; }
  void throw_if_failed() override {}
  int advances = 0;
};

Json resolve(const Json& request) {
  const std::string files = request.value("files", "all");
  const ModelFiles partial = files == "config" ? ModelFiles::config : ModelFiles::no_weights;
  CountedProgress progress;
  const auto folder = resolve_model(request["resolve"], files == "all" ? ModelFiles::all : partial, progress);
  return {{"folder", folder.string()}, {"advances", progress.advances}};
}

Json stream(const Tokenizer& tokenizer, const Json& request) {
  StreamDecoder decoder(tokenizer, request.value("prompt", std::vector<std::int32_t>()));
  Json pieces = Json::array();
  for (const Json& id : request["stream"]) pieces.push_back(decoder.push(id));
  pieces.push_back(decoder.finish());
  return {{"pieces", pieces}};
}

Json encode(const Tokenizer& tokenizer, const std::string& text) {
  const auto ids = tokenizer.encode(text);
  return {{"ids", ids}, {"text", tokenizer.decode(ids)}, {"with_special", tokenizer.decode(ids, false)}};
}

template <class T>
const T& required(const std::optional<T>& part) {
  if (!part) throw InputError("the folder lacks what this request needs");
  return *part;
}

void serve(const std::filesystem::path& folder) {
  const auto tokenizer = Tokenizer::load(folder);
  const auto chat = ChatTemplate::load(folder);
  const auto answer = [&](const Json& request) -> Json {
    if (request.contains("resolve")) return resolve(request);
    if (request.contains("encode")) return encode(required(tokenizer), request["encode"]);
    if (request.contains("stream")) return stream(required(tokenizer), request);
    const Json& messages = request.at("messages");
    const Json* variables = find_member(request, "variables");
    if (const Json* source = find_member(request, "template")) {
      return {{"text", ChatTemplate(source->get<std::string>(), Json::object()).render(messages, variables)}};
    }
    return {{"text", required(chat).render(messages, variables)},
            {"ids", required(chat).encode(required(tokenizer), messages, variables)}};
  };
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply = answer(parse_json(line, "the request"));
    } catch (const InputError& error) {
      reply = {{"error", error.what()}, {"status", 2}};
    } catch (const RunError& error) {
      reply = {{"error", error.what()}, {"status", 1}};
    }
    std::cout << reply.dump() << '\n';  // Unlike dump_json, this throws for text that is not UTF-8.
  }
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) try { yoke::serve(argc > 1 ? argv[1] : "."); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
