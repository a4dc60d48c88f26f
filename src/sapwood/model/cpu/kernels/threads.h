#pragma once

#include "vector.h"

// Does the items from `first` up to `end`. `thread` is below the number of threads, and can pick a scratch area.
typedef void Work(const void *arguments, Size first, Size end, int thread);

// Does all items, each of which costs about `cost` multiplications, on up to `threads` threads.
void share(Work *work, const void *arguments, Size items, Size cost, int threads);

// An element that is not part of a matrix product costs about as much as this many of them.
enum { ELEMENT_COST = 8 };
