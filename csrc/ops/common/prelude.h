// The parts of torch that the ops use. Parsing them takes seconds, so this file is precompiled.
#ifndef METALTILE_PRELUDE_H
#define METALTILE_PRELUDE_H
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>
#endif
