// The head's own product, x @ weight.T, into padded rows of logits that lie end to end.
#pragma once

#include "cpu/projector.h"

namespace ff {
namespace {

constexpr int64_t kWorthACopy = 256;  // rows for which aligning the weights pays
constexpr int64_t kFewRows = 384;     // that pass the weights together

inline bool outgrows_l2(const View& weight) { return weight.rows * weight.width > 1 << 17; }

// Whether threads should share out the weights, and not the rows.
inline bool goes_by_weights(int64_t rows, const View& weight) {
  return weight.rows * weight.width > 1 << 20 ||
         rows <= (outgrows_l2(weight) ? kFewRows : kMostRows);
}

// Rows at a time: more where each read of the weights is slow, or where the rows are small.
inline int64_t rows_under(const View& weight) {
  if (outgrows_l2(weight) || (weight.rows <= 64 && weight.width <= 128)) return kMostRows;
  return weight.rows * weight.width > 1 << 12 ? 2 * kTile : kTile;
}

FF_INLINE void clear_padding(float* rows, int64_t count, int64_t width) {
  for (int64_t row = 1; row <= count; ++row) store(rows + row * width - kLanes, Floats{});
}

inline void add_bias(float* logits, int64_t rows, const Block& bias) {
  for (int64_t i = 0; bias && i < rows; ++i, logits += bias.width)
    add_rows(logits, logits, bias[0], bias.width);
}

// How the weights are held. It depends on no row's values, so neither does the order of a sum.
struct Form {
  enum Layout { stored, floats, turned } layout;
  bool paired;  // the rows then come in bfloat16
};

inline Form form_for(const View& h, const View& weight, bool may_pair) {
  const bool paired = may_pair && lies_in_pairs(h) && lies_in_pairs(weight);
  // The wider the weights, the less turning gains, and the more rows must pay for it.
  if (h.rows > larger<int64_t>(2 * kTile, weight.width - 40) && is_better_turned(weight, paired))
    return {Form::turned, paired};
  const bool stored = paired || (h.rows <= kTile && is_usable(weight, Ends::ragged));
  return {stored ? Form::stored : Form::floats, paired};
}

// A head that stays in cache, or some classes of a larger one. It takes a tile of rows at a time.
class CachedHead {
 public:
  CachedHead(const View& weight, Form form, int64_t rows)
      : weight_(weight),
        form_(form),
        floats_(form.layout == Form::floats ? weight : View(), Ends::ragged, rows > kWorthACopy),
        turned_(form.layout == Form::turned ? weight : View(), form.paired) {}

  void operator()(const Block& x, Totals out, Lookahead ahead = {}) const {
    if (turned_) return turned_(x, out, ahead);
    if (floats_) return dots(addresses(x).rows, x.rows, floats_, out, ahead);
    with_element(weight_.type,
                 [&](auto element) { through_stored<decltype(element)>(x, out, ahead); });
  }

  void operator()(const Rows<Bf16>& x, Totals out, Lookahead ahead = {}) const {
    if constexpr (kHasPairs)
      turned_ ? turned_(addresses(x), out, ahead) : through_stored<Bf16>(x, out, ahead);
  }

  void operator()(const Basis& x, Totals out, Lookahead ahead = {}) const {
    if (form_.paired && x.pairs) return (*this)(x.pairs, out, ahead);
    (*this)(x.floats, out, ahead);
  }

 private:
  template <class M, class E>
  void through_stored(const Rows<E>& x, Totals out, Lookahead ahead) const {
    dots(addresses(x).rows, x.rows, as_stored<M>(weight_, 0, weight_.rows), out, ahead);
  }

  const View& weight_;
  const Form form_;
  const Matrix floats_;
  const Turned turned_;
};

// One pass over the weights, for the rows and below them the basis.
template <class E>
void through_head(const Rows<E>& x, const Basis& basis, const View& weight, Form form, float* out) {
  const int64_t width = padded(weight.rows), rows = x.rows + basis.floats.rows;
  // These classes stay in L2 while the rows pass them, or in L1 if there is little to reuse.
  const int64_t unit = form.layout == Form::turned ? 4 * kLanes : kDotColumns;
  const int64_t classes = unit * (form.layout == Form::turned ? 4
                                  : rows > kTile ? 8
                                                 : larger<int64_t>(1, kInL1 / unit / weight.width));
  clear_padding(out, rows, width);
  const auto pass = [&](int64_t begin, int64_t end) {
    for (begin *= unit, end = smaller(end * unit, weight.rows); begin < end; begin += classes) {
      const View part = rows_of(weight, begin, smaller(classes, end - begin));
      const CachedHead head(part, form, x.rows);
      // Each tile asks for its share of the next classes.
      const auto run = [&](const auto& tile, int64_t first, int64_t count) {
        const int64_t from = first * classes / rows, to = (first + count) * classes / rows;
        head(tile, {out + first * width + begin, width},
             {weight, begin + classes + from, to - from});
      };
      each_tile(0, x.rows, [&](int64_t r, int64_t n) { run(x.part(r, n), r, n); });
      each_tile(0, basis.floats.rows,
                [&](int64_t r, int64_t n) { run(basis.part(r, n), x.rows + r, n); });
    }
  };
  in_parallel(blocks_of(unit, weight.rows), unit * (rows + 4.0) * weight.width, pass);
}

}  // namespace
}  // namespace ff
