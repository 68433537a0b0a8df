#include "runtime/model/shard_plan.h"

#include <algorithm>
#include <random>

#include "runtime/model/footprint.h"
#include "runtime/model/tensor_table.h"
#include "runtime/model/weights.h"
#include "tests/support/catch.h"
#include "tests/unit/model/support.h"

namespace yoke::testing {
namespace {

ModelConfig llama_8b(const std::string& more = "") {
  return config_with(R"("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "dtype": "bfloat16",
      "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256)" +
                     more);
}

// Whether the slices lie end to end and cover [0, size).
bool tile(const std::vector<Range>& slices, int size) {
  int next = 0;
  for (const Range& slice : slices) {
    if (slice.begin != next || slice.size() < 0) return false;
    next = slice.end;
  }
  return next == size;
}

// Whether each query head reads the KV head that it would in the whole model, and every cached head is read.
bool heads_pair_up(const ModelConfig& config, const Shard& shard) {
  const HeadLayout layout = head_layout(config, shard);
  const auto local_kv = [&](int head) { return (head + layout.group_offset) / layout.group_size; };
  for (int head = 0; head < layout.query_heads; ++head) {
    const int expected = (shard.query_heads.begin + head) / (config.query_heads / config.attention.kv_heads);
    if (shard.kv_heads.begin + local_kv(head) != expected) return false;
  }
  return local_kv(0) == 0 && local_kv(layout.query_heads - 1) == layout.kv_heads - 1;
}

void check_stage(const ModelConfig& config, const std::vector<Shard>& shards) {
  for (const Axis axis : {Axis::queries, Axis::ffn, Axis::vocabulary}) {
    std::vector<Range> slices;
    slices.reserve(shards.size());
    for (const Shard& shard : shards) slices.push_back(slices_of(config, shard, axis)[0]);
    REQUIRE(tile(slices, whole_size(config, axis)));
  }
  REQUIRE(std::ranges::all_of(shards, [&](const Shard& shard) {
    const int first_token = shard.tensor_rank * vocabulary_shard(config.vocabulary, shard.tensor_ranks);
    return shard.layers == shards[0].layers && shard.layers.size() > 0 && shard.query_heads.size() > 0 &&
           shard.ffn.size() > 0 && (shard.vocabulary.size() == 0 || shard.vocabulary.begin == first_token) &&
           heads_pair_up(config, shard);
  }));
}

}  // namespace

TEST_CASE("every element has one owner, KV replicas aside") {
  std::mt19937 random(5);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same cases on every run
  const auto draw = [&](int lowest, int highest) { return std::uniform_int_distribution(lowest, highest)(random); };
  ModelConfig config = config_with();
  for (int round = 0; round < 2000; ++round) {
    config.layers.resize(draw(1, 9));
    config.attention.kv_heads = draw(1, 8);
    config.query_heads = config.attention.kv_heads * draw(1, 8);
    config.ffn = draw(config.query_heads, round % 2 == 0 ? 300 : 30'000);
    config.vocabulary = draw(1, round % 3 == 0 ? 40 : 200'000);
    config.quantization.reset();
    if (round % 5 < 2) config.quantization = Quantization{.group_size = 32 * draw(0, 8)};
    const int tensor_ranks = draw(1, config.query_heads);
    const int stages = draw(1, config.layer_count());
    CAPTURE(round, config.query_heads, config.attention.kv_heads, config.ffn, config.vocabulary, tensor_ranks, stages);

    std::vector<Range> layers;
    for (int stage = 0; stage < stages; ++stage) {
      std::vector<Shard> shards(tensor_ranks);
      for (int rank = 0; rank < tensor_ranks; ++rank) {
        shards[rank] = plan_shard(config, stage * tensor_ranks + rank, stages * tensor_ranks, stages);
      }
      check_stage(config, shards);
      layers.push_back(shards[0].layers);
    }
    REQUIRE(tile(layers, config.layer_count()));
  }
}

TEST_CASE("under deterministic ranks, every rank has some of each expert's channels and of the outputs") {
  ModelConfig config = llama_8b();
  config.experts = {.count = 8, .per_token = 2, .ffn = GENERATE(14336, 768, 75, 32)};
  config.hidden = GENERATE(4096, 2880, 33);
  CHECK_FALSE(plan_shard(config, 0, 1, 1, Determinism::ranks).joins());
  for (int ranks = 2; ranks <= config.query_heads; ++ranks) {
    const Joins joins = local_shape(config, plan_shard(config, 0, ranks, 1, Determinism::ranks), {}, {}).joins.value();
    for (int rank = 0; rank < ranks; ++rank) {
      const Shard shard = plan_shard(config, rank, ranks, 1, Determinism::ranks);
      REQUIRE((shard.experts.size() == 8 && shard.expert_ffn.size() > 0 && shard.outputs.size() > 0));
      REQUIRE(shard.expert_ffn == Range{joins.expert_ffn[rank], joins.expert_ffn[rank + 1]});
      REQUIRE(shard.outputs == Range{joins.hidden[rank], joins.hidden[rank + 1]});
    }
    REQUIRE((joins.expert_ffn.back() == config.experts.ffn && joins.hidden.back() == config.hidden));
  }
  config.experts.ffn = 3;
  CHECK_THROWS_WITH(plan_shard(config, 0, 4, 1, Determinism::ranks), HAS_TEXT("3 channels of an expert"));
}

TEST_CASE("heads are split so that the busiest rank has least to do") {
  const auto heads = [](int query_heads, int kv_heads, int ranks) {
    ModelConfig config = config_with();
    config.query_heads = query_heads;
    config.attention.kv_heads = kv_heads;
    std::string text;
    for (int rank = 0; rank < ranks; ++rank) {
      const Shard shard = plan_shard(config, rank, ranks, 1);
      text += std::to_string(shard.query_heads.size()) + "/" + std::to_string(shard.kv_heads.size()) + " ";
    }
    return text;
  };
  CHECK(heads(9, 3, 2) == "5/2 4/2 ");
  CHECK(heads(9, 3, 4) == "2/1 1/1 3/1 3/1 ");
  CHECK(heads(32, 8, 3) == "12/3 12/3 8/2 ");
  CHECK(heads(28, 4, 8) == "4/1 3/1 4/1 3/1 4/1 3/1 4/1 3/1 ");
}

TEST_CASE("each linear value head has one owner, which holds its key head") {
  ModelConfig config =
      config_with(std::string(kQwen35) +
                  R"(, "num_attention_heads": 24, "linear_num_key_heads": 16, "linear_num_value_heads": 48)");
  for (int ranks = 1; ranks <= config.query_heads; ++ranks) {
    std::vector<Range> owned;
    for (int rank = 0; rank < ranks; ++rank) {
      const Shard shard = plan_shard(config, rank, ranks, 1);
      const DeltaHeads heads = local_shape(config, shard, DType::float32, {}).delta;
      owned.push_back(shard.delta_value_heads);
      REQUIRE(heads.value_heads > 0);
      for (int head = 0; head < heads.value_heads; ++head) {
        const int key_head = (head + heads.group_offset) / heads.group_size;
        REQUIRE(key_head < heads.key_heads);
        REQUIRE(shard.delta_key_heads.begin + key_head == (shard.delta_value_heads.begin + head) / 3);
      }
    }
    REQUIRE(tile(owned, 48));
  }
  config.delta.value_heads = 16;
  CHECK_THAT(refusal([&] { plan_shard(config, 0, 17, 1); }), HAS_TEXT("16 linear value heads"));
}

TEST_CASE("the 231 groups of a 72B Qwen's FFN split on a group's edge") {
  const ModelConfig config =
      config_with(R"("intermediate_size": 29568, "quantization_config": {"quant_method": "awq"})");
  CHECK(plan_shard(config, 0, 2, 1).ffn == Range{0, 116 * 128});
}

TEST_CASE("experts are split by width while the slices stay wide and nearly even, and else whole") {
  const auto split = [](int width, int ranks) {
    const ModelConfig config = config_with(
        R"("model_type": "qwen3_moe", "num_attention_heads": 16, "moe_intermediate_size": )" + std::to_string(width));
    std::string text;
    for (int rank = 0; rank < ranks; ++rank) {
      const Shard shard = plan_shard(config, rank, ranks, 1);
      text += std::to_string(shard.experts.size()) + "x" + std::to_string(shard.expert_ffn.size()) + " ";
    }
    return text;
  };
  CHECK(split(1536, 5) == "128x320 128x320 128x320 128x320 128x256 ");
  CHECK(split(1536, 8).starts_with("128x192 "));
  CHECK(split(1024, 7).starts_with("19x1024 "));
  CHECK(split(768, 7) == "19x768 18x768 18x768 19x768 18x768 18x768 18x768 ");
}

TEST_CASE("a mesh that the model cannot fill is refused") {
  CHECK_THAT(refusal([] { plan_shard(config_with(), 0, 5, 1); }), HAS_TEXT("4 query heads"));
  CHECK_THAT(refusal([] { plan_shard(config_with(), 0, 3, 3); }), HAS_TEXT("2 layers"));
  CHECK_THAT(refusal([] { plan_shard(config_with(), 0, 3, 2); }), HAS_TEXT("must divide"));
}

TEST_CASE("the footprint of Llama-3.1-8B follows from its 8,030,261,248 parameters") {
  const auto of = [](const ModelConfig& config, int rank = 0, int stages = 1) {
    const Shard shard = plan_shard(config, rank, stages, stages);
    return footprint(config, shard, local_shape(config, shard, DType::bfloat16, {.context = 4096}),
                     find_weights(config, shard, nullptr), cuda_sizes());
  };
  constexpr std::size_t kTable = std::size_t{128256} * 4096;
  constexpr std::size_t kNorms = std::size_t{65} * 4096;
  constexpr std::size_t kProjections = 8'030'261'248 - 2 * kTable - kNorms;
  const Footprint whole = of(llama_8b());
  CHECK(describe(llama_8b()) == "llama, 32 layers, 8.0B parameters, bfloat16");
  CHECK(whole.weights == 2 * (kProjections + 2 * kTable) + 4 * kNorms);
  CHECK(whole.weights_read_per_step == whole.weights - 2 * kTable);
  CHECK(whole.kv_page == kPageTokens * std::size_t{128 << 10});
  CHECK(of(llama_8b(R"(, "tie_word_embeddings": true)")).weights == whole.weights_read_per_step);
  CHECK(of(llama_8b(), 0, 2).weights == of(llama_8b(), 1, 2).weights);
  CHECK(of(llama_8b(R"(, "quantization_config": {"quant_method": "awq"})")).weights ==
        kProjections / 2 + kProjections / 128 * 4 + 4 * kTable + 4 * kNorms);
}

TEST_CASE("a GPU's scratch has room for the widest input that is copied") {
  constexpr std::size_t kRows = 1000;
  // Attention's output, of 32 heads of 512, is wider than the feed-forward.
  const auto quantized = [](const std::string& method) {
    return llama_8b(R"(, "head_dim": 512, "quantization_config": {"quant_method": ")" + method + R"("})");
  };
  const auto scratch = [](const ModelConfig& config, Determinism mode, int gathered_columns = 0) {
    const Shard shard = plan_shard(config, 0, 1, 1, mode);
    ShardSources sources = find_weights(config, shard, nullptr);
    if (gathered_columns > 0) {
      std::get<std::vector<MatrixSource>>(sources.layers[3].at("qkv"))[1].values =
          Int4Source{gathered_columns, std::vector<std::int32_t>(gathered_columns)};
    }
    const LocalShape shape = local_shape(config, shard, DType::bfloat16, {.rows = kRows, .context = 4096});
    return footprint(config, shard, shape, sources, cuda_sizes()).scratch;
  };
  for (const Determinism mode : {Determinism::run, Determinism::batch}) {
    const std::size_t without_copy = scratch(quantized("awq"), mode);
    CHECK(scratch(quantized("awq"), mode, 5120) - without_copy == kRows * 2 * 5120);
    CHECK(scratch(quantized("fp8"), mode) - without_copy == (mode == Determinism::run ? kRows * 32 * 512 : 0));
  }
}

}  // namespace yoke::testing
