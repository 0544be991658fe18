// The banded order, for a batch whose matrices read one image and differ in depth.
//
// The matrices take turns, a run of tiles each, so that the later ones find the image in L2.
#pragma once

#include "byoc/conv/phased/params.h"
#include "byoc/gemm/banded/scheduler.cuh"

namespace byoc {

struct Interleaved : Banded {
  Rounds rounds;

  // Gives a tile's matrix, and leaves its number within that.
  BYOC_DEVICE int batch_of(int& index) const {
    const int round = rounds.tiles.split(index);
    const int batch = (round < rounds.full ? rounds.run : rounds.last_run).split(index);
    index += round * rounds.run.value;
    return batch;
  }

  template <int TileM, int TileN, int Groups>
  BYOC_DEVICE Tile locate(int index) const {
    const int batch = batch_of(index);
    Tile tile = Banded::locate<TileM, TileN, Groups>(index);
    tile.batch = tile.weights = batch;
    return tile;
  }

  template <class Params>
  class Queue : public Banded::Queue<Params> {
    const Params& p_;

   public:
    BYOC_DEVICE explicit Queue(const Params& p) : Banded::Queue<Params>(p), p_(p) {}

    BYOC_DEVICE Work take() {
      const Work work = Banded::Queue<Params>::take();
      int index = work.tile;
      const int depth = p_.source.depth_tiles(p_.scheduler.batch_of(index)), rank = this->rank();
      if (!work.split) return {work.tile, 0, depth, false};
      return {work.tile, depth * rank / p_.cluster, depth * (rank + 1) / p_.cluster, true};
    }
  };
};

}  // namespace byoc
