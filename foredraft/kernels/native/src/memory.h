// Zeroed, aligned memory, in huge pages where it is large: a pass reads every weight once, so
// with small pages it would miss the TLB every 4 KiB.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

// Refuses an argument. The C interface turns this into an error code and a message.
inline void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

class Memory {
  public:
    explicit Memory(int64_t size);
    ~Memory();
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;

    template <class T> T* as() const { return static_cast<T*>(start); }
    const int64_t size;

  private:
    void *start, *mapping = nullptr;
};

// Hands out pieces that live as long as it does, side by side, so that huge pages cover them all.
class Arena {
  public:
    template <class T> T* take(int64_t count) { return reinterpret_cast<T*>(take_bytes(count * int64_t(sizeof(T)))); }
    int64_t used = 0;

  private:
    uint8_t* take_bytes(int64_t size);
    std::vector<std::unique_ptr<Memory>> chunks;
    int64_t offset = 0;
};

// Working memory that is kept between passes. It is zeroed only when it grows.
class Scratch {
  public:
    template <class T> T* sized(int64_t count) {
        const int64_t size = count * int64_t(sizeof(T));
        if (!memory || memory->size < size) memory = std::make_unique<Memory>(size + size / 8);
        return memory->as<T>();
    }

  private:
    std::unique_ptr<Memory> memory;
};
