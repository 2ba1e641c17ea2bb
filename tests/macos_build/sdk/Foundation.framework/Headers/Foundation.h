// A stand-in: only what the bridge and torch's headers name.
#pragma once
#include <dispatch/dispatch.h>
#include <objc/NSObject.h>

@class NSDictionary, NSString;
