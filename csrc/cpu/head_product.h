// The head's own product, x @ weight.T, into padded rows of logits that lie end to end.
#pragma once

#include "cpu/steering.h"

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
enum class Form { paired, as_stored, floats, turned };

inline Form form_for(const View& h, const View& weight, bool may_pair) {
  const bool paired = may_pair && lies_in_pairs(h) && lies_in_pairs(weight);
  if (h.rows > 2 * kTile && is_better_turned(weight) && !(paired && weight.width > 96))
    return Form::turned;
  if (paired) return Form::paired;
  return h.rows <= kTile && is_usable(weight, Ends::ragged) ? Form::as_stored : Form::floats;
}

// A head that stays in cache, or some classes of a larger one. It takes a tile of rows at a time.
class CachedHead {
 public:
  CachedHead(const View& weight, Form form, int64_t rows)
      : weight_(weight),
        form_(form),
        copy_(form == Form::turned   ? transposed(weight)
              : form == Form::floats ? weight
                                     : View(),
              form == Form::turned ? Ends::padded : Ends::ragged, rows > kWorthACopy) {}

  void operator()(const Block& x, Totals out, Lookahead ahead = {}) const {
    if (form_ == Form::turned)
      return combine(nullptr, x.rows, {x.data, x.stride, 1}, copy_,
                     Addresses(out.data, x.rows, out.stride).rows, ahead);
    if (form_ == Form::floats) return dots(addresses(x).rows, x.rows, copy_, out, ahead);
    with_element(weight_.type,
                 [&](auto element) { through_stored<decltype(element)>(x, out, ahead); });
  }

  void operator()(const Rows<Bf16>& x, Totals out, Lookahead ahead = {}) const {
    if constexpr (kHasPairs) through_stored<Bf16>(x, out, ahead);
  }

  void operator()(const Basis& x, Totals out, Lookahead ahead = {}) const {
    form_ == Form::paired&& x.pairs ? (*this)(x.pairs, out, ahead) : (*this)(x.floats, out, ahead);
  }

 private:
  template <class M, class E>
  void through_stored(const Rows<E>& x, Totals out, Lookahead ahead) const {
    dots(addresses(x).rows, x.rows, as_stored<M>(weight_, 0, weight_.rows), out, ahead);
  }

  const View& weight_;
  const Form form_;
  const Matrix copy_;
};

// One pass over the weights, for the rows and below them the basis.
template <class E>
void through_head(const Rows<E>& x, const Basis& basis, const View& weight, Form form, float* out) {
  const int64_t width = padded(weight.rows), rows = x.rows + basis.floats.rows;
  // These classes stay in L2 while the rows pass them, or in L1 if there is little to reuse.
  const int64_t unit = form == Form::turned ? 4 * kLanes : kDotColumns;
  const int64_t classes = unit * (form == Form::turned ? 4
                                  : rows > kTile ? 8
                                                 : larger<int64_t>(1, kInL1 / unit / weight.width));
  clear_padding(out, rows, width);
  const auto pass = [&](int64_t begin, int64_t end) {
    for (begin *= unit, end = smaller(end * unit, weight.rows); begin < end; begin += classes) {
      const View part = rows_of(weight, begin, smaller(classes, end - begin));
      const CachedHead head(part, form, x.rows);
      each_tile(0, x.rows, [&](int64_t r, int64_t count) {
        head(x.part(r, count), {out + r * width + begin, width},
             {weight, begin + classes, r ? 0 : classes});
      });
      each_tile(0, basis.floats.rows, [&](int64_t r, int64_t count) {
        head(basis.part(r, count), {out + (x.rows + r) * width + begin, width});
      });
    }
  };
  in_parallel(blocks_of(unit, weight.rows), unit * (rows + 4.0) * weight.width, pass);
}

}  // namespace
}  // namespace ff
