"""The ops' contract as data (spec/*.yaml), which drives the tests, benchmarks and pages."""
