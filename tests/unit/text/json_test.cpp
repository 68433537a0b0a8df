#include "runtime/base/json.h"

#include <nlohmann/json.hpp>

#include "runtime/base/file.h"
#include "tests/support/catch.h"
#include "tests/support/scratch_folder.h"

namespace yoke {

TEST_CASE("JSON keeps its keys' order, and the last of a repeated key") {
  const Json value =
      parse_json("\xEF\xBB\xBF{\"b\": [1, {\"x\": null}], \"c\": 1,\r\n\"a\": \"é\", \"c\": 2.5}\r\n", "text");
  CHECK(dump_json(value) == R"({"b":[1,{"x":null}],"a":"é","c":2.5})");
  CHECK(*find_member(value, "c") == 2.5);
  CHECK(find_member(value["b"][1], "x") == nullptr);
  CHECK(find_member(value["b"], "x") == nullptr);
}

TEST_CASE("Bad JSON is refused with its source and cause, but not its text") {
  CHECK_THROWS_WITH(parse_json("{\n\"a\": \"private", "line 7"),
                    HAS_TEXT("line 7") && HAS_TEXT("line 2") && !HAS_TEXT("private"));
  CHECK_THROWS_WITH(parse_json("[", "text"), HAS_TEXT("end of input"));
  CHECK_THROWS_WITH(parse_json("", "text"), HAS_TEXT("end of input") || HAS_TEXT("empty input"));
  CHECK_THROWS_WITH(parse_json("[1e999]", "text"), HAS_TEXT("overflow"));
  CHECK_THROWS_WITH(parse_json(std::string_view("1\0002", 3), "text"), HAS_TEXT("NUL"));
  CHECK_THROWS_WITH(parse_json("[1, 2]", "text", 5), HAS_TEXT("limit of 5"));
  CHECK_NOTHROW(parse_json(std::string(kMaxJsonDepth, '[') + std::string(kMaxJsonDepth, ']'), "text"));
  CHECK_THROWS_WITH(parse_json(std::string(1 << 20, '['), "text"), HAS_TEXT("nested"));
}

TEST_CASE("Dumping JSON survives bytes that are not UTF-8") { CHECK(dump_json("a\xFF") == "\"a\uFFFD\""); }

TEST_CASE("File errors name the file and the cause") {
  const testing::ScratchFolder folder;
  const auto file = folder.path() / "config.json";
  CHECK_THROWS_WITH(read_json_object(file), HAS_TEXT("config.json: No such file"));
  CHECK_THROWS_WITH(read_file(folder.path(), 10), HAS_TEXT("directory"));
  replace_file(file, "version https://git-lfs.github.com/spec/v1\n");
  CHECK_THROWS_WITH(read_json_object(file), HAS_TEXT("Git LFS"));
  replace_file(file, "[1]");
  CHECK(read_file(file, 3) == "[1]");
  CHECK_THROWS_WITH(read_file(file, 2), HAS_TEXT("limit of 2"));
  CHECK_THROWS_WITH(read_json_object(file), HAS_TEXT("must hold a JSON object"));
  CHECK_THROWS_WITH(replace_file(file / "below", ""), HAS_TEXT("cannot write"));
}

}  // namespace yoke
