#pragma once

// For backends that live in another library, as the simulated one does.
#define METALTILE_API __attribute__((visibility("default")))
