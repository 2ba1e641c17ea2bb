// A stand-in: only what the bridge and torch's headers name.
#pragma once
#include <Availability.h>
#include <Foundation/Foundation.h>

@protocol MTLCommandBuffer;
@protocol MTLCommandQueue;
@protocol MTLComputePipelineState;
@protocol MTLFunction;
@protocol MTLLibrary;
@protocol MTLSharedEvent;

typedef void (^MTLCommandBufferHandler)(id<MTLCommandBuffer>);

enum MTLResourceOptions : NSUInteger { MTLResourceStorageModeShared = 0 };

@protocol MTLBuffer <NSObject>
- (void*)contents;
@end

@protocol MTLDevice <NSObject>
- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options;
@end

@protocol MTLComputeCommandEncoder <NSObject>
- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index;
@end

@protocol MTLCommandBuffer <NSObject>
- (void)addCompletedHandler:(MTLCommandBufferHandler)handler;
- (NSError*)error;
@end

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
