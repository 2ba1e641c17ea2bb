#pragma once

// Exports a symbol, for a backend in another library such as the tests' simulated Apple GPU.
#define METALTILE_API __attribute__((visibility("default")))
