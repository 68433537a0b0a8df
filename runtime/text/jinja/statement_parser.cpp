#include <fmt/core.h>

#include <algorithm>

#include "runtime/text/jinja/expression_parser.h"

namespace yoke::jinja {
namespace {

class StatementParser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Node whole_template() { return body({}, Place::top); }

 private:
  // The nearest enclosing construct that has a scope of its own.
  enum class Place : std::uint8_t { top, loop, other };

  // Stops at the keyword of the tag that ends the body, or with no `enders` at the template's end.
  Node body(std::initializer_list<std::string_view> enders, Place place) {
    const Nested nested(*this);
    std::vector<Node> statements;
    while (peek().kind != Token::Kind::end) {
      if (peek().kind == Token::Kind::text) {
        statements.push_back(constant(Value::string(next().text)));
      } else if (accept("{{")) {
        statements.push_back(expression_or_tuple());
        expect("}}");
      } else {
        expect("{%");
        if (std::any_of(enders.begin(), enders.end(), [&](std::string_view word) { return at(word); })) break;
        statements.push_back(statement(place));
        expect("%}");
      }
    }
    return make_list(Syntax::body, "", std::move(statements));
  }

  Node block(std::initializer_list<std::string_view> enders, Place place) {
    expect("%}");
    return body(enders, place);
  }

  Node closed_block(std::string_view ender) {
    Node node = block({ender}, Place::other);
    expect(ender);
    return node;
  }

  Node statement(Place place) {
    const std::string keyword = expect_name();
    if (keyword == "if") return branches(place);
    if (keyword == "for") return loop();
    if (keyword == "set") return assignment();
    if (keyword == "generation") return make(Syntax::capture, "", closed_block("endgeneration"));
    if (keyword == "macro" && place == Place::top) return macro();
    if (keyword == "break" && place == Place::loop) return make(Syntax::loop_break, "");
    if (keyword == "continue" && place == Place::loop) return make(Syntax::loop_continue, "");
    fail(fmt::format("the tag `{}` is out of place or not implemented", keyword));
  }

  Node branches(Place place) {
    std::vector<Node> children;
    do {
      children.push_back(disjunction());
      children.push_back(block({"elif", "else", "endif"}, place));
    } while (accept("elif"));
    if (accept("else")) children.push_back(block({"endif"}, place));
    expect("endif");
    return make_list(Syntax::branches, "", std::move(children));
  }

  Node target() {
    const bool in_parentheses = accept("(");
    std::vector<Node> names;
    do {
      names.push_back(make(Syntax::variable, expect_name()));
    } while (accept(","));
    if (in_parentheses) expect(")");
    return names.size() == 1 ? std::move(names[0]) : make_list(Syntax::tuple, "", std::move(names));
  }

  Node loop() {
    Node names = target();
    expect("in");
    Node sequence = disjunction();
    Node condition = accept("if") ? expression() : constant(Value::boolean(true));
    Node each = block({"else", "endfor"}, Place::loop);
    Node otherwise = accept("else") ? block({"endfor"}, Place::other) : make(Syntax::body, "");
    expect("endfor");
    return make(Syntax::loop, "", std::move(names), std::move(sequence), std::move(condition), std::move(each),
                std::move(otherwise));
  }

  Node assignment() {
    Node place = target();
    if (accept(".")) place = make(Syntax::attribute, expect_name(), std::move(place));
    Node value = accept("=") ? expression_or_tuple() : make(Syntax::capture, "", closed_block("endset"));
    return make(Syntax::assignment, "", std::move(place), std::move(value));
  }

  Node macro() {
    std::string name = expect_name();
    std::vector<Node> children;
    arguments(children);
    for (const Node& parameter : children) {
      if (parameter.kind != Syntax::variable && parameter.kind != Syntax::named) fail("a parameter must be a name");
    }
    children.insert(children.begin(), closed_block("endmacro"));
    return make_list(Syntax::macro, std::move(name), std::move(children));
  }
};

}  // namespace

Node parse_template(std::string_view source) { return StatementParser(read_tokens(source)).whole_template(); }

}  // namespace yoke::jinja
