#pragma once
// Debian 12 ships Catch2 v2 and Ubuntu 24.04 ships v3.
#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#define HAS_TEXT(text) Catch::Matchers::ContainsSubstring(text)
#else
#include <catch2/catch.hpp>
#define HAS_TEXT(text) Catch::Matchers::Contains(text)
#endif
