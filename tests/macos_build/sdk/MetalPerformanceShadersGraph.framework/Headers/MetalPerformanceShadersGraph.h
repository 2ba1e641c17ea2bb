// A stand-in: only what torch's headers name.
#pragma once

@class MPSGraph, MPSGraphCompilationDescriptor, MPSGraphExecutionDescriptor;
