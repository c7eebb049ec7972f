// Turns the feeds of a pass into rows, checking every number that came from outside.
#pragma once

#include "cache.h"

class Plan {
  public:
    // For each feed, `words` has: cache, token count, node count, outputs, tokens, nodes, parents.
    // Nothing that a cache holds changes before `commit`.
    Plan(const Shape& shape, int tile_rows, CachePool& pool, const int64_t* words, int64_t count);
    void commit();

    std::vector<Row> rows;
    std::vector<int> output_rows;
    std::vector<QueryTile> tiles;
    int most_slots = 0;

  private:
    struct Feed {
        Cache* cache;
        int length;                // after the pass
        std::vector<int> parents;  // likewise
        std::vector<void*> pages;
    };
    void add_row(const Shape& shape, const Feed& feed, int64_t token, int slot);

    std::vector<Feed> feeds;
    std::vector<std::vector<int>> branches;
};
