// The shape of a matrix-vector product with packed weights on each target: the rows that a team
// takes at once, and the adjacent codes of each that a lane takes in one turn.
#pragma once

// 16 bytes of 4-bit codes for a load. With fewer rows, preparing the input would cost about half as
// many instructions as the weights.
#define CUDA_PACKED_ROWS 8
#define CUDA_RUN_CODES 32
// Teams grow until a product has about this many threads for each multiprocessor.
#define CUDA_PACKED_THREADS 1024

// As in MLX.
#define MPS_PACKED_ROWS 4
#define MPS_RUN_CODES 16

// Preparing the input costs as much as multiplying several rows by it.
#define CPU_PACKED_ROWS 96
#define CPU_RUN_CODES 8
