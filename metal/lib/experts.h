// The bodies of a decode step's two products with experts, for dense and packed weights alike. A
// choice is a token together with one of the k experts that it was routed to. An id outside the
// experts counts as an expert whose result is zero.
//
// An operand is a pointer, or one of typed.h.
#pragma once
#include "typed.h"

#include "params/moe.h"

INLINE int64_t offset_of(constant ChoiceStrides& strides, uint64_t token, uint k) {
  return int64_t(token) * strides.token + k * strides.choice;
}

INLINE float weight_of(device const AnyFloat* weights,
                       constant Choices& choices,
                       uint64_t token,
                       uint k) {
  return row_scalar(weights, choices.weights, offset_of(choices.strides, token, k));
}

template <typename I>
INLINE int64_t id_at(device const I* ids, uint64_t i) {
  return ids[i];
}

INLINE bool is_expert(int64_t id, constant Experts& experts) {
  return id >= 0 && id < int64_t(experts.count);
}

// With e = ids[t, k]: y[t, k] = activation(gate) * up, where those two are rows of
// norm(x[t]) gate_up[e]^T + bias[e].
template <typename Matrices, typename X, typename W, typename I, typename Y>
INLINE void experts_gate_up(Matrices gate_up,
                            X x,
                            W norm_weight,
                            I ids,
                            Y y,
                            Floats bias,
                            constant GateUpParams& p,
                            Team team,
                            threadgroup float* scratch) {
  constexpr int R = decltype(rows_from(gate_up, p.experts.layout, 0, 0, 0))::count;
  const uint choice = uint(team.row) / p.experts.blocks, rows = p.experts.rows;
  const uint first = uint(team.row) % p.experts.blocks * (R / 2);
  const int64_t id = id_at(ids, choice);
  const bool found = is_expert(id, p.experts);
  Partial<1, R> sums = no_sums<1, R>();
  if (found) {
    const uint from = first * p.step, end = (rows - 1) * p.step + 1, up = p.up_offset;
    const auto both =
        halves_of(rows_from(gate_up, p.experts.layout, id, from, end, p.step),
                  rows_from(gate_up, p.experts.layout, id, from + up, end + up, p.step));
    add_products(sums, both, x + choice / p.choices * p.x.stride, 1, norm_weight, p.x, team);
  }
  Products<1, R> products = finished(sums, p.x, team, scratch);
  EACH_SUM(r, R) products.at[r] = found ? products.at[r] : 0.0f;
  if (is_given(p.bias) && found && team.rank < R / 2) { // the other threads store nothing
    EACH_SUM(r, R) {
      const uint row = min(first + r % (R / 2), rows - 1) * p.step + r / (R / 2) * p.up_offset;
      products.at[r] += load_any(bias.bytes, bias.kind, id * p.bias.stride + row);
    }
  }
  store_gated(y + int64_t(choice) * rows, products, 1, first, rows, p.gating, team);
}

// total += factor * (rows x)
template <int R, typename Weights, typename X>
INLINE void add_scaled(thread Partial<1, R>& total,
                       float factor,
                       Weights rows,
                       X x,
                       constant Vectors& plain,
                       Team team) {
  Partial<1, R> sums = no_sums<1, R>();
  add_products(sums, rows, x, 1, x, plain, team);
  EACH_SUM(r, R) total.at[0][r] = fma(sums.at[0][r], factor, total.at[0][r]);
}

template <typename Matrices, typename X>
struct SharedExpert {
  Matrices down;
  X hidden;
  device const AnyFloat* gate;
};

// With e = ids[t, k]:
// y[t] = residual[t] + the sum over k of weights[t, k] * (hidden[t, k] down[e]^T + bias[e])
//        + sigmoid(shared.gate[t]) * (shared.hidden[t] shared.down^T)
template <typename Matrices, typename X, typename I, typename Residual, typename Y>
INLINE void experts_down(Matrices down,
                         X hidden,
                         I ids,
                         device const AnyFloat* weights,
                         SharedExpert<Matrices, X> shared,
                         Residual residual,
                         Y y,
                         Floats bias,
                         constant DownParams& p,
                         Team team,
                         threadgroup float* scratch) {
  constexpr int R = decltype(rows_from(down, p.experts.layout, 0, 0, 0))::count;
  const uint token = uint(team.row) / p.experts.blocks, rows = p.experts.rows;
  const uint first = uint(team.row) % p.experts.blocks * R;
  // The team splits into crews, which take the experts in turn, and the shared one after them.
  const uint size_log2 = team_size_log2(p.expert_threads_log2);
  const uint crews = team.size >> size_log2, own = team.rank >> size_log2;
  Team crew = team;
  crew.size = 1u << size_log2;
  crew.rank = team.rank & (crew.size - 1);

  Partial<1, R> total = no_sums<1, R>();
  uint k = own;
  for (; k < p.choices.count; k += crews) {
    const int64_t id = id_at(ids, uint64_t(token) * p.choices.count + k);
    if (!is_expert(id, p.experts)) continue;
    add_scaled(total, weight_of(weights, p.choices, token, k),
               rows_from(down, p.experts.layout, id, first, rows),
               hidden + offset_of(p.hidden, token, k), p.plain, crew);
  }
  if (p.shared_width > 0 && k == p.choices.count) {
    const float gate =
        first_of(maths::sigmoid(splat(row_scalar(shared.gate, p.shared_gate, token))));
    add_scaled(total, p.shared_is_gated ? gate : 1.0f,
               rows_from(shared.down, p.shared_down, 0, first, rows),
               shared.hidden + token * p.shared_hidden.stride, p.plain,
               with_width(crew, p.shared_width));
  }
  const Products<1, R> products = finished(total, p.plain, team, scratch);
  EACH_PIECE(i, 1, R, team) {
    const Piece piece = piece_at<R>(i, rows - first);
    const uint row = first + piece.row;
    if (row >= rows) continue;
    real added =
        load_piece(residual + (token * p.residual.stride + row), piece, is_given(p.residual));
    for (uint j = 0; is_given(p.bias) && j < p.choices.count; ++j) {
      const int64_t id = id_at(ids, uint64_t(token) * p.choices.count + j);
      if (!is_expert(id, p.experts)) continue;
      const real own = load_piece(bias + (id * p.bias.stride + row), piece, true);
      added = fma(own, weight_of(weights, p.choices, token, j), added);
    }
    store_piece(y + (int64_t(token) * rows + row), piece, products_at(products, piece) + added);
  }
}
