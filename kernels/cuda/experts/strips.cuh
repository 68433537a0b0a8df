#pragma once
// Two ways for a warp to multiply a strip of one expert by one token. Both start their loads as they are constructed.
// An expert of -1 gives zeros.
#include "kernels/cuda/experts/tile.cuh"
#include "kernels/cuda/tma.cuh"

namespace yoke::cuda {

// A part of a strip's K tiles, times one row of inputs, from memory straight into MMA operands. Column s of the MMA
// takes step s of each tile, so a lane loads only two words of inputs a tile. Each step has sums of its own, in which
// only that column means anything.
template <class T, WeightFormat kFormat>
class StripStream {
 public:
  static constexpr bool kInvariant = false;

  __device__ StripStream(const ExpertMatrix& matrix, int expert, int strip, int part, int parts)
      : matrix_(matrix), left_(matrix.k_tiles * (part + 1) / parts), first_(matrix.k_tiles * part / parts) {
    left_ = expert >= 0 ? left_ - first_ : 0;
    tiles_ = matrix.tiles + matrix.offset(max(expert, 0), strip) + first_ * matrix.band_tile_bytes();
    load_weights();
  }

  // Returns the sums of rows g and g + 8.
  __device__ float2 multiply(const T* row) {
    const int t = threadIdx.x % 4;
    const auto* inputs = reinterpret_cast<const unsigned*>(row + first_ * kExpertTileK + threadIdx.x / 4 % 4 * 16) + t;
    float4 sums[4] = {};
#pragma unroll 1
    while (left_ > 0) {
      uint2 words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        words[i] = i < left_ ? uint2{inputs[i * kExpertTileK / 2], inputs[i * kExpertTileK / 2 + 4]} : uint2{};

#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        if (i / 2 >= left_) break;
        uint4 operands[2];
        batch_[i / 2].expand(i % 2, operands);
#pragma unroll
        for (int j = 0; j < 2; ++j) mma<T>(sums[i % 2 * 2 + j], operands[j], words[i / 2].x, words[i / 2].y);
      }
      left_ -= kBatch, tiles_ += kBatch * matrix_.band_tile_bytes(), inputs += kBatch * kExpertTileK / 2;
      load_weights();
    }
    const float4 even = t == 0 ? sums[0] : sums[2], odd = t == 0 ? sums[1] : sums[3];
    return {Tile::kUnit * quad_sum(t < 2 ? even.x + odd.y : 0), Tile::kUnit * quad_sum(t < 2 ? even.z + odd.w : 0)};
  }

 private:
  using Tile = ExpertTile<T, kFormat>;
  // A warp cannot wait for some of its loads and not others, so they go in batches.
  static constexpr int kBatch = kFormat == WeightFormat::dense ? 2 : kFormat == WeightFormat::mxfp4 ? 6 : 4;

  __device__ void load_weights() {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < left_) batch_[i].template load<true>(tiles_ + i * matrix_.band_tile_bytes(), matrix_.groups);
    }
  }

  const ExpertMatrix& matrix_;
  int left_, first_;
  const std::byte* tiles_;
  Tile batch_[kBatch];
};

// A slot of a warp's ring in shared memory has a batch of K tiles, and their barrier.
constexpr int chain_batch(WeightFormat format) { return 32 / bits_of(format); }
constexpr int chain_slot_bytes(const ExpertLayout& layout) {
  return chain_batch(layout.format) * layout.tile_bytes + sizeof(uint4);
}

// A whole strip as one chain of MMAs, which has the bits of the grouped kernel. Registers could not keep enough loads
// in flight for so few warps. Only for Hopper.
template <class T, WeightFormat kFormat>
class StripChain {
 public:
  static constexpr bool kInvariant = true;

  __device__ StripChain(const ExpertMatrix& matrix, int expert, int strip, int /*part*/, int /*parts*/)
      : matrix_(matrix),
        k_tiles_(expert >= 0 ? matrix.k_tiles : 0),
        unfetched_(k_tiles_),
        next_(matrix.tiles + matrix.offset(max(expert, 0), strip)) {
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), ring_bytes = bytes / (blockDim.x / 32);
    ring_ = &dynamic_shared<std::byte>() + warp * ring_bytes;
    slots_ = ring_bytes / chain_slot_bytes(matrix);
    if (threadIdx.x % 32 < slots_) landed(threadIdx.x % 32).initialize(1);
    fence_async_proxy();
#pragma unroll 1
    for (int slot = 0; slot < slots_; ++slot) fetch(slot);
  }

  // Returns the sums of rows g and g + 8.
  __device__ float2 multiply(const T* row) {
    const int lane = threadIdx.x % 32;
    // A lane has one word of each tile's inputs, a batch ahead.
    const auto load_inputs = [&](int first) {
      Run<unsigned, kBatch> words;
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        words.at[i] = first + i < k_tiles_ ? reinterpret_cast<const unsigned*>(row)[(first + i) * 32 + lane] : 0;
      return words;
    };
    auto next = load_inputs(0);
    float4 sums{};
    Cursor at;
#pragma unroll 1
    for (int first = 0; first < k_tiles_; first += kBatch, at.advance(slots_)) {
      const auto words = next;
      next = load_inputs(first + kBatch);
      landed(at.stage).wait(at.lap);
      release_next_kernel();  // Only now: see gate_up_kernel.
      Tile tiles[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) tiles[i].template load<false>(tile(at.stage, i), matrix_.groups);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= k_tiles_) break;
        uint2 inputs[4];
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          inputs[step] = {__shfl_sync(kAllLanes, words.at[i], 8 * step + lane % 4),
                          __shfl_sync(kAllLanes, words.at[i], 8 * step + 4 + lane % 4)};
        }
        uint4 operands[2];
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          if (step % 2 == 0) tiles[i].expand(step / 2, operands);
          mma<T>(sums, operands[step % 2], inputs[step].x, inputs[step].y);
        }
      }
      fetch(at.stage);
    }
    return {Tile::kUnit * sums.x, Tile::kUnit * sums.z};
  }

 private:
  using Tile = ExpertTile<T, kFormat>;
  static constexpr int kBatch = chain_batch(kFormat);

  __device__ Barrier& landed(int slot) const { return *reinterpret_cast<Barrier*>(tile(slot, kBatch)); }
  __device__ std::byte* tile(int slot, int index) const {
    return ring_ + slot * chain_slot_bytes(matrix_) + index * matrix_.tile_bytes;
  }

  __device__ void fetch([[maybe_unused]] int slot) {
    __syncwarp();
#if YOKE_WGMMA
    if (unfetched_ > 0 && is_elected()) {
      landed(slot).arrive_expecting(min(unfetched_, kBatch) * matrix_.tile_bytes);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < unfetched_)
          bulk_load(tile(slot, i), next_ + i * matrix_.band_tile_bytes(), matrix_.tile_bytes, evict_first(),
                    landed(slot));
      }
    }
    __syncwarp();
#endif
    unfetched_ -= kBatch, next_ += kBatch * matrix_.band_tile_bytes();
  }

  const ExpertMatrix& matrix_;
  int k_tiles_, unfetched_, slots_;
  const std::byte* next_;
  std::byte* ring_;
};

}  // namespace yoke::cuda
