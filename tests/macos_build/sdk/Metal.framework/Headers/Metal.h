// A stand-in: only what the bridge and torch's headers name.
#pragma once
#include <Availability.h>
#include <Foundation/Foundation.h>

@protocol MTLBuffer;
@protocol MTLCommandBuffer;
@protocol MTLCommandQueue;
@protocol MTLComputeCommandEncoder;
@protocol MTLComputePipelineState;
@protocol MTLDevice;
@protocol MTLFunction;
@protocol MTLLibrary;
@protocol MTLSharedEvent;

typedef void (^MTLCommandBufferHandler)(id<MTLCommandBuffer>);

enum MTLLanguageVersion : NSUInteger { MTLLanguageVersion3_1 = 196609 };

@interface MTLCompileOptions : NSObject
- (void)setLanguageVersion:(MTLLanguageVersion)version;
- (void)setFastMathEnabled:(BOOL)enabled;
@end

#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
enum MTLMathMode : NSInteger { MTLMathModeSafe = 0 };
enum MTLMathFloatingPointFunctions : NSInteger { MTLMathFloatingPointFunctionsPrecise = 1 };

@interface MTLCompileOptions (Maths)
- (void)setMathMode:(MTLMathMode)mode API_AVAILABLE(macos(15.0));
- (void)setMathFloatingPointFunctions:(MTLMathFloatingPointFunctions)functions
    API_AVAILABLE(macos(15.0));
@end
#endif
