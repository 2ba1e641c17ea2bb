// A score is a logit after the repetition penalty, the ban and the temperature.
#pragma once
#include "layout.h"

// The tokens of a piece of a row, which one SIMD group takes. Pieces are narrow so that the k best
// of them hold few scores that top-k removes.
#define PIECE_TOKENS 256

struct Vocabulary {
  uint32_t size;
  uint32_t pieces;
};

// Which of a row's scores the filters keep: those above `score`, and those equal to it from token
// `id` on.
struct Cut {
  float score;
  float id;
  float top; // the row's largest score, or NaN if the row has no softmax
};

struct ScoreParams {
  Rows pieces; // one for each piece of each row
  Vocabulary vocabulary;
  Operand logits;
  Operand seen;
  Operand scores;
  float penalty;
  float temperature;
  uint32_t banned; // how many
  uint32_t with_masses;
};

struct CutParams {
  Rows rows;
  Vocabulary vocabulary;
  uint32_t capacity; // of a row of candidates
  uint32_t top_k;    // 0 for none
  float top_p;
  uint32_t unused;
};

struct KeptParams {
  Rows pieces; // one for each piece of each row
  Vocabulary vocabulary;
  Operand scores;
  Operand noise;
  float log_min_p;
  uint32_t complaint; // the number of the message about a row that has no softmax
};

struct ChooseParams {
  Rows rows;
  Operand values;
  Operand ids;
};

struct AppendParams {
  Rows rows; // of one element
  Operand chosen;
  Operand ids;
  Operand unfinished;
  Operand seen;
  int64_t vocabulary; // 0 without `seen`
  int64_t ends;       // how many, or ABSENT
  int64_t counters;   // for each row
  int64_t pad;
};
