// A stand-in: only what the bridge and torch's headers name.
#pragma once
#include <dispatch/dispatch.h>
#include <objc/NSObject.h>

@class NSDictionary;

@interface NSString : NSObject
- (const char*)UTF8String;
@end

@interface NSError : NSObject
- (NSString*)localizedDescription;
@end
