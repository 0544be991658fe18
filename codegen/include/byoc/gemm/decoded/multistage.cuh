// Weights that the multistage kernel's threads decode into its stages.
#pragma once

#include "byoc/gemm/decoded/share.cuh"

namespace byoc::multistage {

template <class Rows, class... Weights>
struct Decoded : Rows {
  packed::Tensors tensors;

  template <class Panel, class Params>
  BYOC_DEVICE static void load_right(const Params& p, uint8_t* smem, int weight, int64_t offset,
                                     int first, int, int depth_tile) {
    const packed::Tensors& t = p.source.tensors;
    packed::with_weight<Weights...>(weight, [&](auto chosen) {
      using Share =
          packed::Share<decltype(chosen), Panel::kLines, Panel::kThreads, /*BesideWgmma=*/false>;
      const Share share(offset + first, threadIdx.x);
#pragma unroll 2
      for (int pass = 0; pass < Share::kPasses; ++pass) {
        share.decode(t, pass, depth_tile, share.fetch(t, pass, depth_tile), [&](int at, auto word) {
          *reinterpret_cast<decltype(word)*>(smem + at) = word;
        });
      }
    });
  }
};

}  // namespace byoc::multistage
