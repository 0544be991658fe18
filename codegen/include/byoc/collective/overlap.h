// A GEMM and its collective in chunks of rows: one chunk travels while the next is computed.
#pragma once

#include <cstdlib>
#include <functional>

#include "byoc/collective/chunk_model.h"
#include "byoc/collective/group.h"
#include "byoc/gemm/problem.h"

namespace byoc {
namespace {

struct ElementBytes {
  int a, out, operands[kMaxOperands];
};

// The problem has one matrix in its batch, a K-major `a`, and one stride along each operand's rows.
class Overlap {
 public:
  Overlap(const Ranks& ranks, const Problem& problem, const ElementBytes& bytes,
          std::function<void(const Problem&)> multiply)
      : ranks_(ranks), whole_(problem), bytes_(bytes), multiply_(std::move(multiply)) {}

  void all_reduce(DLDataType dtype, Buffer out, ccl::Reduction reduction) {
    const int64_t n = whole_.n[0];
    ranks_.expect_elements(out, whole_.m * n);
    ops_ = {{ccl::Kind::kAllReduce, reduction, -1, dtype, out.count, nullptr, nullptr}};
    const int64_t step = chunk_rows(Pattern::kAllReduce, {whole_.m, n, bytes_.out}, whole_.m);
    for (int64_t first = 0; first < whole_.m; first += step) {
      const Problem& part = start_chunk(rows(first, std::min(step, whole_.m - first)));
      add({ccl::Kind::kAllReduce, reduction, -1, dtype, part.m * n, part.out[0], part.out[0]});
    }
    run(/*collective_first=*/false);
  }

  // A chunk holds the same rows of every rank's piece, as a batch.
  void reduce_scatter(DLDataType dtype, Buffer out, ccl::Reduction reduction) {
    ranks_.expect_even_split("reduce_scatter", whole_.m);
    const int64_t n = whole_.n[0], piece = whole_.m / ranks_.count, row_bytes = n * bytes_.out;
    ranks_.expect_elements(out, piece * n);
    ops_ = {{ccl::Kind::kReduceScatter, reduction, -1, dtype, out.count, nullptr, nullptr}};
    const int64_t step = chunk_rows(Pattern::kReduceScatter, {whole_.m, n, bytes_.out}, piece);
    const Staging partial(ranks_, whole_.m * row_bytes);
    for (int64_t first = 0; first < piece; first += step) {
      const int64_t count = std::min(step, piece - first);
      Problem& part = start_chunk(count == piece ? whole_ : rows_of_each(piece, first, count));
      part.out[0] = partial.data + first * ranks_.count * row_bytes;
      add({ccl::Kind::kReduceScatter, reduction, -1, dtype, count * n, part.out[0],
           out.bytes() + first * row_bytes});
    }
    run(/*collective_first=*/false);
  }

  // A chunk is a range of the gathered rows, which the ranks that own them broadcast. The pieces of
  // smaller all-gathers would interleave, and cost a launch each or a copy of the result.
  void all_gather(DLDataType dtype, Buffer mine) {
    const int64_t k = whole_.k, row_bytes = k * bytes_.a;
    const Staging gathered(ranks_, whole_.m * row_bytes);
    whole_.a.data = gathered.data;
    const auto none = ccl::Reduction::kNone;
    ops_ = {{ccl::Kind::kAllGather, none, -1, dtype, mine.count, mine.data, gathered.data}};
    const int64_t step = chunk_rows(Pattern::kAllGather, {whole_.m, k, bytes_.a}, whole_.m);
    if (step >= whole_.m || whole_.m % ranks_.count) {
      start_chunk(whole_);
      add(ops_[0]);
      return run(/*collective_first=*/true);
    }
    const int64_t piece = whole_.m / ranks_.count;
    for (int64_t first = 0; first < whole_.m; first += step) {
      const int64_t end = std::min(first + step, whole_.m);
      start_chunk(rows(first, end - first));
      for (int64_t row = first, next; row < end; row = next) {
        const int owner = row / piece;
        next = std::min(end, (owner + 1) * piece);
        add({ccl::Kind::kBroadcast, none, owner, dtype, (next - row) * k,
             mine.bytes() + row % piece * row_bytes, gathered.data + row * row_bytes});
      }
    }
    run(/*collective_first=*/true);
  }

 private:
  using Pattern = chunk_model::Pattern;

  struct Part {
    Problem problem;
    size_t first_op;
    int ops;
  };

  // Read at every call, so that one process can compare settings.
  int setting(const char* name, int least, int most, int otherwise) const {
    const char* text = std::getenv(name);
    if (!text || !*text) return otherwise;
    char* end;
    const long value = std::strtol(text, &end, 10);
    if (!*end && least <= value && value <= most) return value;
    ranks_.refuse(name + (" must be a whole number from " + std::to_string(least)) + " to " +
                  std::to_string(most) + ", not " + text);
  }

  int best_chunks(Pattern pattern, chunk_model::Shape shape) const {
    // No link makes it pay to cut one tile, so a decoding step measures nothing.
    if (ranks_.count == 1 || shape.rows <= chunk_model::kTileRows) return 1;
    return chunk_model::best_chunks(pattern, shape, ranks_.count, ranks_.link(ops_[0]));
  }

  // Whole tiles where there are enough rows. Any multiple of 16 keeps every pointer aligned.
  int64_t chunk_rows(Pattern pattern, chunk_model::Shape shape, int64_t rows) const {
    const int chosen = setting("BYOC_CHUNKS", 1, 64, 0);
    const int64_t share = chunk_model::ceil_div(rows, chosen ? chosen : best_chunks(pattern, shape));
    const int unit = share > 64 ? chunk_model::kTileRows : 16;
    return chunk_model::ceil_div(share, unit) * unit;
  }

  static void advance(Strided& tensor, int64_t bytes) {
    tensor.data = static_cast<const char*>(tensor.data) + bytes;
  }

  Problem rows(int64_t first, int64_t count) const {
    Problem part = whole_;
    part.m = count;
    advance(part.a, first * part.a.leading * bytes_.a);
    for (int i = 0; i < kMaxWeights; ++i) {
      part.out[i] = static_cast<char*>(part.out[i]) + first * part.n[i] * bytes_.out;
    }
    for (int i = 0; i < kMaxOperands; ++i) {
      advance(part.operands[i], first * part.operands[i].modes[0].stride * bytes_.operands[i]);
    }
    return part;
  }

  Problem rows_of_each(int64_t piece, int64_t first, int64_t count) const {
    Problem part = rows(first, count);
    part.batch = ranks_.count;
    part.a.modes[0] = {part.batch, piece * part.a.leading};
    for (Strided& operand : part.operands) {
      if (const int64_t stride = operand.modes[0].stride) {
        operand.modes[0] = {count, stride};
        operand.modes[1] = {part.batch, piece * stride};
      }
    }
    return part;
  }

  Problem& start_chunk(const Problem& problem) {
    return parts_.emplace_back(Part{problem, ops_.size(), 0}).problem;
  }

  void add(ccl::Op op) {
    op.starts_group = parts_.back().ops++ == 0;
    ops_.push_back(op);
  }

  void send(const Part& part, CUstream stream) const {
    ranks_.channel.launch(&ops_[part.first_op], part.ops, stream);
  }

  void multiply(const Part& part, int spare_sms) const {
    Problem problem = part.problem;
    problem.spare_sms = spare_sms;
    // A kernel that starts early would wait on the very multiprocessors that were left free.
    problem.may_overlap = false;
    multiply_(problem);
  }

  void run(bool collective_first) const {
    ccl::Communicator& channel = ranks_.channel;
    const int spare_sms = setting("BYOC_SPARE_SMS", 0, 64, chunk_model::kSpareSms);
    channel.agree(ops_.data(), ops_.size());
    const CUstream main = ranks_.stream;
    // The other ranks must hear of an empty call too, or they would take the next one for it.
    if (parts_.empty()) return channel.launch(ops_.data(), 1, main);
    const CUstream side = parts_.size() > 1 ? channel.side_stream() : main;
    collective_first ? send(parts_[0], main) : multiply(parts_[0], 0);
    for (size_t i = 1; i < parts_.size(); ++i) {
      // The GEMM waits for the side stream to reach the collective, so that NCCL's blocks, which
      // come in clusters, are placed while the card is empty.
      channel.order(main, side);
      channel.order(side, main);
      send(parts_[collective_first ? i : i - 1], side);
      multiply(parts_[collective_first ? i - 1 : i], spare_sms);
    }
    if (side != main) channel.order(side, main);
    collective_first ? multiply(parts_.back(), 0) : send(parts_.back(), main);
  }

  const Ranks& ranks_;
  Problem whole_;
  const ElementBytes bytes_;
  const std::function<void(const Problem&)> multiply_;
  std::vector<Part> parts_;
  // The first stands for the whole collective, so that a disagreement is named in the user's sizes.
  std::vector<ccl::Op> ops_;
};

}  // namespace
}  // namespace byoc
